#include "wire.h"

#include "arithmetic.h"
#include "boxes.h"
#include "inflating.h"
#include "leaves.h"
#include "stripes.h"

#include <string.h>

void *qd_wire_bytes(qd_wire *wire, const void *bytes, size_t n_bytes) {
    size_t n_padded = qd_round_up(n_bytes, sizeof(uint64_t));
    if (wire->out) {
        qd_text_append(wire->out, bytes, n_bytes);
        qd_text_repeat(wire->out, '\0', n_padded - n_bytes);
        return (void *)bytes;
    }
    wire->in += n_padded;
    return wire->in - n_padded;
}

/* A pointer that was copied from another rank is good only for telling whether it is NULL. */
#define FOLLOW(pointer, call)                                                                                \
    do {                                                                                                     \
        if (!(pointer)) break;                                                                               \
        const void *followed = (call);                                                                       \
        if (!wire->out) (pointer) = (void *)followed;                                                        \
    } while (0)
#define FOLLOW_ITEMS(pointer, count)                                                                         \
    FOLLOW(pointer, qd_wire_bytes(wire, pointer, (count) * sizeof *(pointer)))
#define FOLLOW_STRING(pointer) FOLLOW_ITEMS(pointer, strlen(wire->out ? (pointer) : wire->in) + 1)

static const qd_gzip_index *find_index(const qd_wire *wire, const qd_store *store) {
    for (size_t i = 0; i < wire->indexed.count; i++) {
        const qd_store *known = wire->indexed.items[i];
        if (strcmp(known->path, store->path) == 0 &&
            known->compressed.offset_bytes == store->compressed.offset_bytes)
            return known->index;
    }
    return NULL;
}

static const qd_gzip_index *wire_index(qd_wire *wire, const qd_store *store) {
    qd_gzip_index sent = {.points = wire->out ? store->index->points : NULL};
    qd_gzip_index *index = qd_wire_bytes(wire, &sent, sizeof sent);
    FOLLOW_ITEMS(index->points, store->n_points);
    qd_access_point *points = (qd_access_point *)index->points;
    for (size_t i = 0; points && i < store->n_points; i++)
        FOLLOW(points[i].state, qd_wire_bytes(wire, points[i].state, points[i].n_state_bytes));
    return wire->out ? store->index : index;
}

const qd_store *qd_wire_store(qd_wire *wire, const qd_store *original) {
    qd_store *store = qd_wire_bytes(wire, original, sizeof *store);
    FOLLOW_STRING(store->path);
    FOLLOW_STRING(store->label);
    FOLLOW(store->bytes, qd_wire_bytes(wire, store->bytes, store->size_bytes));
    FOLLOW(store->compressed.store, qd_wire_store(wire, store->compressed.store));
    FOLLOW(store->index, wire->carries_points ? wire_index(wire, store) : find_index(wire, store));
    return store;
}

/* A box often lies in the store of the one before it. `sent` is that store's address on rank 0. */
typedef struct {
    const qd_store *sent, *unpacked;
} last_store;

static void wire_box(qd_wire *wire, qd_box *box, size_t n_dims, last_store *last) {
    const qd_store *store = box->bytes.store;
    if (store != last->sent) *last = (last_store){.sent = store, .unpacked = qd_wire_store(wire, store)};
    FOLLOW(box->bytes.store, last->unpacked);
    FOLLOW_ITEMS(box->crc, 1);
    FOLLOW_ITEMS(box->origin, n_dims);
    FOLLOW_ITEMS(box->extent, n_dims);
    FOLLOW_ITEMS(box->strides, n_dims);
}

static void pack_boxes(qd_wire *wire, const qd_array *array, qd_run wanted) {
    const qd_box_search start = qd_search_run(array, wanted.first, wanted.end);
    qd_box_search search = start;
    uint64_t n_boxes = 0;
    while (qd_next_box(&search)) n_boxes++;
    qd_wire_bytes(wire, &n_boxes, sizeof n_boxes);
    search = start;
    for (const qd_box *box; (box = qd_next_box(&search));) qd_wire_bytes(wire, box, sizeof *box);
    search = start;
    last_store last = {0};
    for (const qd_box *box; (box = qd_next_box(&search));)
        wire_box(wire, (qd_box *)box, array->n_dims, &last);
}

/* Stacked layers have thousands of boxes, and a span needs few of them. Their CRCs' stores stay behind. */
static void wire_boxes(qd_wire *wire, qd_array *array, qd_run wanted) {
    FOLLOW_ITEMS(array->box_reach, array->n_dims);
    if (wire->out) {
        pack_boxes(wire, array, wanted);
        return;
    }
    array->n_boxes = (uint32_t) * (uint64_t *)qd_wire_bytes(wire, NULL, sizeof(uint64_t));
    qd_box *boxes = qd_wire_bytes(wire, NULL, array->n_boxes * sizeof *boxes);
    array->boxes = boxes;
    last_store last = {0};
    for (size_t i = 0; i < array->n_boxes; i++) wire_box(wire, &boxes[i], array->n_dims, &last);
}

/* A span may need few of a thousand ranks' files. */
static void wire_vectors(qd_wire *wire, qd_expr *expr, qd_run wanted) {
    uint64_t length = expr->numbers[QD_STRIPE_LENGTH], first = expr->numbers[QD_STRIPE_FIRST],
             n_vectors = expr->numbers[QD_STRIPE_VECTORS];
    qd_run met = {.first = (first + wanted.first) / length,
                  .end = qd_min(n_vectors, qd_ceil_div(first + qd_min(wanted.end, QD_MAX_ELEMENTS), length))};
    met = *(qd_run *)qd_wire_bytes(wire, &met, sizeof met);
    FOLLOW_ITEMS(expr->stripes.vectors, met.end);
    qd_vector *vectors = (qd_vector *)expr->stripes.vectors;
    for (uint64_t i = met.first; vectors && i < met.end; i++)
        FOLLOW(vectors[i].bytes.store, qd_wire_store(wire, vectors[i].bytes.store));
}

static void wire_array(qd_wire *wire, qd_array *array, qd_run wanted);
static const qd_tensor *wire_tensor(qd_wire *wire, const qd_tensor *original, qd_run wanted);

static void wire_expr(qd_wire *wire, qd_array *array, qd_run wanted) {
    FOLLOW_ITEMS(array->expr, 1);
    qd_expr *expr = (qd_expr *)array->expr;
    FOLLOW_ITEMS(expr->numbers, expr->n_numbers);
    FOLLOW_ITEMS(expr->weights, expr->n_inputs);
    FOLLOW(expr->coded, wire_tensor(wire, expr->coded, QD_EVERY_ELEMENT));
    if (expr->op == QD_STRIPED) wire_vectors(wire, expr, wanted);
    FOLLOW_ITEMS(expr->inputs, expr->n_inputs);
    for (size_t i = 0; i < expr->n_inputs; i++)
        wire_array(wire, (qd_array *)&expr->inputs[i], wire->out ? qd_input_run(array, i, wanted) : wanted);
}

static void wire_array(qd_wire *wire, qd_array *array, qd_run wanted) {
    FOLLOW_ITEMS(array->shape, array->n_dims);
    FOLLOW(array->store, qd_wire_store(wire, array->store));
    FOLLOW_STRING(array->dataset);
    if (array->boxes) wire_boxes(wire, array, wanted);
    if (array->expr) wire_expr(wire, array, wanted);
    if (array->n_pieces == 0) return;
    FOLLOW_ITEMS(array->pieces, array->n_pieces);
    for (size_t i = 0; array->pieces && i < array->n_pieces; i++) wire_array(wire, &array->pieces[i], wanted);
}

/* `checksums`, `reason` and `alias` stay behind. */
static const qd_tensor *wire_tensor(qd_wire *wire, const qd_tensor *original, qd_run wanted) {
    qd_tensor *tensor = qd_wire_bytes(wire, original, sizeof *tensor);
    FOLLOW_STRING(tensor->name);
    FOLLOW_ITEMS(tensor->scheme, 1);
    FOLLOW_ITEMS(tensor->shape, tensor->n_dims);
    FOLLOW_ITEMS(tensor->parts, tensor->n_parts);
    for (size_t i = 0; tensor->parts && i < tensor->n_parts; i++) {
        qd_array *part = &tensor->parts[i];
        bool follows_view =
            wire->out && qd_shape_elements(part->shape, part->n_dims) == qd_tensor_elements(tensor);
        wire_array(wire, part, follows_view ? wanted : QD_EVERY_ELEMENT);
    }
    FOLLOW_ITEMS(tensor->importance, 1);
    qd_importance *importance = (qd_importance *)tensor->importance;
    if (!importance) return tensor;
    wire_array(wire, &importance->sums, QD_EVERY_ELEMENT);
    wire_array(wire, &importance->order, QD_EVERY_ELEMENT);
    wire_array(wire, &importance->factor, QD_EVERY_ELEMENT);
    return tensor;
}

/* The elements that a span may read of a tensor. Decoders and expressions may take whole rows of the view. */
static qd_run elements_of(const qd_span *span, const qd_tensor *tensor) {
    const qd_tensor *grid = qd_task_grid(&span->task);
    qd_region first = qd_grid_at(qd_whole(grid->view), grid->slice, span->first_slice);
    qd_region last = qd_grid_at(qd_whole(grid->view), grid->slice, span->first_slice + span->n_slices - 1);
    qd_run rows = {.first = first.row * grid->view.n_cols,
                   .end = (last.row + last.n_rows) * grid->view.n_cols};
    if (!qd_is_none(tensor->scheme) || tensor->parts->expr || qd_is_arranged(tensor->parts)) return rows;
    return (qd_run){.first = rows.first + first.col,
                    .end = rows.end - (grid->view.n_cols - last.col - last.n_cols)};
}

static const qd_tensor *wire_side(qd_wire *wire, const qd_span *span, const qd_tensor *tensor) {
    return wire_tensor(wire, tensor, wire->out ? elements_of(span, tensor) : (qd_run){0});
}

const qd_span *qd_wire_span(qd_wire *wire, const qd_span *original) {
    qd_span *span = qd_wire_bytes(wire, original, sizeof *span);
    FOLLOW(span->task.source, wire_side(wire, span, span->task.source));
    FOLLOW(span->task.target, wire_side(wire, span, span->task.target));
    FOLLOW_ITEMS(span->expected, span->n_slices);
    return span;
}

qd_operands qd_wire_operands(qd_wire *wire, qd_operands original) {
    size_t count = *(size_t *)qd_wire_bytes(wire, &original.count, sizeof count);
    qd_operand *items = qd_wire_bytes(wire, original.items, count * sizeof *items);
    for (size_t i = 0; i < count; i++) {
        FOLLOW_STRING(items[i].name);
        wire_array(wire, &items[i].values, QD_EVERY_ELEMENT);
    }
    return (qd_operands){.items = items, .count = count};
}
