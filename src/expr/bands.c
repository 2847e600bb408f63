/* The transpose of a matrix, for readers that want a few rows at a time. Each such read would take a few
 * bytes from every stored row, so the evaluator keeps a band of many rows instead: one strided copy, in long
 * reads and whole cache lines. A band has a power of two of rows and starts at a multiple of that, so a view
 * that shuffles the rows of an attention head mostly stays within one. */
#include "arithmetic.h"
#include "node.h"

#include <stdlib.h>
#include <string.h>

/* A band of codes, and two of an eighth of that, for each side of a comparison. */
enum { MAX_BAND_BYTES = 4 << 20, MINOR_SHARE = 8, SHARE_OF_MEMORY = 16 };

static uint64_t band_bytes(const qd_array *array, uint64_t memory_bytes) {
    uint64_t room = qd_min(MAX_BAND_BYTES, memory_bytes / SHARE_OF_MEMORY);
    if (array->expr->band.is_minor) room /= MINOR_SHARE;
    uint64_t n_bytes = qd_array_bytes(array) / array->shape[0];
    if (n_bytes > room) return 0;
    while (2 * n_bytes <= room) n_bytes *= 2;
    return qd_min(n_bytes, qd_array_bytes(array));
}

uint64_t qd_banded_bytes(const qd_array *array, uint64_t memory_bytes) {
    const qd_expr *expr = array->expr;
    uint64_t own = expr && expr->op == QD_BANDED ? band_bytes(array, memory_bytes) : 0, most = 0;
    for (size_t i = 0; expr && i < expr->n_inputs; i++)
        most = qd_max(most, qd_banded_bytes(&expr->inputs[i], memory_bytes));
    return own + most;
}

qd_status qd_expr_transpose(qd_arena *arena, const qd_array *matrix, qd_array *result) {
    qd_view view = {
        .n_axes = 2, .counts = {matrix->shape[1], matrix->shape[0]}, .strides = {1, matrix->shape[1]}};
    return qd_expr_view(arena, matrix, &view,
                        (qd_array){.dtype = matrix->dtype, .n_dims = 2, .shape = view.counts}, result);
}

qd_status qd_expr_banded(qd_arena *arena, const qd_array *matrix, bool is_minor, qd_array *result) {
    qd_expr expr = {.op = QD_BANDED,
                    .n_inputs = 1,
                    .inputs = matrix,
                    .band = {.serial = qd_next_serial(), .is_minor = is_minor}};
    return qd_expr_node(arena, *matrix, expr, result);
}

/* The node's own, or else the one of its size that was used longest ago. */
static qd_band *find_band(const qd_node *n) {
    qd_band *bands = n->evaluator->bands, *found = NULL;
    bool is_minor = n->expr->band.is_minor;
    for (size_t i = is_minor ? QD_MAJOR_BANDS : 0; i < (is_minor ? QD_BANDS : QD_MAJOR_BANDS); i++) {
        if (bands[i].serial == n->expr->band.serial) return &bands[i];
        if (!found || bands[i].last_use < found->last_use) found = &bands[i];
    }
    return found;
}

static qd_status load_band(const qd_node *n, qd_band *band, uint64_t offset_bytes, uint64_t n_bytes) {
    if (band->serial == n->expr->band.serial && band->offset_bytes == offset_bytes) return QD_OK;
    band->serial = 0;
    if (band->capacity < n_bytes) {
        free(band->bytes);
        band->capacity = 0;
        QD_NEED(band->bytes = malloc(n_bytes));
        band->capacity = n_bytes;
    }
    QD_TRY(qd_node_read(n, 0, offset_bytes, n_bytes, band->bytes));
    band->serial = n->expr->band.serial;
    band->offset_bytes = offset_bytes;
    return QD_OK;
}

qd_status qd_read_banded(const qd_node *n, uint64_t offset_bytes, uint64_t n_bytes, char *into) {
    uint64_t step = band_bytes(n->array, n->evaluator->memory_bytes);
    if (step == 0) return qd_node_read(n, 0, offset_bytes, n_bytes, into);
    qd_band *band = find_band(n);
    band->last_use = ++n->evaluator->clock;
    for (uint64_t at = offset_bytes, end = at + n_bytes, next; at < end; at = next) {
        uint64_t start = at - at % step;
        next = qd_min(end, start + step);
        QD_TRY(load_band(n, band, start, qd_min(step, qd_array_bytes(n->array) - start)));
        memcpy(into + (at - offset_bytes), band->bytes + (at - start), next - at);
    }
    return QD_OK;
}
