/* From F32 cores to the parts that store them. */
#ifndef QD_TT_STORE_H
#define QD_TT_STORE_H

#include "train.h"

/* Fills in the cores and their scales, and changes `cores`. F32 cores may be the parts themselves. */
qd_status qd_tt_store_cores(const qd_tt_layout *layout, float *const cores[], void *const parts[]);

/* Fills in the permutation, which starts as zeros, from the row of each slot. */
void qd_tt_store_order(const qd_tt_layout *layout, const uint32_t *rows, void *const parts[]);

#endif
