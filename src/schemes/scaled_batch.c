/* Every group goes through four stages:
 *
 *   reach    how far its values go on each side of zero
 *   trials   for 4-bit codes only: round the values with four scales, from the one that just covers them to
 *            one that clips the outermost, and sum what least squares need
 *   scale    for 8-bit codes the peak over the largest code, and otherwise the best trial's, refitted; then
 *            rounded to the type that stores it
 *   codes    round the values with that stored scale, and sum the error
 *
 * Where columns have an importance, the search of scaled_search.c takes the place of the middle two.
 *
 * A small group's divisions and roundings would take as long as its values do. So groups of one shape go
 * through the stages in batches, and each loop over a batch is plain enough to be vectorized. */
#include "scaled_batch.h"

#include "arithmetic.h"
#include "floats.h"
#include "scaled_search.h"
#include "values.h"

#include <math.h>

/* The loops that compute take every place of a batch, and the spare ones as groups of zeros. */
enum { BATCH = QD_BATCH_RUNS };

/* Between these, a group's squares and the inverse of its scale are normal floats. */
#define LEAST_ORDINARY 0x1p-40F
#define MOST_ORDINARY 0x1p40F

/* If the kernels cannot take a group's dtype, or its values are not ordinary, it gets a batch of its own.
 * They then see each of its runs as F32, times a power of two. */
typedef struct qd_group_copy {
    const uint8_t *original;
    double gain;
    float *room;
} group_copy;

/* At most QD_MAX_RUN values within one row, at the same place in each group. */
typedef struct {
    size_t row, col;
    qd_runs runs;
} batch_walk;

/* Forced, so that a constant dtype selects its branches before a loop is vectorized. */
#define INLINE static inline __attribute__((always_inline))

INLINE batch_walk start_walk(const qd_quantizer *with, const qd_group_batch *of) {
    return (batch_walk){
        .runs = {.dtype = of->copy ? QD_F32 : with->dtype, .n_runs = of->n_groups, .bases = of->values}};
}

INLINE size_t offset_of(const qd_quantizer *with, const batch_walk *at) {
    return at->row * with->values_row_bytes + at->col * with->value_bytes;
}

static void copy_run(const qd_quantizer *with, const qd_group_batch *of, const batch_walk *at) {
    const uint8_t *values = of->copy->original + offset_of(with, at);
    for (size_t i = 0; i < at->runs.n_values; i++)
        of->copy->room[i] = (float)(qd_value_at(values, with->dtype, i) * of->copy->gain);
}

INLINE bool next_runs(const qd_quantizer *with, const qd_group_batch *of, batch_walk *at) {
    at->col += at->runs.n_values;
    if (at->col == of->n_cols) {
        at->col = 0;
        if (++at->row == of->n_rows) return false;
    }
    at->runs.n_values = qd_min(QD_MAX_RUN, of->n_cols - at->col);
    if (of->copy)
        copy_run(with, of, at);
    else
        at->runs.offset_bytes = offset_of(with, at);
    return true;
}

INLINE bool has_gain(const qd_group_batch *of) {
    return of->copy && of->copy->gain != 1;
}

INLINE bool is_ordinary(float peak) {
    bool is_large_enough = qd_magnitude_rank(peak) >= qd_magnitude_rank(LEAST_ORDINARY);
    bool is_small_enough = qd_magnitude_rank(peak) <= qd_magnitude_rank(MOST_ORDINARY);
    return is_large_enough & is_small_enough;
}

INLINE float pick(bool condition, float if_true, float if_false) {
    return qd_float_from_bits(qd_select_bits(condition, qd_float_bits(if_true), qd_float_bits(if_false)));
}

/* Returns whether every group is ordinary or all zeros. */
static bool find_reach(const qd_quantizer *with, qd_group_batch *of) {
    for (size_t g = 0; g < BATCH; g++) of->reaches.below[g] = of->reaches.above[g] = 0;
    for (batch_walk at = start_walk(with, of); next_runs(with, of, &at);)
        with->kernels->reach_runs(&at.runs, &of->reaches);
    int n_others = 0;
    for (size_t g = 0; g < BATCH; g++) {
        of->peaks[g] = qd_larger_magnitude(of->reaches.below[g], of->reaches.above[g]);
        bool is_zero = qd_magnitude_rank(of->peaks[g]) == 0;
        n_others += !is_ordinary(of->peaks[g]) & !is_zero;
    }
    return n_others == 0;
}

/* The trials shrink the scale that just covers the values, and so clip the outermost. The more values share
 * a scale, the further out the peak lies and the more clipping pays. These are inverses of the shrinkage. */
static const float *trial_stretches(size_t n_values) {
    static const float stretches[][QD_N_TRIALS] = {
        {1, 1.064F, 1.136F, 1.22F}, {1, 1.11F, 1.23F, 1.37F}, {1, 1.2F, 1.4F, 1.62F}};
    return stretches[(n_values > 192) + (n_values > 768)];
}

INLINE void plan_trials(bool has_zero_points, const qd_group_batch *of, qd_trials *restrict trials) {
    const float *stretches = trial_stretches(of->n_rows * of->n_cols);
    for (size_t g = 0; g < BATCH; g++) {
        /* A group of zeros takes the trials of one that reaches as far each way. */
        bool is_zero = qd_magnitude_rank(of->peaks[g]) == 0;
        float below = pick(is_zero, 1, of->reaches.below[g]), above = pick(is_zero, 1, of->reaches.above[g]);
        float peak = qd_larger_magnitude(below, above);
        float levels_per_unit =
            has_zero_points ? 15 / (below + above) : 7 * 8 / qd_larger_magnitude(7 * below, 8 * above);
        trials->to_fixed[g] = QD_FIXED_MAX / peak;
        trials->zeros[g] = has_zero_points ? (int)(below * levels_per_unit + 0.5F) : QD_MIDDLE_ZERO;
        float multiplier = levels_per_unit * peak * (32768.0F / QD_FIXED_MAX);
        for (size_t t = 0; t < QD_N_TRIALS; t++)
            trials->multipliers[t][g] = (int16_t)(multiplier * stretches[t] + 0.5F);
    }
}

/* Each trial fixes the levels q. The best scale for those is sum(qx) / sum(qq), which removes
 * sum(qx)^2 / sum(qq) from the squared error. With that refit, four trials do nearly as well as dozens. */
static void search_scales(const qd_quantizer *with, qd_group_batch *of, float scales[restrict BATCH]) {
    qd_trials trials;
    if (with->has_zero_points)
        plan_trials(true, of, &trials);
    else
        plan_trials(false, of, &trials);
    qd_trial_sums sums = {0};
    for (batch_walk at = start_walk(with, of); next_runs(with, of, &at);)
        with->kernels->try_scales(&at.runs, &trials, &sums);
    /* Scores that differ only in their last two bits tie, and the later trial wins. */
    for (size_t g = 0; g < BATCH; g++) {
        float best_scale = 0;
        int32_t best_score = 0;
        for (size_t t = 0; t < QD_N_TRIALS; t++) {
            float scale = sums.qx[t][g] / (sums.qq[t][g] + FLT_MIN); /* which is 0 for a group of zeros */
            int32_t score = qd_magnitude_rank(scale * sums.qx[t][g]) | 3;
            best_scale = pick(score >= best_score, scale, best_scale);
            best_score = score >= best_score ? score : best_score;
        }
        scales[g] = best_scale / trials.to_fixed[g];
    }
    memcpy(of->steps.zeros, trials.zeros, sizeof trials.zeros);
}

/* Never 0, so that values too small for a scale of their own still get codes. */
INLINE float round_scale(double scale, qd_dtype dtype, bool upward) {
    uint32_t encoding = qd_nearest_encoding((float)scale, dtype);
    encoding += upward & (qd_float_of_encoding(encoding, dtype) < scale);
    encoding += encoding == 0;
    return qd_float_of_encoding(encoding, dtype);
}

INLINE void round_scales(qd_dtype dtype, bool upward, const float scales[restrict BATCH],
                         qd_group_batch *of) {
    for (size_t g = 0; g < BATCH; g++)
        of->steps.scales[g] =
            pick(qd_magnitude_rank(of->peaks[g]) == 0, 0, round_scale(scales[g], dtype, upward));
}

static void choose_steps(const qd_quantizer *with, qd_group_batch *of) {
    float scales[BATCH];
    if (with->code == QD_CODE_INT4) {
        search_scales(with, of, scales);
    } else {
        float highest = with->code == QD_CODE_INT8 ? 127.0F : 448.0F;
        for (size_t g = 0; g < BATCH; g++) scales[g] = of->peaks[g] / highest;
        memset(of->steps.zeros, 0, sizeof of->steps.zeros);
    }
    /* Rounding upward spares the 8-bit kernels a clamp, and the peak any clipping. */
    bool upward = with->code != QD_CODE_INT4;
    if (has_gain(of))
        of->steps.scales[0] = round_scale(scales[0] / of->copy->gain, with->scale_dtype, upward);
    else if (with->scale_dtype == QD_BF16)
        round_scales(QD_BF16, upward, scales, of);
    else if (with->scale_dtype == QD_F16)
        round_scales(QD_F16, upward, scales, of);
    else
        round_scales(QD_F32, upward, scales, of);
}

static bool is_weighted(const qd_quantizer *with, const qd_group_batch *of, size_t g) {
    return of->importance[g] && !has_gain(of) && is_ordinary(of->peaks[g]) &&
           of->peaks[g] <= qd_largest_finite(with->scale_dtype);
}

/* 8-bit codes start from their plain scale. */
static void choose_weighted_step(const qd_quantizer *with, qd_group_batch *of, size_t g) {
    qd_weighted_group group = {.code = with->code,
                               .has_zero_points = with->has_zero_points,
                               .scale_dtype = with->scale_dtype,
                               .importance = of->importance[g],
                               .n_values = of->n_cols,
                               .reach = {.below = of->reaches.below[g], .above = of->reaches.above[g]}};
    float least_scale = with->code == QD_CODE_INT4 ? round_scale(of->peaks[g] / 64, with->scale_dtype, false)
                                                   : of->steps.scales[g];
    qd_weighted_search search;
    qd_start_weighted_search(&search, &group, least_scale);
    for (batch_walk at = start_walk(with, of); next_runs(with, of, &at);)
        with->kernels->try_weighted(qd_run_values(&at.runs, g), at.runs.dtype, group.importance + at.col,
                                    at.runs.n_values, &search.trials, &search.sums);
    qd_step step = qd_best_weighted_step(&search);
    of->steps.scales[g] = step.scale;
    of->steps.zeros[g] = step.zero;
}

/* A copy has lost F64's precision, and knows nothing of how decoding saturates and underflows. */
static void measure_by_decoding(const qd_quantizer *with, const qd_group_batch *of, const batch_walk *at,
                                const uint8_t *codes, qd_error_sums *sums) {
    size_t n_values = at->runs.n_values;
    uint8_t zero = (uint8_t)of->steps.zeros[0];
    qd_coded_run coded = {.code = with->code,
                          .codes = codes,
                          .n_values = n_values,
                          .group = n_values,
                          .scales = of->steps.scales,
                          .scale_dtype = QD_F32,
                          .zeros = &zero};
    with->kernels->decode(&coded, of->copy->room, QD_F32);
    qd_measure_error(of->copy->original + offset_of(with, at), with->dtype, of->copy->room, QD_F32, n_values,
                     sums);
}

static void write_codes(const qd_quantizer *with, const qd_group_batch *of, qd_error_sums *restrict sums) {
    qd_steps steps = of->steps;
    if (of->copy) steps.scales[0] = (float)(steps.scales[0] * of->copy->gain);
    for (batch_walk at = start_walk(with, of); next_runs(with, of, &at);) {
        size_t offset_bytes = at.row * with->codes_row_bytes + qd_code_bytes(with->code, at.col);
        uint8_t *codes[BATCH];
        for (size_t g = 0; g < of->n_groups; g++) codes[g] = of->codes[g] + offset_bytes;
        qd_run_squares squares;
        with->kernels->encode(&at.runs, with->code, &steps, codes, &squares);
        if (of->copy) {
            measure_by_decoding(with, of, &at, of->codes[0] + offset_bytes, sums);
            continue;
        }
        for (size_t g = 0; g < of->n_groups; g++) {
            sums->difference += squares.difference[g];
            sums->source += squares.source[g];
        }
    }
}

/* The stages after `reach`. */
static bool quantize_reached(const qd_quantizer *with, qd_group_batch *of, qd_error_sums *sums) {
    size_t n_weighted = 0;
    for (size_t g = 0; g < of->n_groups; g++) n_weighted += is_weighted(with, of, g);
    if (n_weighted < of->n_groups || with->code != QD_CODE_INT4) choose_steps(with, of);
    for (size_t g = 0; n_weighted > 0 && g < of->n_groups; g++)
        if (is_weighted(with, of, g)) choose_weighted_step(with, of, g);
    for (size_t g = 0; g < of->n_groups; g++)
        if (isinf(of->steps.scales[g])) return false;
    write_codes(with, of, sums);
    return true;
}

static void use_copy(qd_group_batch *alone, const group_copy *copy) {
    alone->copy = copy;
    alone->values[0] = (const uint8_t *)copy->room;
}

static bool quantize_alone(const qd_quantizer *with, qd_group_batch *among, size_t g, qd_error_sums *sums) {
    float room[QD_MAX_RUN];
    group_copy copy = {.original = among->values[g], .gain = 1, .room = room};
    qd_group_batch alone = {.n_groups = 1,
                            .n_rows = among->n_rows,
                            .n_cols = among->n_cols,
                            .values = {among->values[g]},
                            .importance = {among->importance[g]},
                            .codes = {among->codes[g]}};
    if (!qd_kernels_take(with->dtype)) use_copy(&alone, &copy);
    if (!find_reach(with, &alone)) {
        if (!isfinite(alone.peaks[0])) return false;
        copy.gain = ldexp(1, -ilogbf(alone.peaks[0]));
        use_copy(&alone, &copy);
        find_reach(with, &alone);
    }
    if (!quantize_reached(with, &alone, sums)) return false;
    among->steps.scales[g] = alone.steps.scales[0];
    among->steps.zeros[g] = alone.steps.zeros[0];
    return true;
}

bool qd_quantize_batch(const qd_quantizer *with, qd_group_batch *of, qd_error_sums *sums) {
    if (qd_kernels_take(with->dtype) && find_reach(with, of)) return quantize_reached(with, of, sums);
    for (size_t g = 0; g < of->n_groups; g++)
        if (!quantize_alone(with, of, g, sums)) return false;
    return true;
}
