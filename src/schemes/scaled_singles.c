/* The kernels give a group at least a block of lanes, which is waste for one value. Here each lane is a
 * group. */
#include "scaled_singles.h"

#include "arithmetic.h"
#include "floats.h"
#include "kernels.h"

#include <math.h>

enum { BATCH = 256 };

/* Well within the range that scaled_batch.c takes without a gain. */
#define LEAST_VALUE 0x1p-36F
#define MOST_VALUE 0x1p36F

/* Floats next to this are 1 apart. */
#define INTEGER_ROUNDER 0x1.8p23F

/* Returns whether all values were 0 or in that range. It has no branches, and is inlined with a constant
 * dtype, so that it is vectorized. */
static inline __attribute__((always_inline)) bool quantize(const float *restrict values, size_t n_values,
                                                           qd_dtype scale_dtype, uint8_t *restrict codes,
                                                           float *restrict scales, float *restrict misses) {
    uint32_t n_unusual = 0;
    for (size_t i = 0; i < n_values; i++) {
        float peak = fabsf(values[i]), least_scale = peak / 127.0F;
        uint32_t encoding = qd_nearest_encoding(least_scale, scale_dtype);
        encoding += qd_float_of_encoding(encoding, scale_dtype) < least_scale;
        float scale = qd_float_of_encoding(encoding + (encoding == 0), scale_dtype);
        n_unusual += !((peak >= LEAST_VALUE) & (peak <= MOST_VALUE) & (scale <= FLT_MAX)) & (peak != 0);
        /* Zero has the code 0 under any scale, and 1 spares it a division by a subnormal. */
        float divisor = qd_float_from_bits(qd_select_bits(peak == 0, qd_float_bits(1), qd_float_bits(scale)));
        float rounded = values[i] * (1 / divisor) + INTEGER_ROUNDER;
        codes[i] = (uint8_t)qd_float_bits(rounded);
        scales[i] = qd_float_from_bits(qd_select_bits(peak == 0, 0, qd_float_bits(scale)));
        misses[i] = (rounded - INTEGER_ROUNDER) * divisor - values[i];
    }
    return n_unusual == 0;
}

size_t qd_encode_int8_singles(const qd_singles *row, size_t first, qd_error_sums *sums) {
    const qd_kernel_table *kernels = qd_kernels();
    float values[BATCH], scales[BATCH], misses[BATCH];
    qd_error_sums total = *sums;
    for (size_t n; qd_kernels_take(row->dtype) && first < row->n_values; first += n) {
        n = qd_min(BATCH, row->n_values - first);
        kernels->convert(row->values + first * qd_float_size(row->dtype), row->dtype, values, QD_F32, n);
        uint8_t *codes = row->codes + first;
        bool is_ordinary = row->scale_dtype == QD_BF16  ? quantize(values, n, QD_BF16, codes, scales, misses)
                           : row->scale_dtype == QD_F16 ? quantize(values, n, QD_F16, codes, scales, misses)
                                                        : quantize(values, n, QD_F32, codes, scales, misses);
        if (!is_ordinary) break;
        kernels->convert(scales, QD_F32, row->scales + first * qd_float_size(row->scale_dtype),
                         row->scale_dtype, n);
        for (size_t i = 0; i < n; i++) {
            total.difference += misses[i] * misses[i];
            total.source += values[i] * values[i];
        }
    }
    *sums = total;
    return first;
}
