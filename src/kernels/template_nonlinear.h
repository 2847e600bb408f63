/* The search for levels that are spaced unevenly, as IQ4's are, or that share a step throughout a span, as
 * the ternary types' do.
 *
 *  1. Each trial puts the group's peak somewhere near an end of the alphabet, and rounds the group. Least
 *     squares gives the best step for those levels and how much error it removes. The best trial wins.
 *  2. The steps are rounded to F16, or to multiples of a unit, and the values are rounded once more.
 *
 * Rounding takes no search. The alphabet's range is cut into 16 even cells, in each of which only two levels
 * can be the nearest, and a byte shuffle looks those up. */
#include "template_lanes.h"

enum { N_CELLS = 16 };

typedef struct {
    int8_t lower_level[N_CELLS], lower[N_CELLS], upper[N_CELLS];
    float per_width, shift; /* from a value that is 2^24 times its letter to its cell */
} cell_table;

static cell_table make_cells(const qd_span_search *search) {
    float first = search->nonlinear.first_cell, width = search->nonlinear.cell_width;
    cell_table cells = {.per_width = 0x1p-24F / width, .shift = -first / width - 0.5F};
    const int8_t *letters = search->alphabet;
    for (int cell = 0, level = 0; cell < N_CELLS; cell++) {
        while (level + 1 < search->highest &&
               (float)(letters[level] + letters[level + 1]) < 2 * (first + (float)cell * width))
            level++;
        cells.lower_level[cell] = (int8_t)level;
        cells.lower[cell] = letters[level];
        cells.upper[cell] = letters[level + 1];
    }
    return cells;
}

typedef struct {
    words cell, is_upper;
    floats letter; /* times 2^24 */
} rounding;

INLINE rounding round_to_letter(const cell_table *cells, floats scaled) {
    words cell = bits_of(clamp(scaled * cells->per_width + cells->shift, 0, N_CELLS - 1) + INTEGER_ROUNDER);
    floats lower = from_integers(look_up(cells->lower, cell)),
           upper = from_integers(look_up(cells->upper, cell));
    words is_upper = is_less(upper - scaled, scaled - lower);
    return (rounding){.cell = cell, .is_upper = is_upper, .letter = pick(is_upper, upper, lower)};
}

/* Another step adds spread * (its distance)^2 to the error. */
typedef struct {
    floats step, spread;
} letter_fit;

INLINE letter_fit fit_letters(const qd_span_search *search, const cell_table *cells, size_t n_trials,
                              const floats x[], const floats weights[]) {
    floats peak = signed_peak(x, search->group), best_gain = splat(0);
    if (search->alphabet[0] == -search->alphabet[search->highest]) peak = magnitude_of(peak);
    floats per_peak = 1.0F / peak, shares[QD_SPAN];
    for (size_t i = 0; i < search->group; i++) shares[i] = x[i] * per_peak;
    letter_fit best = {.step = splat(0), .spread = splat(0)};
    for (size_t t = 0; t < n_trials; t++) {
        floats wqq = splat(1), wqx = splat(0);
        float reach = search->nonlinear.peaks[t] * 0x1p24F;
        for (size_t i = 0; i < search->group; i++) {
            floats q = round_to_letter(cells, shares[i] * reach).letter, weighted = q * weights[i];
            wqq += weighted * q;
            wqx += weighted * shares[i];
        }
        floats step = wqx / wqq, gain = step * wqx;
        words is_better = is_less(best_gain, gain);
        best_gain = greater(best_gain, gain);
        best.step = pick(is_better, step, best.step);
        best.spread = pick(is_better, wqq, best.spread);
    }
    return (letter_fit){.step = best.step * 0x1p24F * peak, .spread = best.spread * 0x1p-48F};
}

static void search_nonlinear(const qd_span_search *search, const lane_spans *spans) {
    size_t n = search->group, n_groups = QD_SPAN / n;
    cell_table cells = make_cells(search);
    floats weights[QD_SPAN], steps[QD_MAX_SPAN_GROUPS], costs[QD_MAX_SPAN_GROUPS];
    weigh_values(search, spans, weights);
    for (size_t g = 0; g < n_groups; g++) {
        letter_fit fit = fit_letters(search, &cells, spans->n_trials, spans->x + g * n, weights + g * n);
        /* IQ4 has no level 0, so the least F16 would be further off than that. */
        fit.step = pick(is_less(magnitude_of(fit.step), splat(0x1p-29F)), splat(0), fit.step);
        steps[g] = search->furthest_multiple ? fit.step : nearest_f16(fit.step);
        costs[g] = fit.spread;
    }
    floats unit = search->furthest_multiple ? round_to_multiples(search, steps, costs) : splat(1);
    store_lanes(spans->codes->units[0], spans->first_span, unit);
    words levels[QD_SPAN];
    for (size_t g = 0; g < n_groups; g++) {
        store_lanes(spans->codes->steps[g], spans->first_span, steps[g]);
        steps[g] *= unit;
        floats inverse = inverse_of(steps[g]) * 0x1p24F;
        for (size_t i = g * n; i < (g + 1) * n; i++) {
            rounding nearest = round_to_letter(&cells, spans->x[i] * inverse);
            levels[i] = (look_up(cells.lower_level, nearest.cell) >> 24) - nearest.is_upper;
        }
    }
    finish_letters(search, spans, levels, steps);
}
