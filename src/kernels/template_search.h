/* The two passes from which the quantizer chooses a group's scale.
 *
 * `reach` finds the extremes without converting anything. Encodings of floats with one sign order as
 * integers do, so the greatest signed integer is the highest value, and the greatest unsigned one is the
 * lowest, if that is negative.
 *
 * `try_scales` turns the values into 16-bit fixed point once, and rounds them to 4-bit levels at four
 * scales in one loop. It yields each trial's sums of q * x and q * q. The least-squares scale for those
 * levels is their quotient, and it removes sum(q * x)^2 / sum(q * q) from the squared error, so the caller
 * can rank the trials without decoding any. */

INLINE qd_reach reach_of(qd_dtype dtype, const uint8_t *values, size_t n_values) {
    size_t value_bytes = qd_float_size(dtype), n_whole = n_values / BLOCK * BLOCK;
    greatest_encodings greatest = find_greatest(values, value_bytes, n_whole);
    if (n_whole < n_values) {
        spare_block spare;
        pad_with_zeros(&spare, values + n_whole * value_bytes, (n_values - n_whole) * value_bytes);
        greatest_encodings tail = find_greatest(spare.bytes, value_bytes, BLOCK);
        if (tail.as_signed > greatest.as_signed) greatest.as_signed = tail.as_signed;
        if (tail.as_unsigned > greatest.as_unsigned) greatest.as_unsigned = tail.as_unsigned;
    }
    uint32_t below = greatest.as_unsigned & QD_F32_SIGN ? greatest.as_unsigned & ~QD_F32_SIGN : 0;
    size_t shift = 32 - 8 * value_bytes;
    return (qd_reach){.below = qd_float_of_encoding(below >> shift, dtype),
                      .above = qd_float_of_encoding((uint32_t)greatest.as_signed >> shift, dtype)};
}

static qd_reach reach(const void *values, qd_dtype dtype, size_t n_values) {
    return FOR_DTYPE(dtype, reach_of, values, n_values);
}

INLINE void fix_block(qd_dtype dtype, const uint8_t *values, float to_fixed, shorts fixed[]) {
    floats block[BLOCK_VECTORS];
    for (size_t i = 0; i < BLOCK_VECTORS; i++) block[i] = load_values(values, dtype, i * LANES) * to_fixed;
    round_to_shorts(fixed, block);
}

/* Returns how many vectors it filled. */
INLINE size_t fix_values(qd_dtype dtype, const uint8_t *values, size_t n_values, float to_fixed,
                         shorts fixed[]) {
    size_t value_bytes = qd_float_size(dtype), i = 0;
    for (; i + BLOCK <= n_values; i += BLOCK)
        fix_block(dtype, values + i * value_bytes, to_fixed, fixed + i / SHORT_LANES);
    if (i == n_values) return i / SHORT_LANES;
    spare_block tail;
    pad_with_zeros(&tail, values + i * value_bytes, (n_values - i) * value_bytes);
    fix_block(dtype, tail.bytes, to_fixed, fixed + i / SHORT_LANES);
    return (i + BLOCK) / SHORT_LANES;
}

_Static_assert(QD_N_TRIALS == 4, "the levels total four sums at once");
_Static_assert(15LL * QD_FIXED_MAX * QD_MAX_RUN <= INT32_MAX, "a run's sums must fit");

/* 16-bit integers double the lanes, and their sums do not depend on the order. */
static void try_scales(const void *values, qd_dtype dtype, size_t n_values, const qd_trials *trials,
                       qd_trial_sums *sums) {
    shorts fixed[QD_MAX_RUN / SHORT_LANES];
    size_t n_vectors = FOR_DTYPE(dtype, fix_values, values, n_values, trials->to_fixed, fixed);
    int16_t lowest = (int16_t)-trials->zero, highest = (int16_t)(15 - trials->zero);
    words qx[QD_N_TRIALS], qq[QD_N_TRIALS];
    for (size_t t = 0; t < QD_N_TRIALS; t++) qx[t] = qq[t] = bits_of(splat(0));
    for (size_t i = 0; i < n_vectors; i++) {
        for (size_t t = 0; t < QD_N_TRIALS; t++) {
            shorts q = nearest_levels(fixed[i], trials->multipliers[t], lowest, highest);
            qx[t] += multiply_shorts(q, fixed[i]);
            qq[t] += multiply_shorts(q, q);
        }
    }
    add_four_totals(sums->qx, qx);
    add_four_totals(sums->qq, qq);
}
