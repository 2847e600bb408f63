/* Rows of a stored tensor train. The same bytes on every kernel level. See qd_scheme for the contract. */
#ifndef QD_TT_ROWS_H
#define QD_TT_ROWS_H

#include "train.h"

uint64_t qd_tt_state_bytes(const qd_tt_layout *layout);
uint64_t qd_tt_scratch_bytes(const qd_tt_layout *layout);

qd_status qd_tt_prepare(const qd_tt_layout *layout, const void *const parts[], void *state);

void qd_tt_decode_rows(const void *state, qd_row_list rows, float *values, void *scratch);

void qd_tt_widen_core(const void *state, size_t k, uint64_t first, size_t n_values, float *values);

#endif
