/* Making an original fit the copy that `verify` compares with it. Here the formats have their say, so that
 * the engine need know none of them. */
#ifndef QD_ORIGINAL_H
#define QD_ORIGINAL_H

#include "recipe.h"

/* Adds the globs and renames that the copy records, if it does, to an empty recipe. */
qd_status qd_read_recorded_filter(const qd_model *copy, qd_recipe *recipe);

/* Gives both the same order and kind of tensors, and marks as spare those that the copy can do without. */
qd_status qd_pair_with_original(qd_model *copy, qd_model *original, const qd_recipe *recipe);

/* Whether the copy's codes are known to come from rounding each value by itself. */
qd_status qd_was_only_rounded(const qd_model *copy, bool *was_rounded);

#endif
