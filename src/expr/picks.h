/* Any order of rows or columns, as the few strided views that say it. Results are as in tensors.h. */
#ifndef QD_PICKS_H
#define QD_PICKS_H

#include "expr.h"

/* Starts as zeros; the owner frees `items`. */
typedef QD_LIST(qd_view) qd_picks;

qd_status qd_find_picks(const uint64_t *indices, uint64_t n_indices, qd_picks *picks);

/* The result is a matrix, or a vector if the input is one. */
qd_status qd_tensor_take_rows(qd_arena *arena, const qd_tensor *input, const qd_picks *picks,
                              qd_tensor *result);

/* Of a matrix. */
qd_status qd_tensor_take_columns(qd_arena *arena, const qd_tensor *input, const qd_picks *picks,
                                 qd_tensor *result);

#endif
