#include "forecast.h"

#include "at_tensor.h"

static qd_status expect_slice(qd_worker *worker, const qd_tensor *tensor, const qd_codec *codec,
                              qd_region slice) {
    for (size_t i = 0; i < qd_streamed_parts(codec); i++) {
        const qd_part_layout *part = &codec->parts[i];
        qd_region region = qd_part_region(part, slice);
        if (region.n_rows > 1 && region.n_cols < part->extent.n_cols) continue;
        uint64_t first = region.row * part->extent.n_cols + region.col;
        QD_TRY(qd_access_forecast(worker->access, worker->n_steps, &tensor->parts[i],
                                  qd_dtype_bytes(part->dtype, first), qd_part_bytes(part, slice)));
    }
    return QD_OK;
}

static qd_status forecast(qd_worker *worker, qd_span *span) {
    const qd_task *task = &span->task;
    bool is_far = false, compares = task->action == QD_COMPARE;
    if (task->action == QD_FIT) return QD_OK;
    QD_TRY(qd_access_is_far(worker->access, task->source->parts, &is_far));
    if (compares && !is_far) QD_TRY(qd_access_is_far(worker->access, task->target->parts, &is_far));
    if (!is_far) return QD_OK;

    qd_route route;
    QD_TRY(qd_route_open(&route, task, worker->memory_bytes));
    span->first_step = worker->n_steps + 1;
    for (uint64_t i = 0; i < span->n_slices; i++) {
        qd_region slice = qd_grid_at(qd_whole(route.view), route.slice, span->first_slice + i);
        worker->n_steps++;
        QD_TRY(expect_slice(worker, task->source, &route.from, slice));
        if (compares) QD_TRY(expect_slice(worker, task->target, &route.to, slice));
    }
    return QD_OK;
}

qd_status qd_forecast_span(qd_worker *worker, qd_span *span) {
    return qd_at_tensor(forecast(worker, span), span->task.source->name);
}
