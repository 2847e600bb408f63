/* The pass from which the scaled schemes choose a scale under an importance.
 *
 * Each lane is a trial, with its own scale and zero point, and every value goes through all lanes. So no
 * trial's sum crosses lanes, whatever the group's length and the vectors' width. The sums are of misses, and
 * not of levels as in template_search.h: at 8 bits, an error would vanish in the rounding of those. */
#include "template_float4.h"

enum { TRIAL_VECTORS = QD_N_WEIGHTED_TRIALS / LANES };

typedef struct {
    float values[QD_MAX_RUN], weights[QD_MAX_RUN];
} weighted_values;

/* The weights are those of the block types. FP8 is rounded without its sign. */
INLINE void weigh_block(qd_dtype dtype, qd_code code, const qd_weighted_trials *trials, const uint8_t *values,
                        const uint8_t *importance, weighted_values *into, size_t first, floats squares[]) {
    for (size_t i = 0; i < BLOCK_VECTORS; i++) {
        floats x = load_values(values, dtype, i * LANES), magnitude = magnitude_of(x);
        floats share = load_values(importance, QD_F32, i * LANES) * trials->per_mean_importance;
        floats weight =
            (share + IMPORTANCE_DAMPING) * (magnitude * trials->per_peak + BASE_WEIGHT_WITH_IMPORTANCE);
        squares[i % SUM_VECTORS] += x * x * weight;
        memcpy(into->values + first + i * LANES, code == QD_CODE_FP8 ? &magnitude : &x, sizeof x);
        memcpy(into->weights + first + i * LANES, &weight, sizeof weight);
    }
}

/* Returns the weighted sum of the values' squares. */
INLINE float weigh_run(qd_dtype dtype, qd_code code, const qd_weighted_trials *trials, const uint8_t *values,
                       const float *importance, size_t n_values, weighted_values *into) {
    size_t value_bytes = qd_float_size(dtype), i = 0;
    floats squares[SUM_VECTORS];
    for (size_t v = 0; v < SUM_VECTORS; v++) squares[v] = splat(0);
    for (; i + BLOCK <= n_values; i += BLOCK)
        weigh_block(dtype, code, trials, values + i * value_bytes, (const uint8_t *)(importance + i), into, i,
                    squares);
    if (i < n_values) {
        spare_block tail, importance_tail;
        pad_with_zeros(&tail, values + i * value_bytes, (n_values - i) * value_bytes);
        pad_with_zeros(&importance_tail, (const uint8_t *)(importance + i), (n_values - i) * sizeof(float));
        weigh_block(dtype, code, trials, tail.bytes, importance_tail.bytes, into, i, squares);
    }
    return sum_by_halves(squares);
}

INLINE floats nearest_level(qd_code code, floats scaled, floats lowest, floats highest) {
    if (code == QD_CODE_INT4) scaled = lesser(greater(scaled, lowest), highest);
    floats rounder = code == QD_CODE_FP8 ? rounder_for(scaled, 0x1p-6F, 3) : splat(INTEGER_ROUNDER);
    return scaled + rounder - rounder;
}

INLINE floats load_trials(const float trials[QD_N_WEIGHTED_TRIALS], size_t vector) {
    return load_values((const uint8_t *)trials, QD_F32, vector * LANES);
}

INLINE void sum_misses(qd_code code, const qd_weighted_trials *trials, const weighted_values *run,
                       size_t n_values, qd_weighted_sums *sums) {
    size_t n_vectors = (qd_count_weighted_trials(code) + LANES - 1) / LANES;
    floats inverses[TRIAL_VECTORS], lowest[TRIAL_VECTORS], highest[TRIAL_VECTORS];
    floats squares[TRIAL_VECTORS], products[TRIAL_VECTORS];
    for (size_t v = 0; v < n_vectors; v++) {
        inverses[v] = load_trials(trials->inverses, v);
        lowest[v] = -load_trials(trials->zeros, v);
        highest[v] = lowest[v] + 15.0F;
        squares[v] = load_trials(sums->miss_squares, v);
        products[v] = load_trials(sums->miss_products, v);
    }
    for (size_t i = 0; i < n_values; i++) {
        for (size_t v = 0; v < n_vectors; v++) {
            floats scaled = inverses[v] * run->values[i];
            floats miss = scaled - nearest_level(code, scaled, lowest[v], highest[v]);
            floats weighted = miss * run->weights[i];
            squares[v] += weighted * miss;
            products[v] += weighted * scaled;
        }
    }
    memcpy(sums->miss_squares, squares, n_vectors * sizeof(floats));
    memcpy(sums->miss_products, products, n_vectors * sizeof(floats));
}

INLINE void try_weighted_as(qd_dtype dtype, qd_code code, const void *values, const float *importance,
                            size_t n_values, const qd_weighted_trials *trials, qd_weighted_sums *sums) {
    weighted_values run;
    sums->source += weigh_run(dtype, code, trials, values, importance, n_values, &run);
    sum_misses(code, trials, &run, n_values, sums);
}

static void try_weighted(const void *values, qd_dtype dtype, const float *importance, size_t n_values,
                         const qd_weighted_trials *trials, qd_weighted_sums *sums) {
    FOR_DTYPE_AND_CODE(dtype, trials->code, try_weighted_as, values, importance, n_values, trials, sums);
}
