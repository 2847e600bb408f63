/* The list that --save-types writes, and --types-from reads. Rank 0 only. */
#ifndef QD_TYPES_FILE_H
#define QD_TYPES_FILE_H

#include "budget.h"
#include "privacy.h"
#include "text.h"

/* Replaces the text. */
qd_status qd_list_types(const qd_item *items, size_t n_items, qd_text *types);

/* A list follows from its command, so it replaces an earlier one, but nothing else. */
qd_status qd_save_types(const qd_text *types, const char *path, qd_privacy privacy, bool is_dry_run);

#endif
