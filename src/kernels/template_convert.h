/* Narrowing to F16 and BF16. */
#ifndef QD_TEMPLATE_CONVERT_H
#define QD_TEMPLATE_CONVERT_H

INLINE floats clamp(floats values, float lowest, float highest) {
    return lesser(greater(values, splat(lowest)), splat(highest));
}

/* Rounding a NaN to BF16 could carry into its exponent, so its lower half must be clear. */
INLINE void store_values(uint8_t *to, qd_dtype dtype, const floats block[]) {
    if (dtype == QD_F32) {
        for (size_t i = 0; i < BLOCK_VECTORS; i++) memcpy(to + i * sizeof(floats), &block[i], sizeof(floats));
    } else if (dtype == QD_F16) {
        store_f16(to, block);
    } else {
        words halves[BLOCK_VECTORS];
        for (size_t i = 0; i < BLOCK_VECTORS; i++)
            halves[i] = (bits_of(block[i]) + 0x7fff + (bits_of(block[i]) >> 16 & 1)) >> 16;
        store_halves(to, halves);
    }
}

INLINE floats saturate_finite(floats values, qd_dtype dtype) {
    words bits = bits_of(values), magnitude = bits & ~QD_F32_SIGN;
    words is_finite = spread_sign(magnitude - QD_F32_INFINITY);
    words is_nan = spread_sign(QD_F32_INFINITY - magnitude);
    words finite = bits_of(clamp(values, -qd_largest_finite(dtype), qd_largest_finite(dtype)));
    words special = (bits & 0xffff0000) | (is_nan & QD_F32_QUIET);
    return from_bits((finite & is_finite) | (special & ~is_finite));
}

INLINE void convert_block(qd_dtype from_dtype, qd_dtype to_dtype, const uint8_t *from, uint8_t *to) {
    floats block[BLOCK_VECTORS];
    for (size_t i = 0; i < BLOCK_VECTORS; i++) {
        block[i] = load_values(from, from_dtype, i * LANES);
        if (to_dtype != QD_F32) block[i] = saturate_finite(block[i], to_dtype);
    }
    store_values(to, to_dtype, block);
}

INLINE void convert_between(qd_dtype from_dtype, qd_dtype to_dtype, const uint8_t *from, uint8_t *to,
                            size_t n_values) {
    size_t from_bytes = qd_float_size(from_dtype), to_bytes = qd_float_size(to_dtype);
    for (; n_values >= BLOCK; n_values -= BLOCK, from += BLOCK * from_bytes, to += BLOCK * to_bytes)
        convert_block(from_dtype, to_dtype, from, to);
    if (n_values == 0) return;
    spare_block tail, converted;
    convert_block(from_dtype, to_dtype, pad_with_zeros(&tail, from, n_values * from_bytes), converted.bytes);
    memcpy(to, converted.bytes, n_values * to_bytes);
}

INLINE void convert_to(qd_dtype to_dtype, qd_dtype from_dtype, const void *from, void *to, size_t n_values) {
    FOR_DTYPE(from_dtype, convert_between, to_dtype, from, to, n_values);
}

static void convert(const void *from, qd_dtype from_dtype, void *to, qd_dtype to_dtype, size_t n_values) {
    FOR_DTYPE(to_dtype, convert_to, from_dtype, from, to, n_values);
}

#endif
