/* The search for the steps and offsets of evenly spaced levels.
 *
 *  1. Each group's values and the weights of their errors become 16-bit integers, two to a lane (fix_group).
 *  2. Each trial stretches the group over the levels a little differently, and rounds it. The weighted sums
 *     of q, q * q and q * x then give, by least squares, the best step and offset for those levels and how
 *     much error they remove. The best trial wins (fit_group).
 *  3. Steps and offsets are rounded to what the block can store: F16 values, or multiples of a unit for
 *     which several are tried. A miss costs what the group's fit says it does (round_fits).
 *  4. The values are rounded once more, in floats, with the stored steps and offsets (round_values). */
#include "template_lanes.h"

enum { MAX_GROUP = 32, FIXED_REACH = 2047 };
_Static_assert((int64_t)INT16_MAX *FIXED_REACH *MAX_GROUP <= INT32_MAX, "a group's sums must fit");

/* Pulls least squares towards the trial's own step, which decides where the levels are all alike. */
#define PRIOR_WEIGHT 8.0F

INLINE words pair_of(floats first, floats second) {
    return (bits_of(first + INTEGER_ROUNDER) & 0xffff) | bits_of(second + INTEGER_ROUNDER) << 16;
}

/* Levels count from the middle one here, which keeps the sums small. */
typedef struct {
    const qd_span_search *of;
    size_t n_trials;
    int16_t middle, lowest, highest;
    float heaviest; /* weight whose product with any level fits */
    int16_t shifts[QD_MAX_SPAN_TRIALS], multipliers[QD_MAX_SPAN_TRIALS];
    float steps[QD_MAX_SPAN_TRIALS];
} fixed_search;

static fixed_search fix_search(const qd_span_search *of, size_t n_trials) {
    int middle = of->has_offsets ? (of->highest + 1) / 2 : 0, heaviest = INT16_MAX / (middle - of->lowest);
    fixed_search search = {.of = of,
                           .n_trials = n_trials,
                           .middle = (int16_t)middle,
                           .lowest = (int16_t)(of->lowest - middle),
                           .highest = (int16_t)(of->highest - middle),
                           .heaviest = (float)heaviest};
    for (size_t t = 0; t < n_trials; t++) {
        float low = (float)search.lowest - of->trials[t].below;
        float high = of->has_offsets ? (float)search.highest + of->trials[t].above : -low;
        search.steps[t] = 2 * FIXED_REACH / (high - low);
        search.multipliers[t] = (int16_t)(0x1p15F / search.steps[t] + 0.5F);
        search.shifts[t] = (int16_t)((low + high) / 2 * search.steps[t]);
    }
    return search;
}

/* value = centre + fixed * unit */
typedef struct {
    words fixed[MAX_GROUP / 2], weights[MAX_GROUP / 2];
    floats centre, unit, importance;
} fixed_group;

INLINE void fix_group(size_t n, bool has_offsets, const fixed_search *search, const floats x[],
                      const floats *importance, fixed_group *group) {
    floats low = x[0], high = x[0];
    for (size_t i = 1; i < n; i++) {
        low = lesser(low, x[i]);
        high = greater(high, x[i]);
    }
    floats peak = greater(greater(high, -low), splat(LEAST_REACH));
    if (has_offsets && search->of->furthest_multiple) low = lesser(low, splat(0));
    group->centre = splat(0);
    if (has_offsets) group->centre = (low + high) * 0.5F;
    floats reach = has_offsets
                       ? greater(greater(high - group->centre, group->centre - low), splat(LEAST_REACH))
                       : pick(is_less(-low, high), -peak, peak);
    group->unit = reach * (1.0F / FIXED_REACH);
    floats to_fixed = (float)FIXED_REACH / reach;

    group->importance = splat(importance ? LEAST_IMPORTANCE : 1);
    floats damping = splat(0);
    for (size_t i = 0; importance && i < n; i++) {
        group->importance = greater(group->importance, importance[i]);
        damping += importance[i];
    }
    damping = damping * (IMPORTANCE_DAMPING / (float)n) + LEAST_IMPORTANCE;
    if (importance) group->importance += damping;
    float base_weight = importance ? BASE_WEIGHT_WITH_IMPORTANCE : search->of->base_weight;
    floats slope = search->heaviest / (base_weight + 1) / group->importance;
    floats least = slope * base_weight;
    slope /= peak;
    for (size_t i = 0; i < n; i += 2) {
        floats weights[2];
        for (size_t j = 0; j < 2; j++) {
            weights[j] = least + magnitude_of(x[i + j]) * slope;
            if (importance)
                weights[j] = clamp(weights[j] * (importance[i + j] + damping), 1, search->heaviest);
        }
        group->weights[i / 2] = pair_of(weights[0], weights[1]);
        group->fixed[i / 2] =
            has_offsets ? pair_of((x[i] - group->centre) * to_fixed, (x[i + 1] - group->centre) * to_fixed)
                        : pair_of(x[i] * to_fixed, x[i + 1] * to_fixed);
    }
}

/* With the levels kept, another step s and offset o add this to the error:
 *   spread * (s - step)^2 + weight * (o + s * mean_level - mean)^2 */
typedef struct {
    floats step, spread, mean, mean_level, weight;
} group_fit;

INLINE group_fit fit_group(size_t n, bool has_offsets, const fixed_search *search, const fixed_group *group) {
    words zeros = bits_of(splat(0)), ones = zeros + 0x10001, w = zeros, wx = zeros;
    for (size_t i = 0; has_offsets && i < n / 2; i++) {
        w += add_pair_products(group->weights[i], ones);
        wx += add_pair_products(group->weights[i], group->fixed[i]);
    }
    floats weight = from_integers(w), per_weight = inverse_of(weight), mean = from_integers(wx) * per_weight;
    group_fit best = {
        .step = splat(0), .spread = splat(0), .mean = mean, .mean_level = splat(0), .weight = weight};
    floats best_gain = splat(-0x1p100F);
    for (size_t t = 0; t < search->n_trials; t++) {
        words wq = zeros, wqq = zeros, wqx = zeros;
        for (size_t i = 0; i < n / 2; i++) {
            words x = group->fixed[i];
            words q = nearest_pair_levels(has_offsets ? add_pairs(x, search->shifts[t]) : x,
                                          search->multipliers[t], search->lowest, search->highest);
            words weighted = multiply_pairs(q, group->weights[i]);
            if (has_offsets) wq += add_pair_products(weighted, ones);
            wqq += add_pair_products(weighted, q);
            wqx += add_pair_products(weighted, x);
        }
        float pull = PRIOR_WEIGHT * search->steps[t];
        floats mean_level = from_integers(wq) * per_weight;
        floats spread = from_integers(wqq) + PRIOR_WEIGHT, covariance = from_integers(wqx) + pull;
        if (has_offsets) {
            spread -= from_integers(wq) * mean_level;
            covariance -= from_integers(wq) * mean;
        }
        floats step = covariance / spread, gain = step * covariance - pull * search->steps[t];
        words is_better = is_less(best_gain, gain);
        best_gain = greater(best_gain, gain);
        best.step = pick(is_better, step, best.step);
        best.spread = pick(is_better, spread, best.spread);
        if (has_offsets) best.mean_level = pick(is_better, mean_level, best.mean_level);
    }
    return (group_fit){.step = best.step * group->unit,
                       .spread = best.spread * group->importance,
                       .mean = group->centre + mean * group->unit,
                       .mean_level = best.mean_level + (float)search->middle,
                       .weight = weight * group->importance};
}

/* Rounds the steps first, so that the offsets can make up for it. */
static void round_fits(const qd_span_search *search, const group_fit fits[], floats steps[], floats offsets[],
                       qd_span_codes *codes, size_t first_span) {
    size_t n_groups = QD_SPAN / search->group;
    bool has_units = search->furthest_multiple != 0, has_both = has_units && search->has_offsets;
    floats costs[QD_MAX_SPAN_GROUPS] = {0}, units[2] = {splat(1), splat(1)};
    for (size_t g = 0; g < n_groups; g++) {
        steps[g] = has_units ? fits[g].step : nearest_f16(fits[g].step);
        costs[g] = fits[g].spread;
        /* Such offsets cannot be positive, and then the step has to reach the values alone. */
        if (!has_both) continue;
        floats excess = greater(fits[g].mean - steps[g] * fits[g].mean_level, splat(0));
        floats leverage = fits[g].weight * fits[g].mean_level;
        steps[g] += excess * (leverage / (fits[g].spread + leverage * fits[g].mean_level));
    }
    if (has_units) units[0] = round_to_multiples(search, steps, costs);
    for (size_t g = 0; g < n_groups; g++) {
        offsets[g] = splat(0);
        if (search->has_offsets) offsets[g] = fits[g].mean - steps[g] * units[0] * fits[g].mean_level;
        offsets[g] = has_units ? greater(-offsets[g], splat(0)) : nearest_f16(offsets[g]);
        costs[g] = fits[g].weight;
    }
    if (has_both) units[1] = round_to_multiples(search, offsets, costs);
    for (size_t i = 0; i < 2; i++) store_lanes(codes->units[i], first_span, units[i]);
    for (size_t g = 0; g < n_groups; g++) {
        store_lanes(codes->steps[g], first_span, steps[g]);
        store_lanes(codes->offsets[g], first_span, offsets[g]);
        steps[g] *= units[0];
        if (has_units) offsets[g] *= -units[1];
    }
}

INLINE void round_values(size_t n, bool has_offsets, const qd_span_search *search, const floats x[],
                         const floats steps[], const floats offsets[], qd_span_codes *codes,
                         size_t first_span) {
    float lowest = (float)search->lowest, highest = (float)search->highest,
          rounder = INTEGER_ROUNDER - lowest;
    floats difference = splat(0), source = splat(0);
    words quads[QD_SPAN / 4];
    for (size_t g = 0; g < QD_SPAN / n; g++) {
        floats inverse = inverse_of(steps[g]);
        for (size_t i = g * n; i < (g + 1) * n; i += 4) {
            words quad = bits_of(splat(0));
            floats misses[4];
            for (size_t j = 0; j < 4; j++) {
                floats above = x[i + j];
                if (has_offsets) above -= offsets[g];
                floats rounded = clamp(above * inverse, lowest, highest) + rounder;
                floats decoded = (rounded - rounder) * steps[g];
                if (has_offsets) decoded += offsets[g];
                misses[j] = decoded - x[i + j];
                quad |= (bits_of(rounded) & 0xff) << (8 * j);
            }
            quads[i / 4] = quad;
            difference += sum_four_squares(misses);
            source += sum_four_squares(x + i);
        }
    }
    store_lanes(codes->difference, first_span, difference);
    store_lanes(codes->source, first_span, source);
    store_levels(quads, codes, first_span);
}

INLINE void search_lanes(size_t n, bool has_offsets, const fixed_search *search, const lane_spans *spans) {
    const floats *x = spans->x;
    const float *importance = spans->importance;
    qd_span_codes *codes = spans->codes;
    size_t first_span = spans->first_span;
    group_fit fits[QD_MAX_SPAN_GROUPS];
    for (size_t g = 0; g < QD_SPAN / n; g++) {
        fixed_group group;
        if (importance) {
            floats columns[MAX_GROUP];
            load_columns(QD_F32, (const uint8_t *)importance, g * n, n, columns);
            fix_group(n, has_offsets, search, x + g * n, columns, &group);
        } else {
            fix_group(n, has_offsets, search, x + g * n, NULL, &group);
        }
        fits[g] = fit_group(n, has_offsets, search, &group);
    }
    floats steps[QD_MAX_SPAN_GROUPS], offsets[QD_MAX_SPAN_GROUPS];
    round_fits(search->of, fits, steps, offsets, codes, first_span);
    round_values(n, has_offsets, search->of, x, steps, offsets, codes, first_span);
}

static void search_linear(const qd_span_search *of, const lane_spans *spans) {
    fixed_search search = fix_search(of, spans->n_trials);
    if (of->has_offsets && of->group == MAX_GROUP)
        search_lanes(MAX_GROUP, true, &search, spans);
    else if (of->has_offsets)
        search_lanes(MAX_GROUP / 2, true, &search, spans);
    else if (of->group == MAX_GROUP)
        search_lanes(MAX_GROUP, false, &search, spans);
    else
        search_lanes(MAX_GROUP / 2, false, &search, spans);
}
