#include "runs.h"

#include "arithmetic.h"
#include "kernels.h"
#include "values.h"

#include <math.h>

uint8_t *qd_held_at(const qd_held *held, size_t part, uint64_t row, uint64_t col) {
    const qd_part_layout *layout = &held->codec->parts[part];
    qd_region outer = qd_part_region(layout, held->region);
    uint64_t index = (row / layout->per.n_rows - outer.row) * outer.n_cols +
                     col / layout->per.n_cols * layout->width - outer.col;
    return (uint8_t *)held->parts[part] + qd_dtype_bytes(layout->dtype, index);
}

static const qd_extent one_run = {1, QD_MAX_RUN};

void qd_decode_by_runs(const qd_held *held, qd_run_decoder decode, void *values, qd_dtype dtype) {
    uint8_t *next = values;
    for (uint64_t i = 0, n_runs = qd_grid_count(held->region, one_run); i < n_runs; i++) {
        qd_region run = qd_grid_at(held->region, one_run, i);
        float decoded[QD_MAX_RUN];
        decode(held, run.row, run.col, run.n_cols, decoded);
        qd_convert_values(decoded, QD_F32, next, dtype, run.n_cols);
        next += run.n_cols * qd_value_bytes(dtype);
    }
}

qd_status qd_measure_by_runs(const qd_held *held, qd_run_decoder decode, const void *values, qd_dtype dtype,
                             const qd_error_sums *quick, qd_error_sums *sums) {
    if (quick && dtype != QD_F64 && isfinite(quick->difference + quick->source) && quick->source > 0x1p-60) {
        sums->difference += quick->difference;
        sums->source += quick->source;
        return QD_OK;
    }
    const uint8_t *next = values;
    for (uint64_t i = 0, n_runs = qd_grid_count(held->region, one_run); i < n_runs; i++) {
        qd_region run = qd_grid_at(held->region, one_run, i);
        float decoded[QD_MAX_RUN];
        qd_convert_values(next, dtype, decoded, QD_F32, run.n_cols);
        QD_TRY(qd_require_finite(decoded, run));
        decode(held, run.row, run.col, run.n_cols, decoded);
        qd_measure_error(next, dtype, decoded, QD_F32, run.n_cols, sums);
        next += run.n_cols * qd_value_bytes(dtype);
    }
    return QD_OK;
}

const void *qd_as_floats(const void *values, qd_dtype dtype, uint64_t first, size_t n_values, float *spare) {
    const uint8_t *start = (const uint8_t *)values + first * qd_value_bytes(dtype);
    if (dtype == QD_F32) return start;
    qd_convert_values(start, dtype, spare, QD_F32, n_values);
    return spare;
}
