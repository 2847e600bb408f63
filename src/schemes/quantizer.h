/* Chooses the scales of groups of values, and rounds the values to codes. */
#ifndef QD_QUANTIZER_H
#define QD_QUANTIZER_H

#include "kernels.h"
#include "scheme.h"

/* What all groups of a call share. */
typedef struct {
    const qd_kernel_table *kernels;
    qd_code code;
    bool has_zero_points;
    qd_dtype dtype, scale_dtype;
    size_t value_bytes;
    size_t n_rows;                            /* of each group */
    size_t values_row_bytes, codes_row_bytes; /* from one of those rows to the next */
} qd_quantizer;

typedef struct {
    const uint8_t *values;
    uint8_t *codes;
    size_t n_cols;
    qd_step step; /* the result; its scale is a value of scale_dtype */
} qd_group;

enum { QD_GROUP_BATCH = 16 };

/* Takes up to QD_GROUP_BATCH groups. Returns false if a value is not finite, or too large for any scale. */
bool qd_quantize_groups(const qd_quantizer *quantizer, qd_group groups[], size_t n_groups,
                        qd_error_sums *sums);

#endif
