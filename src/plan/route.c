#include "route.h"

#include "arithmetic.h"
#include "compensate.h"
#include "expr.h"

enum {
    SLICE_ELEMENTS = 1 << 21,
    TILE_ELEMENTS = 1 << 15,
    /* Compensation reads a whole factor for each tile, and takes some 7 kB for each row. */
    COMPENSATED_ROWS = 1024,
    /* Slices of different schemes then mostly coincide, so an archive is checked as it is converted. */
    PREFERRED_SLICE_ROWS = 128,
};

const qd_tensor *qd_task_grid(const qd_task *task) {
    return !task->target || task->action == QD_COMPARE ? task->source : task->target;
}

/* Reading one of its rows means reading whole cells of many rows. */
static bool is_stored_by_columns(const qd_codec *codec) {
    return codec->parts[0].per.n_rows > 1;
}

static qd_extent common_cell(const qd_codec *from, const qd_codec *to) {
    bool follows_source =
        is_stored_by_columns(from) && qd_falls_on_cells(from->cell, to->cell, to->matrix.view);
    return follows_source ? from->cell : to->cell;
}

bool qd_task_keeps_slices(const qd_task *task) {
    qd_extent own = task->source->slice, grid = qd_task_grid(task)->slice;
    return task->source->checksums && own.n_rows == grid.n_rows && own.n_cols == grid.n_cols;
}

qd_extent qd_choose_slice(const qd_tensor *source, const qd_codec *from, const qd_codec *to) {
    qd_extent view = to->matrix.view, cell = common_cell(from, to);
    if (source->checksums && qd_falls_on_cells(from->cell, to->cell, view)) return source->slice;
    qd_extent slice = qd_grid_step(view, cell, SLICE_ELEMENTS);
    if (slice.n_rows > PREFERRED_SLICE_ROWS && slice.n_rows < view.n_rows &&
        PREFERRED_SLICE_ROWS % cell.n_rows == 0)
        slice.n_rows -= slice.n_rows % PREFERRED_SLICE_ROWS;
    return slice;
}

bool qd_compensates(const qd_tensor *source, const qd_codec *from, const qd_codec *to) {
    return source->importance && source->importance->has_hessian && qd_can_compensate(to) &&
           !qd_repack_between(from, to) && qd_choose_slice(source, from, to).n_cols == to->matrix.view.n_cols;
}

qd_status qd_choose_own_slice(qd_tensor *tensor) {
    qd_codec codec;
    QD_TRY(qd_tensor_codec(tensor, &codec));
    tensor->checksums = NULL;
    tensor->slice = qd_choose_slice(tensor, &codec, &codec);
    return QD_OK;
}

uint64_t qd_part_room(const qd_part_layout *part, qd_extent extent) {
    /* A region that starts inside a cell touches one more than it covers. */
    uint64_t n_rows = qd_ceil_div(extent.n_rows - 1, part->per.n_rows) + 1;
    uint64_t n_cols = (qd_ceil_div(extent.n_cols - 1, part->per.n_cols) + 1) * part->width;
    uint64_t n_elements = qd_min(n_rows, part->extent.n_rows) * qd_min(n_cols, part->extent.n_cols);
    return qd_round_up(qd_dtype_bytes(part->dtype, n_elements), QD_BUFFER_ALIGNMENT);
}

static uint64_t parts_room(const qd_codec *codec, qd_extent extent) {
    uint64_t n_bytes = 0;
    for (size_t i = 0; i < qd_streamed_parts(codec); i++) n_bytes += qd_part_room(&codec->parts[i], extent);
    return n_bytes;
}

static uint64_t batch_room(const qd_route *route, qd_action action, qd_extent batch) {
    uint64_t n_bytes = parts_room(&route->from, batch);
    if (action == QD_CHECK || action == QD_COPY) return n_bytes;
    if (action == QD_SURVEY) return n_bytes + route->from_values_bytes;
    return n_bytes + parts_room(&route->to, batch) + route->from_values_bytes + route->to_values_bytes +
           route->importance_bytes + route->compensation_bytes + route->judging_bytes;
}

/* Decoding saturates, whereas encoding refuses. */
static bool may_overflow(const qd_task *task) {
    const qd_expr *expr = task->source->parts->expr;
    return task->action == QD_RECODE && task->source->dtype == QD_F16 && expr && expr->op == QD_SUM;
}

static void size_values(qd_route *route, const qd_task *task) {
    qd_action action = task->action;
    uint64_t n_bytes =
        qd_round_up(route->tile.n_rows * route->tile.n_cols * sizeof(float), QD_BUFFER_ALIGNMENT);
    bool from_is_raw = route->from.scheme == &qd_scheme_none, to_is_raw = route->to.scheme == &qd_scheme_none;
    route->decodes_to_target = (action == QD_COMPARE ? from_is_raw : to_is_raw) &&
                               route->from.matrix.dtype == route->to.matrix.dtype && !may_overflow(task);
    bool decodes_source = !from_is_raw && (action == QD_COMPARE || action == QD_SURVEY ||
                                           (action == QD_RECODE && !route->decodes_to_target));
    route->from_values_bytes = decodes_source ? n_bytes : 0;
    route->to_values_bytes = action == QD_COMPARE ? 2 * n_bytes : 0; /* it may be F64 */
    route->importance_bytes =
        action == QD_RECODE && route->to.scheme->heeds_importance && task->source->importance ? n_bytes : 0;
    if (route->importance_bytes)
        route->importance_bytes = qd_min(
            n_bytes, qd_round_up(qd_array_bytes(&task->source->importance->sums), QD_BUFFER_ALIGNMENT));
    route->compensation_bytes = action == QD_RECODE && task->target->is_compensated
                                    ? qd_compensation_bytes(&route->to, route->tile.n_rows)
                                    : 0;
    route->judging_bytes = task->judges && !from_is_raw ? parts_room(&route->from, route->tile) : 0;
}

static qd_status open_codecs(qd_route *route, const qd_task *task) {
    QD_TRY(qd_tensor_codec(task->source, &route->from));
    route->to = route->from;
    if (!task->target || task->action == QD_COPY) return QD_OK;
    qd_tensor target = *task->target;
    target.view = task->source->view;
    QD_TRY(qd_tensor_codec(&target, &route->to));
    route->to.peak = task->peak;
    return QD_OK;
}

/* A fit reads its source as the comparison with its result does. */
static qd_status open_fit(qd_route *route, const qd_task *task, uint64_t memory_bytes) {
    qd_tensor fitted = *task->target;
    fitted.checksums = NULL;
    return qd_route_open(
        route, &(qd_task){.action = QD_COMPARE, .source = &fitted, .target = (qd_tensor *)task->source},
        memory_bytes);
}

qd_status qd_route_open(qd_route *route, const qd_task *task, uint64_t memory_bytes) {
    if (task->action == QD_FIT) return open_fit(route, task, memory_bytes);
    QD_TRY(open_codecs(route, task));
    route->repack = task->action == QD_RECODE ? qd_repack_between(&route->from, &route->to) : NULL;
    if (task->target) route->to.cell.n_rows = qd_max(route->to.cell.n_rows, task->target->least_rows);
    const qd_tensor *source = task->source, *grid = qd_task_grid(task);
    route->view = grid->view;
    route->slice = grid->slice;

    /* A checksum takes each byte once and in order, so tiles must fall on the cells of what is checked. */
    qd_extent cell = grid == source ? route->from.cell : common_cell(&route->from, &route->to);
    bool has_same_slices = qd_task_keeps_slices(task);
    if (has_same_slices && qd_falls_on_cells(route->from.cell, cell, route->view)) cell = route->from.cell;
    route->checks_source = has_same_slices && qd_falls_on_cells(cell, route->from.cell, route->view);
    if (cell.n_rows > 1) cell.n_cols = route->slice.n_cols;
    bool compensates = task->action == QD_RECODE && task->target->is_compensated;
    uint64_t n_tile_values = compensates ? COMPENSATED_ROWS * route->slice.n_cols : TILE_ELEMENTS;
    route->tile = qd_grid_step(route->slice, cell, n_tile_values);
    size_values(route, task);

    /* Each batch of rows reads such columns again. */
    bool rereads = is_stored_by_columns(&route->from) || (grid == source && is_stored_by_columns(&route->to));
    uint64_t budget = rereads ? memory_bytes / 2 : qd_min(memory_bytes, QD_PREFERRED_BATCH_BYTES);
    for (uint64_t n_elements = route->slice.n_rows * route->slice.n_cols;; n_elements /= 2) {
        route->batch = qd_grid_step(route->slice, route->tile, n_elements);
        route->buffer_bytes = batch_room(route, task->action, route->batch);
        if (route->buffer_bytes <= budget || n_elements <= 1) return QD_OK;
    }
}
