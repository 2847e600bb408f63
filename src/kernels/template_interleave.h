/* Integer codes for matrix products that multiply a few rows at once. Each lane takes one column. */
#include "template_encode.h"

/* Returns the codes' two's complement in the low bits. A level that is NaN gets the lowest code. */
INLINE words round_in_columns(bool has_scales, const qd_bundle *bundle, size_t col, floats values,
                              floats *decoded) {
    floats scales = splat(bundle->step), zeros = splat(0), levels = values * bundle->multiplier;
    if (has_scales) {
        scales = load_values((const uint8_t *)bundle->scales, QD_F32, col);
        zeros = load_values((const uint8_t *)bundle->zeros, QD_F32, col);
        levels = zeros + values / scales;
    }
    floats rounded = clamp(levels, bundle->lowest, bundle->highest) + INTEGER_ROUNDER;
    *decoded = (has_scales ? rounded - INTEGER_ROUNDER - zeros : rounded - INTEGER_ROUNDER) * scales;
    return bits_of(rounded);
}

INLINE qd_squares interleave_as(bool has_scales, qd_bundle bundle, uint32_t *columns) {
    lane_squares squares;
    clear_squares(&squares);
    for (size_t col = 0; col < bundle.n_cols; col += BLOCK) {
        words block[BLOCK_VECTORS];
        for (size_t i = 0; i < BLOCK_VECTORS; i++) block[i] = bits_of(splat(0));
        for (size_t r = 0; r < bundle.n_rows; r++) {
            spare_block tail;
            const uint8_t *row = (const uint8_t *)bundle.rows[r] + col * sizeof(float);
            if (bundle.n_cols - col < BLOCK)
                row = pad_with_zeros(&tail, row, (bundle.n_cols - col) * sizeof(float));
            for (size_t i = 0; i < BLOCK_VECTORS; i++) {
                floats values = load_values(row, QD_F32, i * LANES), decoded;
                words codes = round_in_columns(has_scales, &bundle, col + i * LANES, values, &decoded);
                block[i] |= (codes & ((1U << bundle.bits) - 1)) << (uint32_t)(r * bundle.bits);
                add_squares(&squares, i % SUM_VECTORS, values, decoded);
            }
        }
        memcpy(columns + col, block, sizeof block);
    }
    return total_squares(&squares);
}

static qd_squares interleave(const qd_bundle *bundle, uint32_t *columns) {
    return bundle->scales ? interleave_as(true, *bundle, columns) : interleave_as(false, *bundle, columns);
}

static void bound_columns(const void *row, size_t n_cols, float *lows, float *highs) {
    for (size_t col = 0; col < n_cols; col += BLOCK) {
        spare_block tail;
        const uint8_t *values = (const uint8_t *)row + col * sizeof(float);
        if (n_cols - col < BLOCK) values = pad_with_zeros(&tail, values, (n_cols - col) * sizeof(float));
        for (size_t i = 0; i < BLOCK; i += LANES) {
            floats next = load_values(values, QD_F32, i);
            floats low = lesser(next, load_values((const uint8_t *)lows, QD_F32, col + i));
            floats high = greater(next, load_values((const uint8_t *)highs, QD_F32, col + i));
            memcpy(lows + col + i, &low, sizeof low);
            memcpy(highs + col + i, &high, sizeof high);
        }
    }
}
