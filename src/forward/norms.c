/* RMS norms and layer norms. */
#include "layer.h"

#include <math.h>

static void standardize(float *values, qd_norm norm) {
    float mean = norm.subtracts_mean ? qd_sum_floats(values, norm.width) / (float)norm.width : 0;
    float variance = qd_sum_squares_around(values, norm.width, mean) / (float)norm.width;
    float scale = 1 / sqrtf(variance + (float)norm.epsilon);
    for (uint64_t j = 0; j < norm.width; j++) values[j] = (values[j] - mean) * scale;
}

qd_status qd_apply_norm(const qd_batch *batch, qd_norm norm, qd_rows rows) {
    if (qd_count_rows(rows) == 0) return QD_OK;
    size_t mark = qd_mark_stack(batch);
    const float *weight, *bias;
    QD_TRY(qd_load_weight(batch, norm.role, rows, &weight));
    QD_TRY(qd_load_operand(batch, qd_operand_of(batch, norm.role, QD_PARAMETER_BIAS, QD_NO_EXPERT), &bias));
    float offset = qd_has(batch->settings, QD_CENTERS_NORMS) ? 1 : 0;
    for (uint64_t i = 0; i < qd_count_rows(rows); i++) {
        for (uint64_t first = 0; first < rows.n_cols; first += norm.width) {
            float *values = qd_row(rows, i) + first;
            standardize(values, norm);
            for (uint64_t j = 0; weight && j < norm.width; j++) values[j] *= offset + weight[j];
            if (bias) qd_add_floats(values, bias, norm.width, 1);
        }
    }
    qd_unwind_stack(batch, mark);
    return QD_OK;
}

qd_status qd_normalize_rows(const qd_batch *batch, unsigned role, qd_rows rows) {
    const qd_operand *weight = qd_weight_of(batch, role);
    if (!weight) return QD_OK;
    qd_norm norm = {.role = role,
                    .width = weight->view.n_cols,
                    .epsilon = batch->settings->values[QD_NORM_EPSILON],
                    .subtracts_mean = qd_formula_of(batch)->has_layer_norms};
    return qd_apply_norm(batch, norm, rows);
}

qd_status qd_normalize_plainly(const qd_batch *batch, uint64_t width, qd_rows rows) {
    qd_norm norm = {.width = width, .epsilon = batch->settings->values[QD_NORM_EPSILON]};
    return qd_apply_norm(batch, norm, rows);
}
