#include "fp4.h"

#include "arithmetic.h"

#include <string.h>

const float qd_fp4_levels[16] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};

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
    if (!type->without_factors) return;
    float factor;
    memcpy(&factor, qd_held_at(held, held->codec->n_parts - 1, row, col), sizeof factor);
    for (size_t i = 0; i < n_values; i++) values[i] *= factor;
}

void qd_fp4_decode(const qd_codec *codec, qd_region region, const void *const parts[], void *values,
                   qd_dtype dtype) {
    qd_decode_by_runs(&(qd_held){.codec = codec, .region = region, .parts = parts}, qd_fp4_decode_run, values,
                      dtype);
}
