/* A module that wraps another for training puts its own attribute into the names of the saved tensors. */
#ifndef QD_WRAPPERS_H
#define QD_WRAPPERS_H

#include "model.h"

/* Fails if a tensor's name shows a wrapper, and gives the --rename that removes it. */
qd_status qd_refuse_wrappers(const qd_model *model);

/* The same for a Hugging Face folder that is to be written, if a library would load it by these names. */
qd_status qd_refuse_wrappers_in_folder(const qd_model *model);

/* Takes the wrappers out of every name. */
qd_status qd_remove_wrappers(qd_model *model);

#endif
