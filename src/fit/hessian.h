/* The Hessian of a matrix's squared output error: H = X^T X, over the inputs X that it was calibrated on.
 *
 * It is kept as H = S U^T U S. S is diagonal and follows from the imatrix. U is the Cholesky factor of the
 * inputs' correlations, with the columns in the order that compensate.h needs. So matrices that see like
 * inputs, as a layer's experts do, can share U and keep their own S.
 *
 * Only blocks along the diagonal are kept, so no rank ever holds more than QD_MAX_BLOCK_COLS squared,
 * however wide the model is. A block is stored as the rows of its upper triangle, one after another. Local.
 */
#ifndef QD_HESSIAN_H
#define QD_HESSIAN_H

#include "status.h"

#include <stdint.h>

/* The order keeps the columns of a span together, so that every block type can choose its scales there. */
enum { QD_HESSIAN_SPAN = 256, QD_MAX_BLOCK_COLS = 4096 };

typedef struct {
    uint64_t col, n_cols;
    uint64_t offset; /* the values of the triangles before it */
} qd_hessian_block;

/* How many values come before this row of a triangle of order n. Row n gives them all. */
static inline uint64_t qd_triangle_offset(uint64_t n, uint64_t row) {
    return row * (2 * n + 1 - row) / 2;
}

/* Start with zeros. Returns false after the last, and `offset` then counts all their values. */
bool qd_next_hessian_block(uint64_t n_cols, qd_hessian_block *block);
uint64_t qd_hessian_values(uint64_t n_cols);
uint64_t qd_widest_hessian_block(uint64_t n_cols);

/* S, from the sums of squares. They may be the same array. */
void qd_column_scales(const float *sums, uint64_t n_cols, float *scales);

/* Adds the correlations within some rows of inputs, in fixed point, so that the order of adding, and so the
 * number of ranks, cannot matter. `scales` is the block's S over all rows, and `square` is room for n^2. */
void qd_add_correlations(const float *rows, uint64_t n_rows, uint64_t pitch, uint64_t n, const float *scales,
                         float *square, int32_t *triangle);

/* Gives the block's column at each place of the order, and U as F16. `factor` may be `triangle`. */
qd_status qd_factorize(qd_hessian_block block, const int32_t *triangle, const float *scales,
                       uint64_t n_tokens, float *square, int32_t *order, uint16_t *factor);

#endif
