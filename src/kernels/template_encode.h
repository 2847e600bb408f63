/* Values to codes: widening, scaling, rounding, packing and measuring the error in one pass.
 *
 * F16 and BF16 values have at most 11 significant bits, and so have their scales. Three products then fit a
 * float exactly, and are fused with their additions: a level times the scale, a value's square, and a miss's
 * square. A miss is either the value itself, or at most half a step with no bit below 2^-12 of one. That does
 * not hold for a clamped value, so the misses of 4-bit codes are not fused. */
#ifndef QD_TEMPLATE_ENCODE_H
#define QD_TEMPLATE_ENCODE_H

#include "template_convert.h"
#include "template_measure.h"
#include "template_totals.h"

typedef struct {
    float scale, inverse, zero;
} encoder;

/* Floats next to this are 1 apart, so adding it rounds to an integer and leaves that in the low bits. */
#define INTEGER_ROUNDER 0x1.8p23F

/* A square that underflows is not exact. Sums start from this, beside which it vanishes either way. */
#define SUM_START 0x1p-100F

INLINE floats magnitude_of(floats values) {
    return from_bits(bits_of(values) & ~QD_F32_SIGN);
}

INLINE floats multiply_add(bool is_exact, floats a, floats b, floats addend) {
    if (is_exact) return fuse(a, b, addend);
    return a * b + addend;
}

/* These three round *levels, and return their codes. */
INLINE words round_to_int8(floats *levels) {
    words codes = nearest_integers(*levels);
    *levels = from_integers(codes);
    return codes;
}

INLINE words round_to_int4(floats *levels, float zero) {
    float rounder = INTEGER_ROUNDER + zero;
    floats rounded = clamp(*levels + rounder, INTEGER_ROUNDER, INTEGER_ROUNDER + 15);
    *levels = rounded - rounder;
    return bits_of(rounded) & 0xff;
}

/* Rounds magnitudes in the same way, by adding 2^20 times the power of two below each. The sum's low bits
 * then count eighths of that power, and a code is those plus 8 times the exponent. E4M3's subnormals have the
 * spacing of its lowest binade, 2^-6. */
INLINE words round_to_fp8(floats *levels) {
    floats binade = from_bits(greater_words(bits_of(*levels) & QD_F32_INFINITY, bits_of(splat(0x1p-6F))));
    /* The factor's own low bits cancel the lowest binade's exponent in the code. */
    float factor = qd_float_from_bits(qd_float_bits(0x1p20F) + (128 - 8 * (127 - 6 + 20) % 128));
    floats rounded = fuse(binade, splat(factor), *levels);
    *levels = fuse(binade, splat(-factor), rounded);
    return (bits_of(rounded) + (bits_of(rounded) >> 20)) & 0x7f;
}

/* FP8's codes still lack their signs. */
INLINE words encode_vector(qd_dtype dtype, qd_code code, encoder with, floats values, lane_squares *squares,
                           size_t sum_index) {
    if (code == QD_CODE_FP8) values = magnitude_of(values);
    floats levels = values * with.inverse;
    words codes = code == QD_CODE_INT8   ? round_to_int8(&levels)
                  : code == QD_CODE_INT4 ? round_to_int4(&levels, with.zero)
                                         : round_to_fp8(&levels);
    bool is_narrow = dtype != QD_F32;
    floats miss = multiply_add(is_narrow, levels, splat(-with.scale), values);
    squares->difference[sum_index] =
        multiply_add(is_narrow && code != QD_CODE_INT4, miss, miss, squares->difference[sum_index]);
    squares->source[sum_index] = multiply_add(is_narrow, values, values, squares->source[sum_index]);
    return codes;
}

INLINE void encode_block(qd_dtype dtype, qd_code code, encoder with, const uint8_t *values, uint8_t *codes,
                         lane_squares *squares) {
    floats loaded[BLOCK_VECTORS];
    words block[BLOCK_VECTORS];
    for (size_t first = 0; first < BLOCK_VECTORS; first += SUM_VECTORS) {
        for (size_t i = 0; i < SUM_VECTORS; i++) {
            loaded[first + i] = load_values(values, dtype, (first + i) * LANES);
            block[first + i] = encode_vector(dtype, code, with, loaded[first + i], squares, i);
        }
    }
    if (code == QD_CODE_INT8)
        store_bytes(codes, block);
    else if (code == QD_CODE_INT4)
        store_nibbles(codes, block);
    else
        store_bytes_with_signs(codes, block, loaded);
}

INLINE void encode_run(qd_dtype dtype, qd_code code, encoder with, const uint8_t *values, size_t n_values,
                       uint8_t *codes, lane_squares *squares) {
    size_t value_bytes = qd_float_size(dtype);
    for (; n_values >= BLOCK;
         n_values -= BLOCK, values += BLOCK * value_bytes, codes += qd_code_bytes(code, BLOCK))
        encode_block(dtype, code, with, values, codes, squares);
    if (n_values == 0) return;
    spare_block tail, coded;
    encode_block(dtype, code, with, pad_with_zeros(&tail, values, n_values * value_bytes), coded.bytes,
                 squares);
    if (code == QD_CODE_INT4 && n_values % 2) coded.bytes[n_values / 2] &= 15;
    memcpy(codes, coded.bytes, qd_code_bytes(code, n_values));
}

INLINE floats total_sums(const words sums[LANES]) {
    return from_bits(total_each(true, sums)) - SUM_LANES * SUM_START;
}

INLINE void encode_as(qd_dtype dtype, qd_code code, qd_runs runs, const qd_steps *steps,
                      uint8_t *const codes[], qd_run_squares *squares) {
    float inverses[QD_BATCH_RUNS];
    for (size_t r = 0; r < QD_BATCH_RUNS; r++)
        inverses[r] = 1 / qd_larger_magnitude(steps->scales[r], FLT_MIN);
    for (size_t first = 0; first < runs.n_runs; first += LANES) {
        words difference[LANES], source[LANES];
        for (size_t lane = 0, r = first; lane < LANES; lane++, r++) {
            lane_squares sums;
            for (size_t i = 0; i < SUM_VECTORS; i++) sums.difference[i] = sums.source[i] = splat(SUM_START);
            encoder with = {
                .scale = steps->scales[r], .inverse = inverses[r], .zero = (float)steps->zeros[r]};
            if (r < runs.n_runs)
                encode_run(dtype, code, with, qd_run_values(&runs, r), runs.n_values, codes[r], &sums);
            difference[lane] = bits_of(fold_sums(sums.difference));
            source[lane] = bits_of(fold_sums(sums.source));
        }
        store_lanes(squares->difference, first, total_sums(difference));
        store_lanes(squares->source, first, total_sums(source));
    }
}

static void encode(const qd_runs *runs, qd_code code, const qd_steps *steps, uint8_t *const codes[],
                   qd_run_squares *squares) {
    FOR_DTYPE_AND_CODE(runs->dtype, code, encode_as, *runs, steps, codes, squares);
}

#endif
