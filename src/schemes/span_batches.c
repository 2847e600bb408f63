#include "span_batches.h"

#include "arithmetic.h"
#include "values.h"

#include <string.h>

enum { BATCH_VALUES = QD_BATCH_SPANS * QD_SPAN };

/* Gives each value of the batch its column's importance, after ending the batch with its set of rows. Returns
 * false if all columns have the same, as those of an expert that the calibration never reached do. */
static bool spread_importance(qd_span_batches *b, float *spread) {
    qd_region region = b->region;
    uint64_t set_rows = b->codec->importance.set_rows,
             set = (region.row + b->first / region.n_cols) / set_rows;
    const float *columns = b->codec->importance.values + (set - region.row / set_rows) * region.n_cols;
    b->n_values = qd_min(b->n_values, ((set + 1) * set_rows - region.row) * region.n_cols - b->first);
    uint64_t n_alike = 1;
    while (n_alike < region.n_cols && columns[n_alike] == columns[0]) n_alike++;
    if (n_alike == region.n_cols) return false;
    for (size_t done = 0, n; done < b->n_values; done += n) {
        uint64_t col = (b->first + done) % region.n_cols;
        n = qd_min(b->n_values - done, region.n_cols - col);
        memcpy(spread + done, columns + col, n * sizeof *spread);
    }
    memset(spread + b->n_values, 0, (BATCH_VALUES - b->n_values) * sizeof *spread);
    return true;
}

bool qd_next_batch(qd_span_batches *b) {
    b->first += b->n_values;
    b->n_values = qd_min(BATCH_VALUES, qd_area(b->region) - b->first);
    if (b->n_values == 0) return false;
    float spare[BATCH_VALUES], importance[BATCH_VALUES];
    bool has_importance = b->codec->importance.values && spread_importance(b, importance);
    const void *values = (const uint8_t *)b->values + b->first * qd_value_bytes(b->dtype);
    bool is_direct = b->n_values == BATCH_VALUES && qd_kernels_take(b->dtype);
    if (!is_direct) {
        qd_convert_values(values, b->dtype, spare, QD_F32, b->n_values);
        memset(spare + b->n_values, 0, (BATCH_VALUES - b->n_values) * sizeof *spare);
    }
    size_t n_spans = qd_ceil_div(b->n_values, QD_SPAN);
    qd_kernels()->search_spans(b->search, is_direct ? values : spare, is_direct ? b->dtype : QD_F32,
                               has_importance ? importance : NULL, n_spans, &b->codes);
    for (size_t span = 0; span < n_spans; span++) {
        b->sums.difference += b->codes.difference[span];
        b->sums.source += b->codes.source[span];
    }
    return true;
}
