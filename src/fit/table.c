#include "table.h"

#include <cblas.h>
#include <float.h>
#include <math.h>
#include <string.h>

static qd_status read_from_memory(const qd_table *table, uint64_t first_row, uint64_t n_rows, float *values) {
    uint64_t n_cols = table->extent.n_cols;
    memcpy(values, (const float *)table->context + first_row * n_cols, n_rows * n_cols * sizeof *values);
    return QD_OK;
}

qd_table qd_table_in_memory(qd_extent extent, float *values) {
    return (qd_table){.extent = extent, .read = read_from_memory, .context = values};
}

qd_status qd_read_picked(qd_picked_rows picked, uint64_t n_rows, float *values) {
    const qd_table *source = picked.source;
    for (uint64_t i = 0, n; i < n_rows; i += n) {
        for (n = 1; i + n < n_rows && picked.rows[i + n] == picked.rows[i] + n;) n++;
        QD_TRY(source->read(source, picked.rows[i], n, values + i * source->extent.n_cols));
    }
    return QD_OK;
}

static qd_status read_picked(const qd_table *table, uint64_t first_row, uint64_t n_rows, float *values) {
    const qd_picked_rows *picked = table->context;
    return qd_read_picked((qd_picked_rows){.source = picked->source, .rows = picked->rows + first_row},
                          n_rows, values);
}

qd_table qd_table_of_picked(qd_picked_rows *picked, uint64_t n_rows) {
    return (qd_table){
        .extent = {n_rows, picked->source->extent.n_cols}, .read = read_picked, .context = picked};
}

void qd_normalize(float *values, uint64_t n_values) {
    float largest = fabsf(values[cblas_isamax((int)n_values, values, 1)]);
    if (largest >= FLT_MIN) cblas_sscal((int)n_values, ldexpf(1, -ilogbf(largest)), values, 1);
}
