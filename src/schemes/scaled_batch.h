/* Chooses the scales and the codes of a few groups of a scaled scheme. */
#ifndef QD_SCALED_BATCH_H
#define QD_SCALED_BATCH_H

#include "kernels.h"
#include "scheme.h"

/* What all groups of a region share. */
typedef struct {
    const qd_kernel_table *kernels;
    qd_code code;
    bool has_zero_points;
    qd_dtype dtype, scale_dtype;
    size_t value_bytes;
    size_t values_row_bytes, codes_row_bytes; /* from one row of a group to the next */
} qd_quantizer;

/* Groups of one shape. It starts as zeros, and the caller then sets the fields above the blank line. */
typedef struct {
    size_t n_groups, n_rows, n_cols;
    const uint8_t *values[QD_BATCH_RUNS];
    const float *importance[QD_BATCH_RUNS]; /* or NULL */
    uint8_t *codes[QD_BATCH_RUNS];
    size_t indexes[QD_BATCH_RUNS]; /* of their scales, for the caller's own use */

    qd_steps steps; /* the result; its scales are values of scale_dtype */
    qd_reaches reaches;
    float peaks[QD_BATCH_RUNS];
    const struct qd_group_copy *copy;
} qd_group_batch;

/* Writes the codes, and adds to *sums. Returns false if a value is not finite, or too large for any scale. */
bool qd_quantize_batch(const qd_quantizer *with, qd_group_batch *of, qd_error_sums *sums);

#endif
