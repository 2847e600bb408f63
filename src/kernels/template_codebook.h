/* The search for types whose runs of 8 or 4 values are points of a codebook, under odd multiples of a unit.
 *
 *  1. Signs are taken out. Where a run must have an even number of them, the value that it costs least to get
 *     wrong takes the other sign (take_signs).
 *  2. Each trial guesses a group's step from its magnitudes, finds the points for that step, and fits the
 *     step to them by least squares. The best trial wins (fit_steps).
 *  3. The steps become multiples of a unit, and the points are found once more.
 *  4. Least squares refits the unit to the points (refit_unit).
 *
 * A point is found exactly, and with no branch or gather, by codebook.h's trellis (cheapest_points). Each
 * digit that a value may take becomes a word with the weighted error above, and its share of the key below.
 * Sums of such words add both, so the least sum names the best point. */
#include "template_lanes.h"

enum { SIGN_RUN = 8, MAX_SPAN_POINTS = QD_SPAN / 4, KEY_MASK = (1 << QD_KEY_BITS) - 1 };

/* What a word holds above its key, less room for rounding. */
#define MOST_COST ((float)(1 << (32 - QD_KEY_BITS)) - 16)
#define PEAK_SHARE 0.06F

/* Points go through the trellis several at a time, which shares the reading of its steps. */
typedef words bundle[BLOCK_VECTORS];

typedef struct {
    const qd_span_search *of;
    const qd_trellis *trellis;
    size_t n_digits;
    float letters[QD_LEVEL_FLAG], shift;       /* without a sign or a shift */
    floats targets[QD_SPAN], weights[QD_SPAN]; /* the values over the span's peak, less their signs */
    words flags[QD_SPAN];
} point_search;

INLINE unsigned radix_of(size_t n_digits) {
    return n_digits == QD_MAX_DIGITS ? 3 : 8;
}

INLINE void cheapest_points(size_t n_values, const qd_trellis *trellis, bundle quarters[4][QD_QUARTER_VALUES],
                            bundle best) {
    bundle slots[QD_MAX_SLOTS], *next = slots;
    for (size_t second = 0; second < n_values; second++)
        for (size_t first = 0; first < n_values; first++, next++)
            for (size_t b = 0; b < BLOCK_VECTORS; b++)
                (*next)[b] = quarters[0][first][b] + quarters[1][second][b];
    for (size_t i = 0, n_merges = trellis->n_merges; i < n_merges; i++, next++) {
        const words *one = slots[trellis->merges[i][0]], *other = slots[trellis->merges[i][1]];
        for (size_t b = 0; b < BLOCK_VECTORS; b++) (*next)[b] = lesser_words(one[b], other[b]);
    }
    const uint8_t *slot = trellis->row_slots, *length = trellis->row_lengths;
    for (size_t b = 0; b < BLOCK_VECTORS; b++) best[b] = ~bits_of(splat(0));
    for (size_t fourth = 0; fourth < n_values; fourth++) {
        bundle of_thirds;
        bool has_any = false;
        for (size_t b = 0; b < BLOCK_VECTORS; b++) of_thirds[b] = ~bits_of(splat(0));
        for (size_t third = 0; third < n_values; third++, length++) {
            if (*length == 0) continue;
            const uint8_t *end = slot + *length;
            bundle least;
            for (size_t b = 0; b < BLOCK_VECTORS; b++) least[b] = slots[*slot][b];
            while (++slot < end)
                for (size_t b = 0; b < BLOCK_VECTORS; b++) least[b] = lesser_words(least[b], slots[*slot][b]);
            for (size_t b = 0; b < BLOCK_VECTORS; b++)
                of_thirds[b] = lesser_words(of_thirds[b], least[b] + quarters[2][third][b]);
            has_any = true;
        }
        if (has_any)
            for (size_t b = 0; b < BLOCK_VECTORS; b++)
                best[b] = lesser_words(best[b], of_thirds[b] + quarters[3][fourth][b]);
    }
}

/* Fills in vector b of the quarters for the point at `first`, and returns the error of a cost of 1. */
INLINE floats price_digits(size_t n_digits, const point_search *s, size_t first, floats step, floats inverse,
                           float shift, size_t b, bundle quarters[4][QD_QUARTER_VALUES]) {
    unsigned radix = radix_of(n_digits), place = 1;
    float middle = (s->letters[0] + s->letters[radix - 1]) / 2, reach = s->letters[radix - 1] - middle;
    floats scaled[QD_MAX_DIGITS], worst = splat(0);
    for (size_t i = 0; i < n_digits; i++) {
        scaled[i] = s->targets[first + i] * inverse - shift;
        floats furthest = magnitude_of(scaled[i] - middle) + reach;
        worst += furthest * furthest * s->weights[first + i];
    }
    floats to_cost = MOST_COST / worst;
    words costs[QD_MAX_DIGITS][QD_LEVEL_FLAG];
#pragma GCC unroll 8
    for (size_t i = 0; i < n_digits; i++, place *= radix) {
        floats weight = s->weights[first + i] * to_cost;
        for (unsigned digit = 0; digit < radix; digit++) {
            floats miss = scaled[i] - s->letters[digit];
            costs[i][digit] = (bits_of(miss * miss * weight + 0x1p23F) << QD_KEY_BITS) + digit * place;
        }
    }
    for (size_t q = 0; q < 4; q++)
        for (size_t v = 0; v < (n_digits == 4 ? radix : radix * radix); v++)
            quarters[q][v][b] =
                n_digits == 4 ? costs[q][v] : costs[2 * q][v % radix] + costs[2 * q + 1][v / radix];
    return worst * (1 / MOST_COST) * step * step;
}

typedef struct {
    words keys[MAX_SPAN_POINTS]; /* with the flag of a shift above them */
    floats errors[MAX_SPAN_POINTS];
} point_choice;

INLINE void find_points_of(size_t n_digits, const point_search *s, const floats steps[], float shift,
                           point_choice *choice) {
    floats inverses[QD_MAX_SPAN_GROUPS];
    for (size_t g = 0; g < QD_SPAN / s->of->group; g++) inverses[g] = inverse_of(steps[g]);
    unsigned group_bits = (unsigned)__builtin_ctzll(s->of->group);
    for (size_t point = 0; point < QD_SPAN / n_digits; point += BLOCK_VECTORS) {
        bundle quarters[4][QD_QUARTER_VALUES], best;
        for (size_t b = 0; b < BLOCK_VECTORS; b++) {
            size_t first = (point + b) * n_digits, g = first >> group_bits;
            choice->errors[point + b] =
                price_digits(n_digits, s, first, steps[g], inverses[g], shift, b, quarters);
        }
        cheapest_points(n_digits == 4 ? 8 : QD_QUARTER_VALUES, s->trellis, quarters, best);
        for (size_t b = 0; b < BLOCK_VECTORS; b++) {
            choice->keys[point + b] = (best[b] & KEY_MASK) | (uint32_t)(shift < 0) << QD_KEY_BITS;
            choice->errors[point + b] *= from_integers(best[b] >> QD_KEY_BITS);
        }
    }
}

static void find_shifted_points(const point_search *s, const floats steps[], float shift,
                                point_choice *choice) {
    if (s->n_digits == 4)
        find_points_of(4, s, steps, shift, choice);
    else
        find_points_of(QD_MAX_DIGITS, s, steps, shift, choice);
}

/* Where there are shifts, each run that shares one takes the better. */
static void find_points(const point_search *s, const floats steps[], point_choice *best) {
    find_shifted_points(s, steps, s->shift, best);
    size_t n_together = s->of->codebook.shifted_run / s->n_digits;
    if (n_together == 0) return;
    point_choice lower;
    find_shifted_points(s, steps, -s->shift, &lower);
    for (size_t first = 0; first < QD_SPAN / s->n_digits; first += n_together) {
        floats excess = splat(0);
        for (size_t p = first; p < first + n_together; p++) excess += lower.errors[p] - best->errors[p];
        for (size_t p = first; p < first + n_together; p++)
            best->keys[p] = pick_words(is_less(excess, splat(0)), lower.keys[p], best->keys[p]);
    }
}

/* The levels, with the flags of shifts but not yet those of signs. */
static void spell_keys(const point_search *s, const point_choice *choice, words levels[QD_SPAN]) {
    float radix = (float)radix_of(s->n_digits);
    floats rests[MAX_SPAN_POINTS];
    for (size_t p = 0; p < QD_SPAN / s->n_digits; p++) rests[p] = from_integers(choice->keys[p] & KEY_MASK);
    for (size_t i = 0; i < s->n_digits; i++) {
        for (size_t p = 0, at = i; at < QD_SPAN; p++, at += s->n_digits) {
            floats above = (rests[p] - (radix - 1) / 2) * (1 / radix) + INTEGER_ROUNDER - INTEGER_ROUNDER;
            words digit = bits_of(rests[p] - above * radix + INTEGER_ROUNDER) & 7;
            levels[at] = digit | (choice->keys[p] >> QD_KEY_BITS) * QD_LEVEL_FLAG;
            rests[p] = above;
        }
    }
}

typedef struct {
    floats wqq, wqx, wxx;
} point_sums;

INLINE point_sums sum_group(const point_search *s, const words levels[], size_t g) {
    point_sums sums = {.wqq = splat(0), .wqx = splat(0), .wxx = splat(0)};
    for (size_t i = g * s->of->group; i < (g + 1) * s->of->group; i++) {
        floats q = letter_of(s->of->alphabet, levels[i]), weighted = s->targets[i] * s->weights[i];
        sums.wqq += q * q * s->weights[i];
        sums.wqx += weighted * q;
        sums.wxx += weighted * s->targets[i];
    }
    return sums;
}

static void take_signs(point_search *s) {
    for (size_t first = 0; first < QD_SPAN; first += SIGN_RUN) {
        floats *x = s->targets + first;
        words parity = bits_of(splat(0)), cheapest = ~parity;
        for (uint32_t i = 0; i < SIGN_RUN; i++) {
            parity ^= bits_of(x[i]);
            floats cost = magnitude_of(x[i] * s->weights[first + i]);
            cheapest = lesser_words(cheapest, (bits_of(cost) & ~7U) | i);
        }
        for (uint32_t i = 0; i < SIGN_RUN; i++) {
            words sign = bits_of(x[i]) & QD_F32_SIGN;
            if (s->of->codebook.has_even_signs) sign ^= parity & (((cheapest & 7) ^ i) - 1) & QD_F32_SIGN;
            s->flags[first + i] = sign >> 28;
            x[i] = from_bits(bits_of(x[i]) ^ sign);
        }
    }
}

/* About each group's weighted root mean square, and a little of its peak. */
static void find_typical_magnitudes(const point_search *s, floats typical[]) {
    size_t n = s->of->group;
    for (size_t g = 0; g < QD_SPAN / n; g++) {
        floats w = splat(0), wx = splat(0), wxx = splat(0);
        for (size_t i = g * n; i < (g + 1) * n; i++) {
            floats weighted = s->targets[i] * s->weights[i];
            w += s->weights[i];
            wx += magnitude_of(weighted);
            wxx += weighted * s->targets[i];
        }
        typical[g] = (wx / w + wxx / (wx + LEAST_REACH)) * 0.5F +
                     magnitude_of(signed_peak(s->targets + g * n, n)) * PEAK_SHARE;
    }
}

/* Another step adds spread * (its distance)^2 to a group's error. */
static void fit_steps(const point_search *s, size_t n_trials, floats steps[], floats spreads[]) {
    size_t n_groups = QD_SPAN / s->of->group;
    floats typical[QD_MAX_SPAN_GROUPS], gains[QD_MAX_SPAN_GROUPS];
    find_typical_magnitudes(s, typical);
    for (size_t g = 0; g < n_groups; g++) steps[g] = spreads[g] = gains[g] = splat(0);
    for (size_t t = 0; t < n_trials; t++) {
        point_choice choice;
        words levels[QD_SPAN];
        floats tried[QD_MAX_SPAN_GROUPS] = {0};
        for (size_t g = 0; g < n_groups; g++)
            tried[g] = typical[g] * (1 / s->of->codebook.typical_letters[t]);
        /* The shift hardly changes the step, so a trial takes only one. */
        find_shifted_points(s, tried, t % 2 ? -s->shift : s->shift, &choice);
        spell_keys(s, &choice, levels);
        for (size_t g = 0; g < n_groups; g++) {
            point_sums sums = sum_group(s, levels, g);
            floats step = greater(sums.wqx / sums.wqq, splat(0)), gain = step * sums.wqx;
            words is_better = is_less(gains[g], gain);
            gains[g] = greater(gains[g], gain);
            steps[g] = pick(is_better, step, steps[g]);
            spreads[g] = pick(is_better, sums.wqq, spreads[g]);
        }
    }
}

static floats refit_unit(const point_search *s, const words levels[], const floats multiples[]) {
    floats wqq = splat(0), wqx = splat(0), wxx = splat(0);
    for (size_t g = 0; g < QD_SPAN / s->of->group; g++) {
        point_sums sums = sum_group(s, levels, g);
        wqq += sums.wqq * multiples[g] * multiples[g];
        wqx += sums.wqx * multiples[g];
        wxx += sums.wxx;
    }
    floats unit = greater(wqx / wqq, splat(0));
    floats relative_error = clamp(1.0F - unit * wqx / (wxx + LEAST_REACH), 0, 0.5F);
    return unit * (relative_error * s->of->codebook.regrowth + 1.0F);
}

static void search_codebook(const qd_span_search *of, const lane_spans *spans) {
    point_search s;
    s.of = of;
    s.trellis = qd_trellis_of(of->codebook.id);
    s.n_digits = qd_point_lists[of->codebook.id].n_digits;
    bool has_signs = of->codebook.shifted_run == 0;
    s.shift = has_signs ? 0 : (float)(of->alphabet[0] - of->alphabet[QD_LEVEL_FLAG]) / 2;
    for (size_t digit = 0; digit < QD_LEVEL_FLAG; digit++)
        s.letters[digit] = (float)of->alphabet[digit] - s.shift;
    weigh_values(of, spans, s.weights);
    floats peak = magnitude_of(signed_peak(spans->x, QD_SPAN)), per_peak = 1.0F / peak;
    for (size_t i = 0; i < QD_SPAN; i++) s.targets[i] = spans->x[i] * per_peak;
    if (has_signs) take_signs(&s);

    size_t n_groups = QD_SPAN / of->group;
    floats steps[QD_MAX_SPAN_GROUPS] = {0}, spreads[QD_MAX_SPAN_GROUPS], multiples[QD_MAX_SPAN_GROUPS];
    fit_steps(&s, spans->n_trials, steps, spreads);
    /* F16 is coarse for a tiny unit, so the multiples must be those of one that it holds. */
    floats to_stored = peak * (1 / of->alphabet_unit);
    floats unit = nearest_f16(fit_unit(of, steps, spreads) * to_stored) / to_stored,
           inverse = inverse_of(unit);
    for (size_t g = 0; g < n_groups; g++) {
        multiples[g] = nearest_multiple(multiples_of(of), steps[g] * inverse);
        steps[g] = multiples[g] * unit;
        store_lanes(spans->codes->steps[g], spans->first_span, multiples[g]);
    }
    point_choice best;
    words levels[QD_SPAN];
    find_points(&s, steps, &best);
    spell_keys(&s, &best, levels);

    unit = round_to_f16(refit_unit(&s, levels, multiples) * to_stored, 0);
    store_lanes(spans->codes->units[0], spans->first_span, unit);
    for (size_t g = 0; g < n_groups; g++) steps[g] = multiples[g] * unit;
    for (size_t i = 0; has_signs && i < QD_SPAN; i++) levels[i] |= s.flags[i];
    finish_letters(of, spans, levels, steps);
}
