/* The encoder of the scaled schemes. A region is cut into bands, each one row of groups. Groups down a column
 * are first copied into rows, a strip of columns at a time. Every group then goes through four stages:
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
 * Each stage ends in a chain of reductions and divisions. Taking a batch of groups through one stage at a
 * time lets the CPU overlap that chain with the next group's work. */
#include "scaled.h"

#include "arithmetic.h"
#include "floats.h"
#include "scaled_search.h"
#include "values.h"

#include <math.h>

/* What all groups of a call share. */
typedef struct {
    const qd_kernel_table *kernels;
    qd_code code;
    bool has_zero_points;
    qd_dtype dtype, scale_dtype;
    size_t value_bytes;
    size_t n_rows;                            /* of each group */
    size_t values_row_bytes, codes_row_bytes; /* from one of those rows to the next */
} quantizer_settings;

typedef struct {
    const uint8_t *values;
    const float *importance; /* or NULL */
    uint8_t *codes;
    size_t n_cols;
    qd_step step; /* the result; its scale is a value of scale_dtype */
} value_group;

enum { GROUP_BATCH = 16 };

/* Between these, a group's squares and the inverse of its scale are normal floats. */
#define LEAST_ORDINARY 0x1p-40F
#define MOST_ORDINARY 0x1p40F

/* A group as the kernels see it. If they cannot take its dtype, or its values are not ordinary, they get
 * F32 copies, multiplied by a power of two. */
typedef struct {
    value_group *group;
    bool is_copied;
    double gain;
    qd_reach reach; /* after the gain */
    float peak;
    bool is_weighted;
    bool is_searched; /* only then are these two set: */
    qd_trials trials;
    qd_trial_sums sums;
} view;

/* At most QD_MAX_RUN values within one row of a group. */
typedef struct {
    size_t row, col, n_values;
    const uint8_t *source;
    const void *values; /* for the kernels */
    qd_dtype dtype;
} run;

/* Inlined, as is next_run: small groups would otherwise spend longer on calls than on values. */
#define PER_GROUP static inline __attribute__((always_inline))

static void copy_with_gain(const uint8_t *values, qd_dtype dtype, size_t n_values, double gain,
                           float copy[]) {
    for (size_t i = 0; i < n_values; i++) copy[i] = (float)(qd_value_at(values, dtype, i) * gain);
}

/* Start with a zeroed run. */
PER_GROUP bool next_run(const quantizer_settings *with, const view *of, run *at, float copy[]) {
    at->col += at->n_values;
    if (at->col == of->group->n_cols) {
        at->col = 0;
        if (++at->row == with->n_rows) return false;
    }
    at->n_values = qd_min(QD_MAX_RUN, of->group->n_cols - at->col);
    at->source = of->group->values + at->row * with->values_row_bytes + at->col * with->value_bytes;
    if (of->is_copied) copy_with_gain(at->source, with->dtype, at->n_values, of->gain, copy);
    at->values = of->is_copied ? (const void *)copy : at->source;
    at->dtype = of->is_copied ? QD_F32 : with->dtype;
    return true;
}

/* For floats that are not negative. Comparing bits ranks NaN above everything. */
static float larger(float a, float b) {
    return qd_float_from_bits((uint32_t)qd_max(qd_float_bits(a), qd_float_bits(b)));
}

PER_GROUP void find_reach(const quantizer_settings *with, view *of, float copy[]) {
    qd_reach total = {0, 0};
    for (run at = {0}; next_run(with, of, &at, copy);) {
        qd_reach reach = with->kernels->reach(at.values, at.dtype, at.n_values);
        total = (qd_reach){larger(total.below, reach.below), larger(total.above, reach.above)};
    }
    of->reach = total;
    of->peak = larger(total.below, total.above);
}

PER_GROUP bool open_view(const quantizer_settings *with, value_group *group, view *opened, float copy[]) {
    opened->group = group;
    opened->is_copied = !qd_kernels_take(with->dtype);
    opened->gain = 1;
    find_reach(with, opened, copy);
    float peak = opened->peak;
    opened->is_weighted = group->importance && peak >= LEAST_ORDINARY && peak <= MOST_ORDINARY &&
                          peak <= qd_largest_finite(with->scale_dtype);
    opened->is_searched = with->code == QD_CODE_INT4 && peak > 0 && !opened->is_weighted;
    if ((peak >= LEAST_ORDINARY && peak <= MOST_ORDINARY) || peak == 0) return true;
    if (!isfinite(peak)) return false;
    opened->is_copied = true;
    opened->gain = ldexp(1, -ilogbf(peak));
    find_reach(with, opened, copy);
    return true;
}

/* The trials shrink the scale that just covers the values, and so clip the outermost. The more values share
 * a scale, the further out the peak lies and the more clipping pays. These are inverses of the shrinkage. */
static const float *trial_stretches(size_t n_values) {
    static const float stretches[][QD_N_TRIALS] = {
        {1, 1.064F, 1.136F, 1.22F}, {1, 1.11F, 1.23F, 1.37F}, {1, 1.2F, 1.4F, 1.62F}};
    return stretches[(n_values > 192) + (n_values > 768)];
}

PER_GROUP qd_trials plan_trials(const quantizer_settings *with, const view *of) {
    float below = of->reach.below, above = of->reach.above, peak = of->peak;
    qd_trials trials = {.to_fixed = QD_FIXED_MAX / peak, .zero = QD_MIDDLE_ZERO};
    float levels_per_unit = 7 * 8 / larger(7 * below, 8 * above);
    if (with->has_zero_points) {
        levels_per_unit = 15 / (below + above);
        trials.zero = (int)(below * levels_per_unit + 0.5F);
    }
    float multiplier = levels_per_unit * peak * (32768.0F / QD_FIXED_MAX);
    const float *stretches = trial_stretches(with->n_rows * of->group->n_cols);
    for (size_t t = 0; t < QD_N_TRIALS; t++)
        trials.multipliers[t] = (int16_t)(multiplier * stretches[t] + 0.5F);
    return trials;
}

PER_GROUP void run_trials(const quantizer_settings *with, view *of, float copy[]) {
    of->sums = (qd_trial_sums){0};
    for (run at = {0}; next_run(with, of, &at, copy);)
        with->kernels->try_scales(at.values, at.dtype, at.n_values, &of->trials, &of->sums);
}

/* Each trial fixes the levels q. The best scale for those is sum(qx) / sum(qq), which removes
 * sum(qx)^2 / sum(qq) from the squared error. With that refit, four trials do nearly as well as dozens. */
PER_GROUP qd_step best_trial(const view *of) {
    float scales[QD_N_TRIALS], scores[QD_N_TRIALS];
    for (size_t t = 0; t < QD_N_TRIALS; t++) {
        scales[t] = of->sums.qx[t] / of->sums.qq[t];
        scores[t] = scales[t] * of->sums.qx[t];
    }
    /* The winner is unpredictable, so it is found without a branch: its index rides in a score's low bits. */
    uint32_t best = 0;
    for (uint32_t t = 0; t < QD_N_TRIALS; t++)
        best = (uint32_t)qd_max(best, qd_float_bits(scores[t]) / QD_N_TRIALS * QD_N_TRIALS + t);
    return (qd_step){scales[best % QD_N_TRIALS] / of->trials.to_fixed, of->trials.zero};
}

/* Never 0, so that values too small for a scale of their own still get codes. */
PER_GROUP float round_scale(double scale, qd_dtype dtype, bool upward) {
    uint32_t encoding = qd_nearest_encoding((float)scale, dtype);
    if (upward) encoding += qd_float_of_encoding(encoding, dtype) < scale;
    encoding += encoding == 0;
    return qd_float_of_encoding(encoding, dtype);
}

PER_GROUP qd_step choose_step(const quantizer_settings *with, const view *of) {
    float peak = of->peak;
    bool is_int4 = with->code == QD_CODE_INT4;
    if (peak == 0) return (qd_step){0, is_int4 ? QD_MIDDLE_ZERO : 0};
    qd_step step = of->is_searched ? best_trial(of)
                                   : (qd_step){peak / (with->code == QD_CODE_INT8 ? 127.0F : 448.0F), 0};
    /* Rounding upward spares the 8-bit kernels a clamp, and the peak any clipping. */
    step.scale = round_scale(of->is_copied ? step.scale / of->gain : step.scale, with->scale_dtype, !is_int4);
    return step;
}

static qd_step choose_weighted_step(const quantizer_settings *with, const view *of, float copy[]) {
    qd_weighted_group group = {.code = with->code,
                               .has_zero_points = with->has_zero_points,
                               .scale_dtype = with->scale_dtype,
                               .importance = of->group->importance,
                               .n_values = of->group->n_cols,
                               .reach = of->reach};
    float least_scale = with->code == QD_CODE_INT4 ? round_scale(of->peak / 64, with->scale_dtype, false)
                                                   : choose_step(with, of).scale;
    qd_weighted_search search;
    qd_start_weighted_search(&search, &group, least_scale);
    for (run at = {0}; next_run(with, of, &at, copy);)
        with->kernels->try_weighted(at.values, at.dtype, group.importance + at.col, at.n_values,
                                    &search.trials, &search.sums);
    return qd_best_weighted_step(&search);
}

/* A copy has lost F64's precision, and knows nothing of how decoding saturates and underflows. */
static void measure_by_decoding(const quantizer_settings *with, qd_step step, const run *at,
                                const uint8_t *codes, float decoded[], qd_error_sums *sums) {
    uint8_t zero = (uint8_t)step.zero;
    qd_coded_run coded = {.code = with->code,
                          .codes = codes,
                          .n_values = at->n_values,
                          .group = at->n_values,
                          .scales = &step.scale,
                          .scale_dtype = QD_F32,
                          .zeros = &zero};
    with->kernels->decode(&coded, decoded, QD_F32);
    qd_measure_error(at->source, with->dtype, decoded, QD_F32, at->n_values, sums);
}

PER_GROUP void write_codes(const quantizer_settings *with, const view *of, float copy[],
                           qd_error_sums *sums) {
    qd_step step = of->group->step;
    if (of->is_copied) step.scale = (float)(step.scale * of->gain);
    for (run at = {0}; next_run(with, of, &at, copy);) {
        uint8_t *codes =
            of->group->codes + at.row * with->codes_row_bytes + qd_code_bytes(with->code, at.col);
        qd_squares squares = with->kernels->encode(at.values, at.dtype, at.n_values, with->code, step, codes);
        if (of->is_copied) {
            measure_by_decoding(with, of->group->step, &at, codes, copy, sums);
        } else {
            sums->difference += squares.difference;
            sums->source += squares.source;
        }
    }
}

/* Takes up to GROUP_BATCH groups. Returns false if a value is not finite, or too large for any scale. */
static __attribute__((noinline)) bool quantize_groups(const quantizer_settings *quantizer,
                                                      value_group groups[], size_t n_groups,
                                                      qd_error_sums *sums) {
    view views[GROUP_BATCH];
    float copy[QD_MAX_RUN];
    for (size_t i = 0; i < n_groups; i++)
        if (!open_view(quantizer, &groups[i], &views[i], copy)) return false;
    for (size_t i = 0; i < n_groups; i++)
        if (views[i].is_searched) views[i].trials = plan_trials(quantizer, &views[i]);
    for (size_t i = 0; i < n_groups; i++)
        if (views[i].is_searched) run_trials(quantizer, &views[i], copy);
    for (size_t i = 0; i < n_groups; i++)
        groups[i].step = views[i].is_weighted ? choose_weighted_step(quantizer, &views[i], copy)
                                              : choose_step(quantizer, &views[i]);
    for (size_t i = 0; i < n_groups; i++) {
        if (isinf(groups[i].step.scale)) return false;
        write_codes(quantizer, &views[i], copy, sums);
    }
    return true;
}

/* One row of groups. */
typedef struct {
    quantizer_settings quantizer;
    const uint8_t *values;
    const float *importance; /* or NULL */
    size_t n_cols;
    uint8_t *codes, *scales, *zeros;
} band;

static void store_step(const band *in, size_t index, qd_step step) {
    qd_store_float(in->scales, in->quantizer.scale_dtype, index, step.scale);
    if (in->zeros) in->zeros[index] = (uint8_t)step.zero;
}

static bool encode_groups(const band *in, size_t group_cols, qd_error_sums *sums) {
    const quantizer_settings *quantizer = &in->quantizer;
    for (size_t col = 0, n_done = 0; col < in->n_cols;) {
        value_group groups[GROUP_BATCH];
        size_t n_groups = 0;
        for (; n_groups < GROUP_BATCH && col < in->n_cols; col += group_cols)
            groups[n_groups++] = (value_group){.values = in->values + col * quantizer->value_bytes,
                                               .importance = in->importance ? in->importance + col : NULL,
                                               .codes = in->codes + qd_code_bytes(quantizer->code, col),
                                               .n_cols = qd_min(group_cols, in->n_cols - col)};
        if (!quantize_groups(quantizer, groups, n_groups, sums)) return false;
        for (size_t i = 0; i < n_groups; i++) store_step(in, n_done++, groups[i].step);
    }
    return true;
}

/* Neighbouring columns, each laid out as a row. They move together, so that a cache line is fetched once. */
enum { STRIP_VALUES = 2 * QD_MAX_COLUMN_GROUP };
typedef struct {
    size_t col, n_cols;
    uint8_t values[STRIP_VALUES * sizeof(double)], codes[STRIP_VALUES];
} strip;

static inline void gather_values_of_size(const band *in, strip *into, size_t size) {
    size_t n_rows = in->quantizer.n_rows, n_cols = into->n_cols;
    const uint8_t *row = in->values + into->col * size;
    for (size_t r = 0; r < n_rows; r++, row += in->quantizer.values_row_bytes)
        for (size_t c = 0; c < n_cols; c++)
            memcpy(into->values + (c * n_rows + r) * size, row + c * size, size);
}

/* The constant sizes turn the copies into moves. */
static void gather_values(const band *in, strip *into) {
    if (in->quantizer.value_bytes == 2)
        gather_values_of_size(in, into, 2);
    else if (in->quantizer.value_bytes == 4)
        gather_values_of_size(in, into, 4);
    else
        gather_values_of_size(in, into, in->quantizer.value_bytes);
}

static void scatter_codes(const band *in, const strip *from) {
    size_t n_rows = in->quantizer.n_rows, n_cols = from->n_cols;
    uint8_t *row = in->codes + qd_code_bytes(in->quantizer.code, from->col);
    for (size_t r = 0; r < n_rows; r++, row += in->quantizer.codes_row_bytes) {
        if (in->quantizer.code != QD_CODE_INT4) {
            for (size_t c = 0; c < n_cols; c++) row[c] = from->codes[c * n_rows + r];
            continue;
        }
        const uint8_t *pairs = from->codes + r / 2;
        unsigned shift = r % 2 * 4;
        for (size_t c = 0; c < n_cols; c += 2) {
            unsigned odd = c + 1 < n_cols ? pairs[(c + 1) * n_rows] >> shift : 0;
            row[c / 2] = (uint8_t)((pairs[c * n_rows] >> shift & 15) | odd << 4);
        }
    }
}

static bool encode_columns(const band *in, qd_error_sums *sums) {
    size_t n_rows = in->quantizer.n_rows;
    size_t strip_cols = qd_min(GROUP_BATCH, STRIP_VALUES / n_rows / 2 * 2); /* whole bytes of 4-bit codes */
    quantizer_settings as_rows = in->quantizer;
    as_rows.n_rows = 1;
    strip columns;
    for (columns.col = 0; columns.col < in->n_cols; columns.col += strip_cols) {
        columns.n_cols = qd_min(strip_cols, in->n_cols - columns.col);
        gather_values(in, &columns);
        value_group groups[GROUP_BATCH];
        for (size_t c = 0; c < columns.n_cols; c++)
            groups[c] = (value_group){.values = columns.values + c * n_rows * as_rows.value_bytes,
                                      .codes = columns.codes + c * n_rows,
                                      .n_cols = n_rows};
        if (!quantize_groups(&as_rows, groups, columns.n_cols, sums)) return false;
        scatter_codes(in, &columns);
        for (size_t c = 0; c < columns.n_cols; c++) store_step(in, columns.col + c, groups[c].step);
    }
    return true;
}

/* Of a row of the region. NULL if all columns have the same, as those of an expert that the calibration never
 * reached do. */
static const float *importance_of(const qd_codec *codec, qd_region region, uint64_t row) {
    if (!codec->importance.values || !qd_can_be_guided(codec)) return NULL;
    uint64_t set_rows = codec->importance.set_rows,
             set = (region.row + row) / set_rows - region.row / set_rows;
    const float *columns = codec->importance.values + set * region.n_cols;
    return memcmp(columns, columns + 1, (region.n_cols - 1) * sizeof *columns) != 0 ? columns : NULL;
}

qd_status qd_scaled_encode(const qd_codec *codec, qd_region region, const void *values, qd_dtype dtype,
                           void *const parts[], qd_error_sums *sums) {
    if (qd_area(region) == 0) return QD_OK;
    qd_extent group = codec->parts[QD_SCALES].per;
    qd_code code = qd_scaled_code(codec);
    quantizer_settings quantizer = {
        .kernels = qd_kernels(),
        .code = code,
        .has_zero_points = qd_has_zero_points(codec),
        .dtype = dtype,
        .scale_dtype = codec->parts[QD_SCALES].dtype,
        .value_bytes = qd_value_bytes(dtype),
        .values_row_bytes = region.n_cols * qd_value_bytes(dtype),
        .codes_row_bytes = qd_code_bytes(code, region.n_cols),
    };
    size_t n_across = qd_ceil_div(region.n_cols, group.n_cols);
    for (size_t row = 0, n_done = 0; row < region.n_rows; row += group.n_rows, n_done += n_across) {
        quantizer.n_rows = qd_min(group.n_rows, region.n_rows - row);
        band in = {
            .quantizer = quantizer,
            .values = (const uint8_t *)values + row * quantizer.values_row_bytes,
            .importance = importance_of(codec, region, row),
            .n_cols = region.n_cols,
            .codes = (uint8_t *)parts[QD_CODES] + row * quantizer.codes_row_bytes,
            .scales = (uint8_t *)parts[QD_SCALES] + n_done * qd_float_size(quantizer.scale_dtype),
            .zeros = quantizer.has_zero_points ? (uint8_t *)parts[QD_ZERO_POINTS] + n_done : NULL,
        };
        bool is_encoded =
            group.n_cols == 1 ? encode_columns(&in, sums) : encode_groups(&in, group.n_cols, sums);
        if (!is_encoded)
            return qd_refuse_value(values, dtype, region, qd_find_worst(values, dtype, qd_area(region)),
                                   quantizer.scale_dtype);
    }
    return QD_OK;
}
