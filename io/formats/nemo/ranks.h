/* The objects in rank files' pickles, of which `_extra_state` is often not a tensor. */
#ifndef QD_RANKS_H
#define QD_RANKS_H

#include "nemo.h"

/* Parses the rank's form file into `arena`. */
qd_status qd_rank_pickle(qd_model *model, const qd_rank_file *file, qd_arena *arena, qd_py **root);

void qd_drop_form_files(qd_model *model);

qd_status qd_add_pickle_file(qd_model *model, const char *name, qd_py *root);

typedef qd_status (*qd_entry_visitor)(void *context, const char *name, qd_py *value);

/* Visits the entries of nested dicts under their dotted names. Extra state counts as one entry. */
qd_status qd_each_state_entry(qd_py *root, qd_entry_visitor visit, void *context);

#endif
