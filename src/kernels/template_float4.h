/* The search for FP4 codes. A step is a float of one byte, so few are worth a try: the one that brings the
 * group's peak nearest to the top level, and some of its neighbours. Each is judged by the error that
 * rounding leaves, and the first wins a tie. */
#ifndef QD_TEMPLATE_FLOAT4_H
#define QD_TEMPLATE_FLOAT4_H

#include "template_lanes.h"

#define TOP_FLOAT4 6.0F

/* Adding this to a magnitude rounds it to a float with so many mantissa bits, whose spacing stays that of
 * `least_normal` below it. The sum's low bits count spacings. */
INLINE floats rounder_for(floats magnitude, float least_normal, unsigned mantissa_bits) {
    return from_bits((bits_of(greater(magnitude, splat(least_normal))) & QD_F32_INFINITY) +
                     ((23 - mantissa_bits) << 23));
}

INLINE floats nearest_float4(floats magnitude) {
    magnitude = lesser(magnitude, splat(TOP_FLOAT4));
    floats rounder = rounder_for(magnitude, 1, 1);
    return magnitude + rounder - rounder;
}

INLINE words float4_code(floats scaled) {
    floats magnitude = lesser(magnitude_of(scaled), splat(TOP_FLOAT4)),
           rounder = rounder_for(magnitude, 1, 1);
    words code = (bits_of(magnitude + rounder) & 7) + (bits_of(rounder) >> 22) - 2 * (127 + 22);
    return code | (bits_of(scaled) >> 28 & (code + 7) & QD_LEVEL_FLAG);
}

/* A power of two puts the peak from 3.5 up to 7, where the top level still serves it. */
INLINE floats step_to_try(const qd_span_search *search, floats peak, int move) {
    unsigned mantissa_bits = search->float4.mantissa_bits;
    float least = search->float4.least_step, most = search->float4.most_step;
    floats step = clamp(peak * (mantissa_bits ? 1 / TOP_FLOAT4 : 0.25F), least / 2, most);
    step = from_bits(bits_of(step) + ((uint32_t)move << (23 - mantissa_bits)));
    if (!mantissa_bits) return clamp(from_bits((bits_of(step) + (1U << 21)) & ~0x7fffffU), least, most);
    floats rounder = rounder_for(step, least * (float)(1U << mantissa_bits), mantissa_bits);
    return clamp(step + rounder - rounder, least, most);
}

INLINE floats float4_error(floats scaled, const floats *weights, size_t i) {
    floats miss = nearest_float4(scaled) - scaled;
    return weights ? miss * miss * weights[i] : miss * miss;
}

/* The loops are apart so that no trial waits for a division. */
INLINE floats best_float4_step(size_t n, const qd_span_search *search, size_t n_trials, const floats x[],
                               const floats *weights) {
    floats magnitudes[2 * QD_MAX_SPAN_GROUPS], peak = splat(0);
    floats steps[QD_MAX_SPAN_TRIALS], inverses[QD_MAX_SPAN_TRIALS], errors[QD_MAX_SPAN_TRIALS];
    for (size_t i = 0; i < n; i++) {
        magnitudes[i] = magnitude_of(x[i]) * (1 / search->float4.factor);
        peak = greater(peak, magnitudes[i]);
    }
    for (size_t t = 0; t < n_trials; t++) {
        steps[t] = step_to_try(search, peak, search->float4.moves[t]);
        inverses[t] = 1.0F / steps[t];
    }
    for (size_t t = 0; t < n_trials; t++) {
        floats even = splat(0), odd = splat(0);
        for (size_t i = 0; i < n; i += 2) {
            even += float4_error(magnitudes[i] * inverses[t], weights, i);
            odd += float4_error(magnitudes[i + 1] * inverses[t], weights, i + 1);
        }
        floats clipped = greater(peak * inverses[t] - TOP_FLOAT4, splat(0));
        errors[t] = weights ? even + odd : even + odd + clipped * clipped * search->float4.clipping_weight;
    }
    floats first = step_to_try(search, peak, 0), best = first, least_error = splat(0x1p100F);
    for (size_t t = 0; t < n_trials; t++) {
        /* In units of the first step, no square overflows or vanishes. */
        floats ratio = first * inverses[t], error = errors[t] / (ratio * ratio);
        best = pick(is_less(error, least_error), steps[t], best);
        least_error = lesser(error, least_error);
    }
    return best;
}

static void search_float4(const qd_span_search *search, const lane_spans *spans) {
    size_t n = search->group;
    floats weights[QD_SPAN], steps[QD_MAX_SPAN_GROUPS];
    words levels[QD_SPAN];
    if (spans->importance) weigh_values(search, spans, weights);
    for (size_t g = 0; g < QD_SPAN / n; g++) {
        const floats *x = spans->x + g * n;
        floats step = spans->importance ? best_float4_step(n, search, spans->n_trials, x, weights + g * n)
                      : n == 16         ? best_float4_step(16, search, spans->n_trials, x, NULL)
                                        : best_float4_step(32, search, spans->n_trials, x, NULL);
        store_lanes(spans->codes->steps[g], spans->first_span, step);
        steps[g] = step * search->float4.factor;
        floats inverse = 1.0F / step;
        for (size_t i = 0; i < n; i++)
            levels[g * n + i] = float4_code(x[i] * (1 / search->float4.factor) * inverse);
    }
    finish_letters(search, spans, levels, steps);
}

#endif
