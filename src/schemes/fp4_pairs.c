/* FP4 as checkpoints keep it: codes and scales apart, and two neighbouring codes in a byte, the first in its
 * low half. In `mxfp4_columns` and `nvfp4_columns`, the pairs and the groups run down the columns. */
#include "fp4.h"

#include "values.h"

#include <string.h>

enum { CODES, SCALES, FACTORS };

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

static const qd_fp4_type mxfp4 = {
    .group = QD_MXFP4_GROUP, .scale_dtype = QD_F8_E8M0, .decode_groups = decode_groups};

const qd_scheme qd_scheme_mxfp4_pairs = {
    .name = "mxfp4_pairs",
    .details = &mxfp4,
    .configure = configure,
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
    .details = &(const qd_fp4_type){.group = QD_NVFP4_GROUP,
                                    .scale_dtype = QD_F8_E4M3,
                                    .decode_groups = decode_groups,
                                    .without_factors = &qd_spec_nvfp4_pairs},
    .configure = configure,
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
    .configure = configure_columns,
    .decode = decode_columns,
};
