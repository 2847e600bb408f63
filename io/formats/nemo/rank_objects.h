/* The objects in the ranks' pickles that a merge needs: Megatron-LM's arguments, and the entries of the state
 * dicts, of which `_extra_state` is often not a tensor. */
#ifndef QD_RANK_OBJECTS_H
#define QD_RANK_OBJECTS_H

#include "model_config.h"
#include "nemo.h"
#include "pickle.h"

/* Parses the rank's form file into `arena`. */
qd_status qd_rank_pickle(qd_model *model, const qd_rank_file *file, qd_arena *arena, qd_py **root);

/* Adds the numbers and truth values of the pickle's `args`, and its checkpoint_version. */
qd_status qd_config_read_arguments(qd_model_config *config, const qd_py *root);

typedef qd_status (*qd_entry_visitor)(void *context, const char *name, qd_py *value);

/* Visits the entries of nested dicts under their dotted names. Extra state counts as one entry. */
qd_status qd_each_state_entry(qd_py *root, qd_entry_visitor visit, void *context);

#endif
