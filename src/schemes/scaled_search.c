/* A few columns may carry nearly all of a group's importance. Its error then jumps about with the scale, as
 * their values come to lie on or between levels, so the search needs more trials than the plain one.
 *
 *  1. The trials are scales that can be stored. Those of 4-bit codes run from a little more than covers the
 *     group to one that clips much, and take turns at the two zero points around the ideal one. Those of
 * 8-bit codes never clip.
 *  2. The kernel rounds the values with each, and sums what they miss their levels by.
 *  3. Weighted least squares refits each scale to its levels, and the result is rounded to the stored type.
 *     The error under that scale follows from the sums, and the least wins.
 *
 * Each loop over the trials is plain enough to be vectorized. */
#include "scaled_search.h"

#include "floats.h"

#include <math.h>

enum { N_TRIALS = QD_N_WEIGHTED_TRIALS, N_WIDER_TRIALS = 3, N_PARTIAL_SUMS = 8 };

#define LEAST_IMPORTANCE 0x1p-60F
/* These hold a refit in bounds where nearly all levels are 0. */
#define LEAST_LEVEL_SQUARES 0.01F
#define FURTHEST_REFIT 0.25F

static float at_least(float value, float least) {
    return value > least ? value : least;
}

static float within(float value, float least, float most) {
    return at_least(value < most ? value : most, least);
}

static float mean_importance(const qd_weighted_group *group) {
    float sums[N_PARTIAL_SUMS] = {0}, total = 0;
    size_t i = 0;
    for (; i + N_PARTIAL_SUMS <= group->n_values; i += N_PARTIAL_SUMS)
        for (size_t j = 0; j < N_PARTIAL_SUMS; j++) sums[j] += group->importance[i + j];
    for (; i < group->n_values; i++) total += group->importance[i];
    for (size_t j = 0; j < N_PARTIAL_SUMS; j++) total += sums[j];
    return total / (float)group->n_values + LEAST_IMPORTANCE;
}

static void round_scales(float scales[N_TRIALS], qd_dtype dtype, float least) {
    for (size_t t = 0; t < N_TRIALS; t++) scales[t] = at_least(scales[t], least);
    for (size_t t = 0; dtype == QD_F16 && t < N_TRIALS; t++)
        scales[t] = qd_f16_to_float(qd_f16_from_float(scales[t]));
    for (size_t t = 0; dtype == QD_BF16 && t < N_TRIALS; t++)
        scales[t] = qd_float_from_bits((qd_float_bits(scales[t]) + 0x8000) & 0xffff0000);
}

/* The more values share a scale, the further out the peak lies and the more clipping pays. */
static float stretch_between_trials(size_t n_values) {
    return n_values <= 48 ? 0.03F : n_values <= 192 ? 0.04F : n_values <= 768 ? 0.055F : 0.075F;
}

static void plan_4_bits(qd_weighted_search *search, const qd_weighted_group *group) {
    float below = group->reach.below, above = group->reach.above;
    float covering = group->has_zero_points ? (below + above) / 15 : at_least(below / 8, above / 7);
    float spacing = stretch_between_trials(group->n_values);
    for (int t = 0; t < N_TRIALS; t++) {
        search->scales[t] = covering / (1 + spacing * (float)(t - N_WIDER_TRIALS));
        search->trials.zeros[t] = QD_MIDDLE_ZERO;
    }
    if (!group->has_zero_points) return;
    /* Just short of a half each way, so that values which lie on levels already keep their zero point. */
    float ideal = below / covering;
    int lower = (int)(ideal + 0.01F), upper = (int)(ideal + 0.99F);
    for (int t = 0; t < N_TRIALS; t++) search->trials.zeros[t] = (float)(t % 2 ? lower : upper);
}

/* A wider scale costs integers precision, so theirs lie as close as BF16's do. It costs FP8 next to none. */
static void plan_8_bits(qd_weighted_search *search, qd_code code) {
    float spacing = code == QD_CODE_INT8 ? 0x1p-7F : 0.085F;
    for (int t = 0; t < N_TRIALS; t++) {
        search->scales[t] = search->least_scale * (1 + spacing * (float)t);
        search->trials.zeros[t] = 0;
    }
}

void qd_start_weighted_search(qd_weighted_search *search, const qd_weighted_group *group, float least_scale) {
    search->least_scale = least_scale;
    search->scale_dtype = group->scale_dtype;
    search->sums = (qd_weighted_sums){0};
    search->trials.code = group->code;
    search->trials.per_mean_importance = 1 / mean_importance(group);
    search->trials.per_peak = 1 / at_least(group->reach.below, group->reach.above);
    if (group->code == QD_CODE_INT4)
        plan_4_bits(search, group);
    else
        plan_8_bits(search, group->code);
    round_scales(search->scales, group->scale_dtype, least_scale);
    for (size_t t = 0; t < N_TRIALS; t++) search->trials.inverses[t] = 1 / search->scales[t];
}

/* The winner is unpredictable, so it is found without a branch: its index rides in an error's low bits. */
static size_t find_least(const float errors[N_TRIALS], size_t n_trials) {
    uint32_t least = UINT32_MAX;
    for (uint32_t t = 0; t < n_trials; t++) {
        uint32_t key = qd_float_bits(fabsf(errors[t])) / N_TRIALS * N_TRIALS + t;
        least = key < least ? key : least;
    }
    return least % N_TRIALS;
}

/* With a trial's levels q and misses r, a scale that is 1 + m times its own leaves the error
 * sum(rr) - 2 m sum(rq) + m m sum(qq), in units of its own. */
qd_step qd_best_weighted_step(const qd_weighted_search *search) {
    const qd_weighted_sums *sums = &search->sums;
    const float *inverses = search->trials.inverses;
    float rq[N_TRIALS], qq[N_TRIALS], scales[N_TRIALS], errors[N_TRIALS];
    for (size_t t = 0; t < N_TRIALS; t++) {
        rq[t] = sums->miss_products[t] - sums->miss_squares[t];
        qq[t] = at_least(sums->source * inverses[t] * inverses[t] - sums->miss_products[t] - rq[t],
                         LEAST_LEVEL_SQUARES);
    }
    for (size_t t = 0; t < N_TRIALS; t++) scales[t] = within(rq[t] / qq[t], -FURTHEST_REFIT, FURTHEST_REFIT);
    for (size_t t = 0; t < N_TRIALS; t++) scales[t] = search->scales[t] * (1 + scales[t]);
    round_scales(scales, search->scale_dtype, search->least_scale);
    for (size_t t = 0; t < N_TRIALS; t++) {
        float move = (scales[t] - search->scales[t]) * inverses[t], unit = search->scales[t] * inverses[0];
        errors[t] = (sums->miss_squares[t] + move * (move * qq[t] - 2 * rq[t])) * unit * unit;
    }
    size_t best = find_least(errors, qd_count_weighted_trials(search->trials.code));
    return (qd_step){.scale = scales[best], .zero = (int)search->trials.zeros[best]};
}
