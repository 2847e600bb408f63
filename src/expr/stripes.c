#include "stripes.h"

#include "arithmetic.h"
#include "node.h"

static uint64_t elements_in(const qd_vector *vector, qd_dtype dtype) {
    return vector->bytes.size_bytes / qd_dtype_bytes(dtype, 1);
}

/* Counts the vectors that the elements meet, or gives 0 if they reach past one. `first` lies in the first. */
static uint64_t count_vectors(const qd_pool *pool, qd_stripes s, uint64_t n_elements) {
    uint64_t n_met = 0;
    for (uint64_t n_left = s.first + n_elements, n; n_left > 0; n_left -= n, n_met++) {
        n = qd_min(n_left, s.length);
        if (s.vector + n_met >= pool->n_vectors ||
            !qd_within(s.offset, n, elements_in(&pool->vectors[s.vector + n_met], pool->dtype)))
            return 0;
    }
    return n_met;
}

qd_status qd_expr_stripes(qd_arena *arena, qd_pool *pool, qd_stripes stripes, const char *name, qd_array form,
                          qd_array *result) {
    uint64_t n_elements = qd_shape_elements(form.shape, form.n_dims), n_vectors = 0;
    form.dtype = pool->dtype;
    form.store = pool->vectors->bytes.store;
    if (n_elements == 0) return qd_expr_node(arena, form, (qd_expr){.op = QD_STRIPED}, result);
    if (stripes.length > 0) {
        stripes.vector += stripes.first / stripes.length;
        stripes.first %= stripes.length;
        n_vectors = count_vectors(pool, stripes, n_elements);
    }
    if (n_vectors == 0) return qd_fail("it reaches past the end of a rank's share");

    qd_piece *piece;
    QD_NEW(arena, piece, 1);
    *piece = (qd_piece){.name = name, .pool = pool, .next = pool->pieces};
    uint64_t numbers[] = {[QD_STRIPE_LENGTH] = stripes.length,
                          [QD_STRIPE_FIRST] = stripes.first,
                          [QD_STRIPE_VECTORS] = n_vectors};
    qd_expr expr = {.op = QD_STRIPED,
                    .numbers = numbers,
                    .n_numbers = QD_STRIPE_NUMBERS,
                    .offset = stripes.offset,
                    .stripes = {.vectors = pool->vectors + stripes.vector, .piece = piece}};
    form.store = expr.stripes.vectors->bytes.store;
    QD_TRY(qd_expr_node(arena, form, expr, &piece->array));
    pool->pieces = piece;
    *result = piece->array;
    return QD_OK;
}

qd_status qd_pool_add_padding(qd_arena *arena, qd_pool *pool, qd_stripes stripes, const char *name,
                              uint64_t n_elements) {
    qd_array padding = {.n_dims = 1, .shape = &n_elements};
    return pool->is_covered ? qd_expr_stripes(arena, pool, stripes, name, padding, &padding) : QD_OK;
}

qd_status qd_each_pooled(const qd_array *array, qd_status (*visit)(void *context, qd_piece *piece),
                         void *context) {
    const qd_expr *expr = array->expr;
    if (expr && expr->op == QD_STRIPED && expr->stripes.piece->pool->is_covered)
        return visit(context, expr->stripes.piece);
    for (size_t i = 0; expr && i < expr->n_inputs; i++)
        QD_TRY(qd_each_pooled(&expr->inputs[i], visit, context));
    return QD_OK;
}

/* As one box, so that what is read of it gives its share of the whole vector's CRC. */
static qd_status read_vector(const qd_node *n, const qd_vector *vector, uint64_t first, uint64_t n_elements,
                             char *into) {
    uint64_t origin = 0, stride = 1, length = elements_in(vector, n->array->dtype);
    qd_crc whole = {.bytes = vector->bytes}; /* the vector's own stays on rank 0 */
    qd_box box = {.bytes = vector->bytes,
                  .origin = &origin,
                  .extent = &length,
                  .strides = &stride,
                  .flags = vector->flags,
                  .crc = vector->crc ? &whole : NULL};
    qd_array array = {.dtype = n->array->dtype,
                      .n_dims = 1,
                      .shape = &length,
                      .store = vector->bytes.store,
                      .boxes = &box,
                      .n_boxes = 1};
    return n->evaluator->read(n->evaluator->context, &array, first * n->width, n_elements * n->width, into,
                              n->crc);
}

qd_status qd_read_striped(const qd_node *n, uint64_t first, uint64_t n_elements, char *into) {
    uint64_t length = n->expr->numbers[QD_STRIPE_LENGTH];
    for (uint64_t done = 0, count; done < n_elements; done += count) {
        uint64_t at = n->expr->numbers[QD_STRIPE_FIRST] + first + done;
        count = qd_min(n_elements - done, length - at % length);
        QD_TRY(read_vector(n, &n->expr->stripes.vectors[at / length], n->expr->offset + at % length, count,
                           into + done * n->width));
    }
    return QD_OK;
}
