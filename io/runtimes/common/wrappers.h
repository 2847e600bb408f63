/* A module that wraps another for training puts its own attribute into the names of the saved tensors. */
#ifndef QD_WRAPPERS_H
#define QD_WRAPPERS_H

#include "recipe.h"

/* Fails if a tensor's name shows a wrapper, and gives the --rename that removes it. */
qd_status qd_refuse_wrappers(const qd_model *model);

/* The same for a Hugging Face folder that is to be written, if a library would load it by these names. */
qd_status qd_refuse_wrappers_in_folder(const qd_model *model);

/* Fails if the tensors hold a PEFT adapter among the weights that it changes. */
qd_status qd_refuse_unmerged_adapter(const qd_model *model);

/* Among the tensors that the recipe keeps. */
bool qd_has_wrappers(const qd_model *model, const qd_recipe *recipe);

/* Takes the wrappers out of every name. An ambiguous one, such as `module.`, may be a model's own. */
qd_status qd_remove_wrappers(qd_model *model, bool removes_ambiguous);

#endif
