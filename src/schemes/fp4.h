/* FP4 (E2M1) codes under a scale of one byte for each group:
 *
 *   value = level[code] * scale * factor
 *
 * MXFP4 has groups of 32 under a power of two (E8M0). NVFP4 has groups of 16 under an E4M3 scale, and often a
 * factor for the whole matrix. fp4_blocks.c has GGUF's form of both, and fp4_pairs.c that of checkpoints. */
#ifndef QD_FP4_H
#define QD_FP4_H

#include "runs.h"
#include "span_batches.h"

enum { QD_MXFP4_GROUP = 32, QD_NVFP4_GROUP = 16 };

typedef struct {
    size_t group;
    qd_dtype scale_dtype;
    const qd_spec *without_factors; /* in a scheme that has them: the one of its other parts */
    bool needs_factors;             /* it has them, and there is no such scheme */
    bool has_divisor;               /* one for the matrix, in their place */
    /* Decodes whole groups of a row, from `col`, without the factor. */
    void (*decode_groups)(const qd_held *held, uint64_t row, uint64_t col, size_t n_groups, float *values);
} qd_fp4_type;

extern const float qd_fp4_levels[16];

/* The scheme of the same codes and scales alone, or NULL unless the spec has factors. They are its last part,
 * with one for each row, which is the same throughout each matrix of the last two axes. */
const qd_spec *qd_without_factors(const qd_spec *spec);

/* The factor under which NVFP4's scales suit a matrix with this largest magnitude. It is a power of two, so
 * every value is exact in BF16, and the same under any factor that keeps its scale a normal number. */
float qd_nvfp4_factor(float peak);

/* A peak that gives a region with factors its first one, or else the next power of two. */
float qd_nvfp4_peak(const qd_codec *codec, const void *const parts[]);

/* The search for the type's codes and scales, where all values are multiplied by `factor`. */
qd_span_search qd_fp4_search(const qd_fp4_type *type, float factor);

/* The byte of the scale that the search has found for the batch's group of this number. */
uint8_t qd_fp4_scale_byte(const qd_span_batches *batches, size_t group);

/* For a scheme whose `details` are a qd_fp4_type. */
void qd_fp4_add_factors(qd_codec *codec);

/* The run decoder and the `decode` of such a scheme. */
void qd_fp4_decode_run(const qd_held *held, uint64_t row, uint64_t col, size_t n_values, float *values);
void qd_fp4_decode(const qd_codec *codec, qd_region region, const void *const parts[], void *values,
                   qd_dtype dtype);

#endif
