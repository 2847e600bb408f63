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
#include "template_totals.h"

INLINE greatest_encodings greatest_of(qd_dtype dtype, const uint8_t *values, size_t n_values) {
    size_t value_bytes = qd_float_size(dtype), n_whole = n_values / BLOCK * BLOCK;
    greatest_encodings greatest = find_greatest(values, value_bytes, n_whole);
    if (n_whole == n_values) return greatest;
    spare_block spare;
    pad_with_zeros(&spare, values + n_whole * value_bytes, (n_values - n_whole) * value_bytes);
    greatest_encodings tail = find_greatest(spare.bytes, value_bytes, BLOCK);
    if (tail.as_signed > greatest.as_signed) greatest.as_signed = tail.as_signed;
    if (tail.as_unsigned > greatest.as_unsigned) greatest.as_unsigned = tail.as_unsigned;
    return greatest;
}

INLINE qd_reach reach_from(qd_dtype dtype, greatest_encodings greatest) {
    uint32_t below =
        qd_select_bits(greatest.as_unsigned >= QD_F32_SIGN, greatest.as_unsigned & ~QD_F32_SIGN, 0);
    size_t shift = 32 - 8 * qd_float_size(dtype);
    return (qd_reach){.below = qd_float_of_encoding(below >> shift, dtype),
                      .above = qd_float_of_encoding((uint32_t)greatest.as_signed >> shift, dtype)};
}

INLINE qd_reach reach_of(qd_dtype dtype, const uint8_t *values, size_t n_values) {
    return reach_from(dtype, greatest_of(dtype, values, n_values));
}

static qd_reach reach(const void *values, qd_dtype dtype, size_t n_values) {
    return FOR_DTYPE(dtype, reach_of, values, n_values);
}

INLINE void reach_runs_of(qd_dtype dtype, qd_runs runs, qd_reaches *reaches) {
    int32_t as_signed[QD_BATCH_RUNS] = {0};
    uint32_t as_unsigned[QD_BATCH_RUNS] = {0};
    for (size_t r = 0; r < runs.n_runs; r++) {
        greatest_encodings greatest = greatest_of(dtype, qd_run_values(&runs, r), runs.n_values);
        as_signed[r] = greatest.as_signed;
        as_unsigned[r] = greatest.as_unsigned;
    }
    for (size_t r = 0; r < QD_BATCH_RUNS; r++) {
        qd_reach found =
            reach_from(dtype, (greatest_encodings){.as_signed = as_signed[r], .as_unsigned = as_unsigned[r]});
        reaches->below[r] = qd_larger_magnitude(reaches->below[r], found.below);
        reaches->above[r] = qd_larger_magnitude(reaches->above[r], found.above);
    }
}

static void reach_runs(const qd_runs *runs, qd_reaches *reaches) {
    FOR_DTYPE(runs->dtype, reach_runs_of, *runs, reaches);
}

INLINE void fix_block(qd_dtype dtype, const uint8_t *values, float to_fixed, shorts fixed[]) {
    floats block[BLOCK_VECTORS];
    for (size_t i = 0; i < BLOCK_VECTORS; i++) block[i] = load_values(values, dtype, i * LANES) * to_fixed;
    round_to_shorts(fixed, block);
}

/* Returns how many vectors it filled. */
INLINE size_t fix_values(qd_dtype dtype, const uint8_t *values, size_t n_values, float to_fixed,
                         shorts fixed[]) {
    size_t value_bytes = qd_float_size(dtype), n_vectors = 0;
    for (; n_values >= BLOCK;
         n_values -= BLOCK, values += BLOCK * value_bytes, n_vectors += BLOCK / SHORT_LANES)
        fix_block(dtype, values, to_fixed, fixed + n_vectors);
    if (n_values == 0) return n_vectors;
    spare_block tail;
    fix_block(dtype, pad_with_zeros(&tail, values, n_values * value_bytes), to_fixed, fixed + n_vectors);
    return n_vectors + BLOCK / SHORT_LANES;
}

_Static_assert(15LL * QD_FIXED_MAX * QD_MAX_RUN <= INT32_MAX, "a run's sums must fit");

/* The sums of as many runs as there are lanes, each still spread over a vector. */
typedef struct {
    words qx[QD_N_TRIALS][LANES], qq[QD_N_TRIALS][LANES];
} trial_vectors;

/* 16-bit integers double the lanes, and their sums do not depend on the order. */
INLINE void try_run(const shorts fixed[], size_t n_vectors, const qd_trials *trials, size_t run,
                    trial_vectors *into, size_t lane) {
    int16_t lowest = (int16_t)-trials->zeros[run], highest = (int16_t)(lowest + 15);
    words qx[QD_N_TRIALS], qq[QD_N_TRIALS];
    for (size_t t = 0; t < QD_N_TRIALS; t++) qx[t] = qq[t] = bits_of(splat(0));
    for (size_t i = 0; i < n_vectors; i++) {
        for (size_t t = 0; t < QD_N_TRIALS; t++) {
            shorts q = nearest_levels(fixed[i], trials->multipliers[t][run], lowest, highest);
            qx[t] += multiply_shorts(q, fixed[i]);
            qq[t] += multiply_shorts(q, q);
        }
    }
    for (size_t t = 0; t < QD_N_TRIALS; t++) {
        into->qx[t][lane] = qx[t];
        into->qq[t][lane] = qq[t];
    }
}

INLINE void add_totals(float sums[], size_t first, const words vectors[LANES]) {
    floats earlier = load_values((const uint8_t *)sums, QD_F32, first);
    store_lanes(sums, first, earlier + from_integers(total_each(false, vectors)));
}

INLINE void try_scales_of(qd_dtype dtype, qd_runs runs, const qd_trials *trials, qd_trial_sums *sums) {
    shorts fixed[QD_MAX_RUN / SHORT_LANES];
    for (size_t first = 0; first < runs.n_runs; first += LANES) {
        trial_vectors vectors;
        for (size_t lane = 0, r = first; lane < LANES; lane++, r++) {
            size_t n_vectors = 0;
            if (r < runs.n_runs)
                n_vectors =
                    fix_values(dtype, qd_run_values(&runs, r), runs.n_values, trials->to_fixed[r], fixed);
            try_run(fixed, n_vectors, trials, r, &vectors, lane);
        }
        for (size_t t = 0; t < QD_N_TRIALS; t++) {
            add_totals(sums->qx[t], first, vectors.qx[t]);
            add_totals(sums->qq[t], first, vectors.qq[t]);
        }
    }
}

static void try_scales(const qd_runs *runs, const qd_trials *trials, qd_trial_sums *sums) {
    FOR_DTYPE(runs->dtype, try_scales_of, *runs, trials, sums);
}
