/* Weighted sums of arrays. */
#ifndef QD_TEMPLATE_SUM_H
#define QD_TEMPLATE_SUM_H

/* Which NaN an operation gives depends on the CPU, and on the order that the compiler gave its operands. */
INLINE floats with_one_nan(floats values) {
    words bits = bits_of(values), is_nan = spread_sign(QD_F32_INFINITY - (bits & ~QD_F32_SIGN));
    return from_bits((bits & ~is_nan) | (is_nan & (QD_F32_INFINITY | QD_F32_QUIET)));
}

INLINE void sum_terms_block(qd_dtype dtype, const qd_terms *terms, size_t first, uint8_t *sums) {
    floats block[BLOCK_VECTORS];
    /* Only -0 changes nothing that is added to it. */
    for (size_t i = 0; i < BLOCK_VECTORS; i++)
        block[i] = terms->continues ? load_values(sums, QD_F32, i * LANES)
                                    : from_bits(bits_of(splat(0)) | QD_F32_SIGN);
    for (size_t term = 0; term < terms->n_terms; term++) {
        floats weight = splat(terms->weights[term]);
        for (size_t i = 0; i < BLOCK_VECTORS; i++)
            block[i] += weight * load_values(terms->values[term], dtype, first + i * LANES);
    }
    if (terms->divisor != 1)
        for (size_t i = 0; i < BLOCK_VECTORS; i++) block[i] /= splat(terms->divisor);
    for (size_t i = 0; i < BLOCK_VECTORS; i++) block[i] = with_one_nan(block[i]);
    store_values(sums, QD_F32, block);
}

INLINE void sum_terms_of(qd_dtype dtype, qd_terms terms, size_t n_values, uint8_t *sums) {
    size_t first = 0, width = qd_float_size(dtype), n_left = n_values % BLOCK;
    for (; first + BLOCK <= n_values; first += BLOCK)
        sum_terms_block(dtype, &terms, first, sums + first * sizeof(float));
    if (n_left == 0) return;
    spare_block tails[QD_MAX_TERMS], tail_sums;
    for (size_t term = 0; term < terms.n_terms; term++)
        terms.values[term] =
            pad_with_zeros(&tails[term], (const uint8_t *)terms.values[term] + first * width, n_left * width);
    sums += first * sizeof(float);
    pad_with_zeros(&tail_sums, sums, terms.continues ? n_left * sizeof(float) : 0);
    sum_terms_block(dtype, &terms, 0, tail_sums.bytes);
    memcpy(sums, tail_sums.bytes, n_left * sizeof(float));
}

static void sum_terms(const qd_terms *terms, size_t n_values, void *sums) {
    FOR_DTYPE(terms->dtype, sum_terms_of, *terms, n_values, sums);
}

#endif
