/* What the searches of spans.h share. Vector i holds value i of as many spans as there are lanes. No branch
 * depends on the values: masks make every choice. */
#ifndef QD_TEMPLATE_LANES_H
#define QD_TEMPLATE_LANES_H

#include "template_encode.h"

enum { N_UNIT_TRIALS = 8 };

/* A group of zeros, or of no importance, must not divide by zero. */
#define LEAST_REACH 0x1p-60F
#define LEAST_IMPORTANCE 0x1p-60F
/* A measured importance leaves little to guess from the magnitudes. */
#define BASE_WEIGHT_WITH_IMPORTANCE 5.0F
/* A column that the calibration text left idle may not be so in other text. Each gains this share of the
 * mean. */
#define IMPORTANCE_DAMPING 0.02F
/* Of the units that are tried, as a share of the first. */
#define WIDEST_UNIT_SPACING 0.028F

INLINE words is_less(floats a, floats b) {
    return spread_sign(bits_of(a - b));
}

INLINE floats pick(words mask, floats if_set, floats if_clear) {
    return from_bits((bits_of(if_set) & mask) | (bits_of(if_clear) & ~mask));
}

INLINE words pick_words(words mask, words if_set, words if_clear) {
    return (if_set & mask) | (if_clear & ~mask);
}

INLINE floats nearest_within(floats values, float lowest, float highest) {
    return clamp(values, lowest, highest) + INTEGER_ROUNDER - INTEGER_ROUNDER;
}

/* 1 / values, and 0 for 0. */
INLINE floats inverse_of(floats values) {
    words is_zero = spread_sign(bits_of(magnitude_of(values)) - 1);
    return from_bits(bits_of(1.0F / pick(is_zero, splat(1), values)) & ~is_zero);
}

INLINE floats round_to_f16(floats values, float subnormal_bias) {
    floats magnitude = magnitude_of(values);
    floats rounder =
        from_bits((bits_of(greater(magnitude, splat(0x1p-14F))) & QD_F32_INFINITY) + (13U << 23));
    magnitude += pick(is_less(magnitude, splat(0x1p-14F)), splat(subnormal_bias), splat(0));
    return from_bits(bits_of(magnitude + rounder - rounder) | (bits_of(values) & QD_F32_SIGN));
}

/* Among F16's subnormals it rounds away from zero, so that a tiny step still covers its values. */
INLINE floats nearest_f16(floats values) {
    return round_to_f16(values, 0x1p-25F);
}

/* columns[i] gets value `first + i` of each lane's span. */
INLINE void load_columns(qd_dtype dtype, const uint8_t *spans, size_t first, size_t n_columns,
                         floats columns[]) {
    for (size_t i = 0; i < n_columns; i += LANES) {
        words rows[LANES];
        for (size_t lane = 0; lane < LANES; lane++)
            rows[lane] = bits_of(load_values(spans, dtype, lane * QD_SPAN + first + i));
        transpose(rows);
        for (size_t lane = 0; lane < LANES; lane++) columns[i + lane] = from_bits(rows[lane]);
    }
}

/* The value of the largest magnitude, with its sign. It is never 0. */
INLINE floats signed_peak(const floats x[], size_t n) {
    floats low = splat(0), high = splat(LEAST_REACH);
    for (size_t i = 0; i < n; i++) {
        low = lesser(low, x[i]);
        high = greater(high, x[i]);
    }
    return pick(is_less(-low, high), high, low);
}

/* The multiples that a type can store are first + n * stride, for n from `lowest` to `highest`. */
typedef struct {
    float first, stride, lowest, highest;
} multiple_range;

INLINE multiple_range multiples_of(const qd_span_search *search) {
    float furthest = (float)search->furthest_multiple;
    if (search->kind == QD_CODEBOOK_LEVELS)
        return (multiple_range){.first = 1, .stride = 2, .highest = (furthest - 1) / 2};
    if (furthest < 0) return (multiple_range){.stride = 1, .lowest = furthest, .highest = -furthest - 1};
    return (multiple_range){.stride = 1, .highest = furthest};
}

INLINE floats nearest_multiple(multiple_range range, floats wanted) {
    if (range.first == 0) return nearest_within(wanted, range.lowest, range.highest);
    return nearest_within((wanted - range.first) * (1 / range.stride), range.lowest, range.highest) *
               range.stride +
           range.first;
}

/* The unit whose multiples come closest to what is wanted, where a miss costs its square times `costs`.
 * Each trial gives the largest another multiple, and least squares then moves the unit. */
static floats fit_unit(const qd_span_search *search, const floats wanted[], const floats costs[]) {
    size_t n_groups = QD_SPAN / search->group;
    multiple_range range = multiples_of(search);
    floats peak = signed_peak(wanted, n_groups), per_peak = 1.0F / peak, shares[QD_MAX_SPAN_GROUPS];
    floats best = splat(0), least_cost = splat(0);
    for (size_t g = 0; g < n_groups; g++) shares[g] = wanted[g] * per_peak;
    float furthest = (float)search->furthest_multiple, top = furthest, spacing = furthest < 0 ? -1 : 1;
    if (spacing / furthest > WIDEST_UNIT_SPACING) {
        spacing = furthest * WIDEST_UNIT_SPACING;
        top += spacing;
    }
    for (int t = 0; t < N_UNIT_TRIALS; t++) {
        floats square = splat(LEAST_IMPORTANCE), pull = splat(0), cost = splat(0);
        for (size_t g = 0; g < n_groups; g++) {
            floats multiple = nearest_multiple(range, shares[g] * top),
                   miss = shares[g] - multiple * (1 / top);
            floats weighted = multiple * costs[g];
            square += weighted * multiple;
            pull += weighted * miss;
            cost += miss * miss * costs[g];
        }
        floats move = pull / square, unit = move + 1 / top;
        cost -= move * pull;
        best = t == 0 ? unit : pick(is_less(cost, least_cost), unit, best);
        least_cost = t == 0 ? cost : lesser(cost, least_cost);
        top -= spacing;
    }
    return best * peak;
}

/* Replaces what is wanted with multiples, and returns their F16 unit. */
static floats round_to_multiples(const qd_span_search *search, floats wanted[], const floats costs[]) {
    floats unit = nearest_f16(fit_unit(search, wanted, costs)), inverse = inverse_of(unit);
    multiple_range range = multiples_of(search);
    for (size_t g = 0; g < QD_SPAN / search->group; g++)
        wanted[g] = nearest_multiple(range, wanted[g] * inverse);
    return unit;
}

/* Each word of `quads` has the levels of four values. */
INLINE void store_levels(words quads[QD_SPAN / 4], qd_span_codes *codes, size_t first_span) {
    for (size_t i = 0; i < QD_SPAN / 4; i += LANES) {
        transpose(quads + i);
        for (size_t lane = 0; lane < LANES; lane++)
            memcpy(codes->levels[first_span + lane] + 4 * i, &quads[i + lane], sizeof(words));
    }
}

INLINE floats sum_four_squares(const floats four[]) {
    return (four[0] * four[0] + four[1] * four[1]) + (four[2] * four[2] + four[3] * four[3]);
}

/* The spans in the lanes, and where their results go. */
typedef struct {
    floats x[QD_SPAN];
    const float *importance; /* of the first lane's span and those after it, or NULL */
    qd_span_codes *codes;
    size_t first_span, n_trials;
} lane_spans;

/* The weight of each value's error, which is never 0. */
static void weigh_values(const qd_span_search *search, const lane_spans *spans, floats weights[QD_SPAN]) {
    float base_weight = spans->importance ? BASE_WEIGHT_WITH_IMPORTANCE : search->base_weight;
    floats per_importance = splat(0);
    if (spans->importance) {
        load_columns(QD_F32, (const uint8_t *)spans->importance, 0, QD_SPAN, weights);
        floats sums[4] = {splat(LEAST_IMPORTANCE), splat(0), splat(0), splat(0)};
        for (size_t i = 0; i < QD_SPAN; i += 4)
            for (size_t j = 0; j < 4; j++) sums[j] += weights[i + j];
        per_importance = 1.0F / ((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
    for (size_t first = 0; first < QD_SPAN; first += search->group) {
        floats slope = 1.0F / base_weight / magnitude_of(signed_peak(spans->x + first, search->group));
        for (size_t i = first; i < first + search->group; i++) {
            floats weight = magnitude_of(spans->x[i]) * slope + 1.0F;
            if (spans->importance) weight *= weights[i] * per_importance + IMPORTANCE_DAMPING / QD_SPAN;
            weights[i] = weight;
        }
    }
}

/* What a level stands for, in units of the alphabet. */
INLINE floats letter_of(const int8_t alphabet[16], words level) {
    return from_integers(look_up(alphabet, level)) * 0x1p-24F;
}

/* Stores the levels of an alphabet, and their errors under the steps as they are stored. */
static void finish_letters(const qd_span_search *search, const lane_spans *spans, const words levels[QD_SPAN],
                           const floats steps[]) {
    floats difference = splat(0), source = splat(0);
    words quads[QD_SPAN / 4];
    for (size_t i = 0, g = 0; i < QD_SPAN; g++) {
        floats step = steps[g] * search->alphabet_unit;
        for (size_t end = i + search->group; i < end; i += 4) {
            const floats *x = spans->x + i;
            floats misses[4];
            for (size_t j = 0; j < 4; j++)
                misses[j] = letter_of(search->alphabet, levels[i + j]) * step - x[j];
            quads[i / 4] = levels[i] | levels[i + 1] << 8 | levels[i + 2] << 16 | levels[i + 3] << 24;
            difference += sum_four_squares(misses);
            source += sum_four_squares(x);
        }
    }
    store_lanes(spans->codes->difference, spans->first_span, difference);
    store_lanes(spans->codes->source, spans->first_span, source);
    store_levels(quads, spans->codes, spans->first_span);
}

#endif
