/* Values to codes: widening, scaling, rounding, packing and measuring the error in one pass. */
#ifndef QD_TEMPLATE_ENCODE_H
#define QD_TEMPLATE_ENCODE_H

#include "template_convert.h"
#include "template_measure.h"

typedef struct {
    float scale, inverse, zero;
} encoder;

/* Floats next to this are 1 apart, so adding it rounds to an integer and leaves that in the low bits. */
#define INTEGER_ROUNDER 0x1.8p23F

INLINE words encode_integers(qd_code code, encoder with, floats values, floats *decoded) {
    floats levels = values * with.inverse;
    float rounder = INTEGER_ROUNDER;
    if (code == QD_CODE_INT4) {
        levels = clamp(levels, -with.zero, 15 - with.zero);
        rounder += with.zero;
    }
    floats rounded = levels + rounder;
    *decoded = (rounded - rounder) * with.scale;
    return bits_of(rounded) & 0xff;
}

/* Rounds in the same way, by adding 2^20 times the power of two below the magnitude. The low bits then count
 * eighths of that power. E4M3's subnormals have the spacing of its lowest binade, 2^-6. */
INLINE words encode_fp8_magnitudes(encoder with, floats magnitudes, floats *decoded) {
    floats levels = magnitudes * with.inverse;
    words binade = bits_of(greater(levels, splat(0x1p-6F))) & QD_F32_INFINITY;
    /* The rounder's own low bits cancel the lowest binade's exponent in the sum below. */
    floats rounder = from_bits(binade + ((20U << 23) + (256 - (127 - 6) * 8 % 256)));
    floats rounded = levels + rounder;
    *decoded = (rounded - rounder) * with.scale;
    return (bits_of(rounded) + (binade >> 20)) & 0x7f;
}

INLINE words encode_vector(qd_code code, encoder with, floats values, lane_squares *squares,
                           size_t sum_index) {
    floats decoded;
    words codes;
    if (code == QD_CODE_FP8) {
        words signs = bits_of(values) & QD_F32_SIGN;
        values = from_bits(bits_of(values) ^ signs);
        codes = encode_fp8_magnitudes(with, values, &decoded) | signs >> 24;
    } else {
        codes = encode_integers(code, with, values, &decoded);
    }
    add_squares(squares, sum_index, values, decoded);
    return codes;
}

INLINE void encode_block(qd_dtype dtype, qd_code code, encoder with, const uint8_t *values, uint8_t *codes,
                         lane_squares *squares) {
    words block[BLOCK_VECTORS];
    for (size_t first = 0; first < BLOCK_VECTORS; first += SUM_VECTORS)
        for (size_t i = 0; i < SUM_VECTORS; i++)
            block[first + i] =
                encode_vector(code, with, load_values(values, dtype, (first + i) * LANES), squares, i);
    if (code == QD_CODE_INT4)
        store_nibbles(codes, block);
    else
        store_bytes(codes, block);
}

INLINE qd_squares encode_as(qd_dtype dtype, qd_code code, encoder with, const uint8_t *values,
                            size_t n_values, uint8_t *codes) {
    size_t value_bytes = qd_float_size(dtype);
    lane_squares squares;
    clear_squares(&squares);
    for (; n_values >= BLOCK;
         n_values -= BLOCK, values += BLOCK * value_bytes, codes += qd_code_bytes(code, BLOCK))
        encode_block(dtype, code, with, values, codes, &squares);
    if (n_values > 0) {
        spare_block tail, coded;
        encode_block(dtype, code, with, pad_with_zeros(&tail, values, n_values * value_bytes), coded.bytes,
                     &squares);
        if (code == QD_CODE_INT4 && n_values % 2) coded.bytes[n_values / 2] &= 15;
        memcpy(codes, coded.bytes, qd_code_bytes(code, n_values));
    }
    return total_squares(&squares);
}

static qd_squares encode(const void *values, qd_dtype dtype, size_t n_values, qd_code code, qd_step step,
                         uint8_t *codes) {
    encoder with = {
        .scale = step.scale, .inverse = step.scale > 0 ? 1 / step.scale : 0, .zero = (float)step.zero};
    return FOR_DTYPE_AND_CODE(dtype, code, encode_as, with, values, n_values, codes);
}

#endif
