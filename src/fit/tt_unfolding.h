/* A table as the matrix that its last core is cut from.
 *
 * A block is the p rows that share every digit but the last. It unfolds into `n_outer` matrix rows, one for
 * each value of the other column digits. A matrix column is (last row digit, last column digit). */
#ifndef QD_TT_UNFOLDING_H
#define QD_TT_UNFOLDING_H

#include "fitter.h"
#include "train.h"

typedef struct {
    const qd_table *table;
    uint64_t p, q, n_blocks, n_outer;
    uint64_t n_staged_rows;
    float *staged; /* the caller's, of qd_unfolding_staged_floats */
} qd_unfolding;

/* `table` may be NULL if only the sizes are wanted. */
qd_unfolding qd_unfold(const qd_table *table, const qd_tt_shape *shape);

uint64_t qd_unfolding_staged_floats(const qd_unfolding *unfolding);

/* The matrix rows of some blocks, at the columns of some last row digits. Padding reads as zeros. */
qd_status qd_unfolding_read(const qd_unfolding *unfolding, qd_share blocks, qd_share digits, float *matrix);

/* From `rank` rows of such columns to the slices of the core, [digit][rank][q]. */
void qd_fold_into_core(const float *matrix, uint64_t rank, uint64_t n_digits, uint64_t q, float *slices);

#endif
