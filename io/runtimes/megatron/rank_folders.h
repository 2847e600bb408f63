/* The ways from a source to rank folders. Messages give the cause. */
#ifndef QD_RANK_FOLDERS_H
#define QD_RANK_FOLDERS_H

#include "parallel.h"
#include "recipe.h"

/* A dict with the `args` of Megatron-LM's rank folders or distributed checkpoint, or NULL. It lives in the
 * model. */
qd_status qd_megatron_saved_state(qd_model *model, qd_py **state);

/* Splits a trainer's checkpoint under its own names and settings, whatever its family. `state` is NULL for
 * NeMo. */
qd_status qd_megatron_reshard(qd_model *model, const qd_recipe *recipe, qd_parallel parallel, qd_py *state);

/* Translates a Hugging Face model and its config, and splits that. */
qd_status qd_megatron_lower_to_ranks(qd_model *model, const qd_recipe *recipe, qd_parallel parallel,
                                     bool is_for_nemo);

#endif
