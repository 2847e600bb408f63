#include "fp4.h"

#include "arithmetic.h"
#include "floats.h"

#include <math.h>
#include <string.h>

const float qd_fp4_levels[16] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};

/* clang-format off */
#define FP4_LEVELS .kind = QD_FLOAT4_LEVELS, .base_weight = 1, .alphabet_unit = 0.5F, \
    .alphabet = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}

/* Under the largest power of two, every level is still a finite F32. Half the step clips the peak by a
 * seventh or more. Where that only just lowers the error, it raises the KL divergence by a tenth. */
static const qd_span_search mxfp4_search = {
    FP4_LEVELS, .group = QD_MXFP4_GROUP, .n_trials = 2, .n_trials_with_importance = 3,
    .float4 = {.least_step = 0x1p-126F, .most_step = 0x1p125F, .clipping_weight = 1, .moves = {0, -1, 1}}};

/* Moves of 4 to 6 put the peak near the level 4, below which the levels lie closer together. */
static const qd_span_search nvfp4_search = {
    FP4_LEVELS, .group = QD_NVFP4_GROUP, .n_trials = 6, .n_trials_with_importance = 8,
    .float4 = {.mantissa_bits = 3, .least_step = 0x1p-9F, .most_step = 448, .moves = {0, 5, -1, 4, 1, 6, 3, -2}}};
/* clang-format on */

/* The level 4 under the largest scale, so that the search has its whole choice for the peak too. */
#define SCALED_PEAK (4 * 448.0F)

/* Within these bounds, every value but 0 is a normal F32. */
#define LEAST_FACTOR 0x1p-116F
#define MOST_FACTOR 0x1p116F

float qd_nvfp4_factor(float peak) {
    if (peak == 0) return 1;
    float factor = ldexpf(1, ilogbf(fminf(fmaxf(peak / SCALED_PEAK, LEAST_FACTOR), MOST_FACTOR)));
    return factor * SCALED_PEAK < peak && factor < MOST_FACTOR ? 2 * factor : factor;
}

float qd_nvfp4_peak(const qd_codec *codec, const void *const parts[]) {
    float factor;
    memcpy(&factor, parts[codec->n_parts - 1], sizeof factor);
    return factor * SCALED_PEAK;
}

qd_span_search qd_fp4_search(const qd_fp4_type *type, float factor) {
    qd_span_search search = type->scale_dtype == QD_F8_E8M0 ? mxfp4_search : nvfp4_search;
    search.float4.factor = factor;
    return search;
}

uint8_t qd_fp4_scale_byte(const qd_span_batches *batches, size_t group) {
    bool is_power = batches->search->group == QD_MXFP4_GROUP;
    float step =
        is_power ? batches->codes.steps[group % 8][group / 8] : batches->codes.steps[group % 16][group / 16];
    if (is_power) return (uint8_t)(qd_float_bits(step) >> 23);
    /* The mask is for the step of a NaN, which is refused later. */
    return (uint8_t)(step < 0x1p-6F ? (uint32_t)(step * 0x1p9F)
                                    : ((qd_float_bits(step) >> 20) - (120 << 3)) & 0x7F);
}

const qd_spec *qd_without_factors(const qd_spec *spec) {
    const qd_scheme *scheme = qd_scheme_of(spec);
    if (scheme != &qd_scheme_nvfp4_scaled && scheme != &qd_scheme_nvfp4_pairs_scaled) return NULL;
    return ((const qd_fp4_type *)scheme->details)->without_factors;
}

void qd_fp4_add_factors(qd_codec *codec) {
    const qd_fp4_type *type = codec->scheme->details;
    qd_extent view = codec->matrix.view;
    if (type->without_factors || type->needs_factors)
        codec->parts[codec->n_parts++] = (qd_part_layout){.name = "factors",
                                                          .dtype = QD_F32,
                                                          .extent = {view.n_rows, 1},
                                                          .per = {1, qd_max(view.n_cols, 1)},
                                                          .width = 1};
    if (type->has_divisor)
        codec->parts[codec->n_parts++] =
            (qd_part_layout){.name = "divisor",
                             .dtype = QD_F32,
                             .extent = {view.n_rows > 0, view.n_cols > 0},
                             .per = {qd_max(view.n_rows, 1), qd_max(view.n_cols, 1)},
                             .width = 1,
                             .is_common = true};
}

void qd_fp4_decode_run(const qd_held *held, uint64_t row, uint64_t col, size_t n_values, float *values) {
    const qd_fp4_type *type = held->codec->scheme->details;
    for (size_t done = 0, n; done < n_values; done += n) {
        float whole[QD_MXFP4_GROUP];
        size_t n_skipped = (col + done) % type->group, n_groups = (n_values - done) / type->group;
        bool is_partial = n_skipped > 0 || n_groups == 0;
        n = is_partial ? qd_min(type->group - n_skipped, n_values - done) : n_groups * type->group;
        type->decode_groups(held, row, col + done - n_skipped, is_partial ? 1 : n_groups,
                            is_partial ? whole : values + done);
        if (is_partial) memcpy(values + done, whole + n_skipped, n * sizeof *values);
    }
    if (!type->without_factors && !type->has_divisor) return;
    float factor;
    memcpy(&factor, qd_held_at(held, held->codec->n_parts - 1, row, col), sizeof factor);
    if (type->has_divisor) factor = 1 / factor;
    for (size_t i = 0; i < n_values; i++) values[i] *= factor;
}

void qd_fp4_decode(const qd_codec *codec, qd_region region, const void *const parts[], void *values,
                   qd_dtype dtype) {
    qd_decode_by_runs(&(qd_held){.codec = codec, .region = region, .parts = parts}, qd_fp4_decode_run, values,
                      dtype);
}
