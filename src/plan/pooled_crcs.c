/* The CRCs of a pool (stripes.h) are checked by a whole pass. Each piece must give its share exactly once:
 * from the first task that reads it once anyway, or else from a task that does nothing else. */
#include "plan.h"

#include "arithmetic.h"

enum { CHECK_SLICE_ELEMENTS = 1 << 20 };

static qd_status forget_pool(void *context, qd_piece *piece) {
    (void)context;
    piece->pool->is_planned = false;
    return QD_OK;
}

static qd_status list_pool(void *context, qd_piece *piece) {
    qd_plan *plan = context;
    qd_pool *pool = piece->pool;
    if (pool->is_planned) return QD_OK;
    pool->is_planned = true;
    for (qd_piece *other = pool->pieces; other; other = other->next) other->is_planned = false;
    QD_APPEND(plan->pools, pool);
    return QD_OK;
}

static qd_status visit_sources(qd_plan *plan, qd_status (*visit)(void *context, qd_piece *piece)) {
    for (const qd_task *task = plan->tasks.items; task < plan->tasks.items + plan->tasks.count; task++) {
        for (size_t i = 0; i < task->source->n_parts; i++)
            QD_TRY(qd_each_pooled(&task->source->parts[i], visit, plan));
        if (task->finds_gap) QD_TRY(qd_each_pooled(task->target->parts, visit, plan));
    }
    return QD_OK;
}

/* Fails, without a message, at a piece that is taken. */
static qd_status take_piece(void *n_taken, qd_piece *piece) {
    if (piece->is_planned) return QD_FAILED;
    piece->is_planned = true;
    ++*(size_t *)n_taken;
    return QD_OK;
}

static qd_status give_back(void *context, qd_piece *piece) {
    size_t *n_taken = context;
    if (*n_taken == 0) return QD_OK;
    piece->is_planned = false;
    --*n_taken;
    return QD_OK;
}

static bool take_pieces(const qd_array *array) {
    size_t n_taken = 0;
    if (qd_each_pooled(array, take_piece, &n_taken) == QD_OK) return n_taken > 0;
    qd_each_pooled(array, give_back, &n_taken);
    return false;
}

static qd_status add_check(qd_plan *plan, qd_piece *piece, uint64_t memory_bytes) {
    qd_tensor *tensor;
    QD_NEW(&plan->target.arena, tensor, 1);
    uint64_t n_elements = qd_shape_elements(piece->array.shape, piece->array.n_dims);
    *tensor = (qd_tensor){.name = piece->name,
                          .dtype = piece->array.dtype,
                          .n_dims = piece->array.n_dims,
                          .shape = piece->array.shape,
                          .view = {1, n_elements},
                          .scheme = &qd_spec_none,
                          .n_parts = 1,
                          .parts = &piece->array,
                          .slice = {1, qd_min(n_elements, CHECK_SLICE_ELEMENTS)},
                          .tied_to = QD_UNTIED};
    return qd_plan_add_check(plan, tensor, memory_bytes);
}

qd_status qd_plan_pooled_crcs(qd_plan *plan, uint64_t memory_bytes) {
    /* An earlier plan may have marked them. */
    QD_TRY(visit_sources(plan, forget_pool));
    QD_TRY(visit_sources(plan, list_pool));
    for (qd_task *task = plan->tasks.items; task < plan->tasks.items + plan->tasks.count; task++)
        task->shares_crcs = task->shares_crcs && take_pieces(task->source->parts);
    for (size_t i = 0; i < plan->pools.count; i++)
        for (qd_piece *piece = plan->pools.items[i]->pieces; piece; piece = piece->next)
            if (!piece->is_planned) QD_TRY(add_check(plan, piece, memory_bytes));
    return QD_OK;
}
