/* FP4 as checkpoints keep it: codes and scales apart, and two neighbouring codes in a byte, the first in its
 * low half. In `mxfp4_columns` and `nvfp4_columns`, the pairs and the groups run down the columns.
 *
 * The packed schemes are those that qdist writes for compressed-tensors, where they answer to the names of
 * GGUF's. Their NVFP4 keeps one divisor, whereas a source may be a stack with a factor for each matrix. */
#include "fp4.h"

#include "values.h"

#include <math.h>
#include <string.h>

enum { CODES, SCALES, FACTORS, DIVISOR = FACTORS };

static qd_status lay_out(qd_codec *codec, qd_extent pair, qd_extent group) {
    qd_extent view = codec->matrix.view;
    if (view.n_rows % group.n_rows != 0 || view.n_cols % group.n_cols != 0)
        return qd_fail("its values are not whole groups of %s", codec->scheme->name);
    codec->cell = group;
    for (size_t i = CODES; i <= SCALES; i++) {
        qd_extent per = i == CODES ? pair : group;
        codec->parts[codec->n_parts++] =
            (qd_part_layout){.name = i == CODES ? "codes" : "scales",
                             .dtype = QD_U8,
                             .extent = {view.n_rows / per.n_rows, view.n_cols / per.n_cols},
                             .per = per,
                             .width = 1};
    }
    qd_fp4_add_factors(codec);
    return qd_require_floats(codec);
}

static qd_status configure(qd_codec *codec) {
    const qd_fp4_type *type = codec->scheme->details;
    QD_TRY(lay_out(codec, (qd_extent){1, 2}, (qd_extent){1, type->group}));
    /* Then a region holds whole groups of codes, wherever it starts. */
    codec->parts[CODES].per.n_cols = type->group;
    codec->parts[CODES].width = type->group / 2;
    return QD_OK;
}

static void decode_groups(const qd_held *held, uint64_t row, uint64_t col, size_t n_groups, float *values) {
    const qd_fp4_type *type = held->codec->scheme->details;
    const float *scale_values = qd_f8_values(type->scale_dtype);
    const uint8_t *codes = qd_held_at(held, CODES, row, col), *scales = qd_held_at(held, SCALES, row, col);
    for (size_t g = 0; g < n_groups; g++) {
        float scale = scale_values[scales[g]];
        for (size_t i = 0; i < type->group / 2; i++, codes++, values += 2) {
            values[0] = qd_fp4_levels[*codes & 15] * scale;
            values[1] = qd_fp4_levels[*codes >> 4] * scale;
        }
    }
}

/* Compilers make a few vector instructions of each run. */
static void pack_pairs(const uint8_t *restrict levels, size_t n_values, uint8_t *restrict pairs) {
    for (size_t done = 0; done < n_values; done += QD_NVFP4_GROUP, pairs += QD_NVFP4_GROUP / 2) {
        uint16_t words[QD_NVFP4_GROUP / 2];
        memcpy(words, levels + done, sizeof words);
#pragma GCC unroll 1
        for (size_t i = 0; i < QD_NVFP4_GROUP / 2; i++) pairs[i] = (uint8_t)(words[i] | words[i] >> 4);
    }
}

static qd_status encode_under(float factor, const qd_codec *codec, qd_region region, const void *values,
                              qd_dtype dtype, void *const parts[], qd_error_sums *sums) {
    const qd_fp4_type *type = codec->scheme->details;
    qd_span_search search = qd_fp4_search(type, factor);
    qd_span_batches b = {
        .codec = codec, .search = &search, .region = region, .values = values, .dtype = dtype};
    while (qd_next_batch(&b)) {
        uint8_t *scales = (uint8_t *)parts[SCALES] + b.first / type->group;
        for (size_t g = 0, n_groups = b.n_values / type->group; g < n_groups; g++)
            scales[g] = qd_fp4_scale_byte(&b, g);
        pack_pairs((const uint8_t *)b.codes.levels, b.n_values, (uint8_t *)parts[CODES] + b.first / 2);
    }
    qd_held held = {.codec = codec, .region = region, .parts = (const void *const *)parts};
    return qd_measure_by_runs(&held, qd_fp4_decode_run, values, dtype, &b.sums, sums);
}

static qd_status encode_mxfp4(const qd_codec *codec, qd_region region, const void *values, qd_dtype dtype,
                              void *const parts[], qd_error_sums *sums) {
    return encode_under(1, codec, region, values, dtype, parts, sums);
}

/* Only `verify` encodes so. It takes the peak from the stored factor, which may be damaged and too small. */
static qd_status encode_with_factors(const qd_codec *codec, qd_region region, const void *values,
                                     qd_dtype dtype, void *const parts[], qd_error_sums *sums) {
    float factor = qd_nvfp4_factor(fmaxf(codec->peak, qd_find_peak(values, dtype, qd_area(region))));
    for (uint64_t row = 0; row < region.n_rows; row++)
        memcpy((uint8_t *)parts[FACTORS] + row * sizeof factor, &factor, sizeof factor);
    return encode_under(factor, codec, region, values, dtype, parts, sums);
}

static qd_status encode_with_divisor(const qd_codec *codec, qd_region region, const void *values,
                                     qd_dtype dtype, void *const parts[], qd_error_sums *sums) {
    if (qd_area(region) == 0) return QD_OK;
    float factor = qd_nvfp4_factor(codec->peak), divisor = 1 / factor;
    memcpy(parts[DIVISOR], &divisor, sizeof divisor);
    return encode_under(factor, codec, region, values, dtype, parts, sums);
}

static const qd_fp4_type mxfp4 = {
    .group = QD_MXFP4_GROUP, .scale_dtype = QD_F8_E8M0, .decode_groups = decode_groups};

const qd_scheme qd_scheme_mxfp4_pairs = {
    .name = "mxfp4_pairs",
    .heeds_importance = true,
    .details = &mxfp4,
    .configure = configure,
    .encode = encode_mxfp4,
    .decode = qd_fp4_decode,
};

const qd_scheme qd_scheme_nvfp4_pairs = {
    .name = "nvfp4_pairs",
    .details = &(const qd_fp4_type){.group = QD_NVFP4_GROUP,
                                    .scale_dtype = QD_F8_E4M3,
                                    .decode_groups = decode_groups},
    .configure = configure,
    .decode = qd_fp4_decode,
};

const qd_scheme qd_scheme_nvfp4_pairs_scaled = {
    .name = "nvfp4_pairs_scaled",
    .heeds_importance = true,
    .details = &(const qd_fp4_type){.group = QD_NVFP4_GROUP,
                                    .scale_dtype = QD_F8_E4M3,
                                    .decode_groups = decode_groups,
                                    .without_factors = &qd_spec_nvfp4_pairs},
    .configure = configure,
    .encode = encode_with_factors,
    .decode = qd_fp4_decode,
};

/* Scales of their own type are searched for NaN even where they are only copied. */
static qd_status configure_packed(qd_codec *codec) {
    QD_TRY(configure(codec));
    codec->parts[SCALES].dtype = ((const qd_fp4_type *)codec->scheme->details)->scale_dtype;
    return QD_OK;
}

const qd_scheme qd_scheme_mxfp4_packed = {
    .name = "mxfp4",
    .family = QD_PACKED_FP4_SCHEMES,
    .heeds_importance = true,
    .details = &mxfp4,
    .configure = configure_packed,
    .encode = encode_mxfp4,
    .decode = qd_fp4_decode,
};

const qd_scheme qd_scheme_nvfp4_packed = {
    .name = "nvfp4",
    .family = QD_PACKED_FP4_SCHEMES,
    .needs_peak = true,
    .heeds_importance = true,
    .details = &(const qd_fp4_type){.group = QD_NVFP4_GROUP,
                                    .scale_dtype = QD_F8_E4M3,
                                    .decode_groups = decode_groups,
                                    .has_divisor = true},
    .configure = configure_packed,
    .encode = encode_with_divisor,
    .decode = qd_fp4_decode,
};

static qd_status configure_columns(qd_codec *codec) {
    const qd_fp4_type *type = codec->scheme->details;
    return lay_out(codec, (qd_extent){2, 1}, (qd_extent){type->group, 1});
}

static void decode_across_columns(const qd_held *held, uint64_t row, uint64_t col, size_t n_values,
                                  float *values) {
    const qd_fp4_type *type = held->codec->scheme->details;
    const float *scale_values = qd_f8_values(type->scale_dtype);
    const uint8_t *codes = qd_held_at(held, CODES, row, col), *scales = qd_held_at(held, SCALES, row, col);
    unsigned shift = row % 2 * 4;
    for (size_t i = 0; i < n_values; i++)
        values[i] = qd_fp4_levels[codes[i] >> shift & 15] * scale_values[scales[i]];
    if (!type->needs_factors) return;
    float factor;
    memcpy(&factor, qd_held_at(held, FACTORS, row, col), sizeof factor);
    for (size_t i = 0; i < n_values; i++) values[i] *= factor;
}

static void decode_columns(const qd_codec *codec, qd_region region, const void *const parts[], void *values,
                           qd_dtype dtype) {
    qd_decode_by_runs(&(qd_held){.codec = codec, .region = region, .parts = parts}, decode_across_columns,
                      values, dtype);
}

const qd_scheme qd_scheme_mxfp4_columns = {
    .name = "mxfp4_columns",
    .details = &mxfp4,
    .transposed = &qd_spec_mxfp4_pairs,
    .configure = configure_columns,
    .decode = decode_columns,
};

const qd_scheme qd_scheme_nvfp4_columns = {
    .name = "nvfp4_columns",
    .details =
        &(const qd_fp4_type){.group = QD_NVFP4_GROUP, .scale_dtype = QD_F8_E4M3, .needs_factors = true},
    .transposed = &qd_spec_nvfp4_pairs_scaled,
    .configure = configure_columns,
    .decode = decode_columns,
};
