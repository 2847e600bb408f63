/* A view is first moved down: past a view that is one run, and into the one input of a concatenation that
 * holds all of it. Over a stored array it then folds in one of three ways:
 *
 *   one run of plain bytes          the same bytes, from a later offset
 *   anything, of one dense box      one box, if each axis of the result has a single stride
 *   a block, perhaps transposed     each box, cut to the block
 *
 * A concatenation of stored arrays is all their boxes, each moved along the axis. Boxes keep their CRCs. */
#include "simplify.h"

#include "arithmetic.h"
#include "boxes.h"

#include <stdlib.h>
#include <string.h>

/* Drops axes of one element, and joins neighbours that step as one. */
static void merge_axes(qd_view *view) {
    size_t n = 0;
    for (size_t i = 0; i < view->n_axes; i++) {
        uint64_t count = view->counts[i], stride = view->strides[i];
        if (count == 1) continue;
        bool continues = n > 0 && view->strides[n - 1] == count * stride;
        if (continues) count *= view->counts[--n];
        view->counts[n] = count;
        view->strides[n++] = stride;
    }
    *view = n ? *view : qd_run_view(view->offset, 1);
    view->n_axes = qd_max(n, 1);
}

static bool is_run(const qd_view *view) {
    return view->n_axes == 1 && view->strides[0] == 1;
}

static uint64_t last_of(const qd_view *view) {
    uint64_t last = view->offset;
    for (size_t i = 0; i < view->n_axes; i++) last += (view->counts[i] - 1) * view->strides[i];
    return last;
}

static bool move_down(qd_array *input, qd_view *view, qd_dtype dtype) {
    const qd_expr *expr = input->expr;
    if (!expr || qd_is_arranged(input) || input->dtype != dtype) return false;
    if (expr->op == QD_VIEW && expr->n_numbers == 2 && expr->numbers[1] == 1) {
        view->offset += expr->offset;
        *input = expr->inputs[0];
        return true;
    }
    if (expr->op != QD_CONCAT || expr->axis != 0) return false;
    uint64_t inner = qd_shape_elements(input->shape + 1, input->n_dims - 1);
    for (size_t i = 0; i < expr->n_inputs; i++) {
        if (view->offset < expr->numbers[i] * inner || last_of(view) >= expr->numbers[i + 1] * inner)
            continue;
        view->offset -= expr->numbers[i] * inner;
        *input = expr->inputs[i];
        return true;
    }
    return false;
}

static bool lies_in_bytes(const qd_array *array) {
    qd_store_kind kind = array->store->kind;
    return !array->expr && !qd_is_arranged(array) && !array->dataset &&
           (array->boxes || kind == QD_STORE_FILE || kind == QD_STORE_DEFLATE || kind == QD_STORE_MEMORY);
}

static qd_box whole_box(const qd_array *array) {
    return (qd_box){.bytes = {array->store, array->offset_bytes, qd_array_bytes(array)}};
}

static void skip(qd_box *box, qd_dtype dtype, uint64_t n_elements) {
    box->bytes.offset_bytes += qd_dtype_bytes(dtype, n_elements);
    box->bytes.size_bytes -= qd_dtype_bytes(dtype, n_elements);
}

/* Fails if an axis of the array spans several of the view. */
static bool find_strides(const qd_view *view, const qd_array *array, uint64_t *strides) {
    size_t axis = view->n_axes;
    uint64_t n_left = 1, stride = 0;
    for (size_t i = array->n_dims; i-- > 0;) {
        if (n_left == 1 && array->shape[i] > 1) {
            n_left = view->counts[--axis];
            stride = view->strides[axis];
        }
        if (n_left % array->shape[i] != 0) return false;
        strides[i] = stride;
        n_left /= array->shape[i];
        stride *= array->shape[i];
    }
    return true;
}

/* A block of the input, and which of its axes each axis of the result is. */
typedef struct {
    uint64_t start[QD_MAX_DIMS], count[QD_MAX_DIMS];
    size_t axes[QD_MAX_DIMS]; /* SIZE_MAX for an axis of one element */
} block;

static bool find_block(const qd_array *input, uint64_t offset, const uint64_t *strides, const qd_array *array,
                       block *b) {
    size_t n_found = 0, n_wanted = 0;
    for (size_t i = 0; i < array->n_dims; i++) {
        b->axes[i] = SIZE_MAX;
        n_wanted += array->shape[i] > 1;
    }
    for (uint64_t j = input->n_dims, stride = 1; j-- > 0; stride *= input->shape[j]) {
        b->start[j] = offset / stride % input->shape[j];
        b->count[j] = 1;
        for (size_t i = 0; i < array->n_dims && b->count[j] == 1; i++) {
            if (array->shape[i] == 1 || strides[i] != stride || b->axes[i] != SIZE_MAX ||
                !qd_within(b->start[j], array->shape[i], input->shape[j]))
                continue;
            b->axes[i] = j;
            b->count[j] = array->shape[i];
            n_found++;
        }
    }
    return n_found == n_wanted;
}

/* `lists` has room for the box's origin, extent and strides. */
static void cut_box(const qd_array *input, const block *b, size_t n_dims, qd_box *box, uint64_t *lists) {
    uint64_t low[QD_MAX_DIMS], high[QD_MAX_DIMS], n_skipped = 0;
    for (size_t j = 0; j < input->n_dims; j++) {
        low[j] = qd_max(b->start[j], box->origin[j]);
        high[j] = qd_min(b->start[j] + b->count[j], box->origin[j] + box->extent[j]);
        n_skipped += (low[j] - box->origin[j]) * box->strides[j];
    }
    uint64_t *origin = lists, *extent = lists + n_dims, *strides = lists + 2 * n_dims;
    for (size_t i = 0; i < n_dims; i++) {
        size_t j = b->axes[i];
        origin[i] = j == SIZE_MAX ? 0 : low[j] - b->start[j];
        extent[i] = j == SIZE_MAX ? 1 : high[j] - low[j];
        strides[i] = j == SIZE_MAX ? 0 : box->strides[j];
    }
    skip(box, input->dtype, n_skipped);
    box->origin = origin;
    box->extent = extent;
    box->strides = strides;
}

static qd_status cut_boxes(qd_arena *arena, const qd_array *input, const block *b, qd_array *array) {
    qd_box_search search = qd_search_block(input, b->start, b->count);
    size_t n = 0;
    for (qd_box_search counting = search; qd_next_box(&counting);) n++;
    qd_box *boxes = calloc(n + 1, sizeof *boxes);
    uint64_t *lists = calloc(n * 3 * array->n_dims + 1, sizeof *lists);
    for (size_t i = 0; boxes && lists && i < n; i++) {
        boxes[i] = *qd_next_box(&search);
        cut_box(input, b, array->n_dims, &boxes[i], lists + i * 3 * array->n_dims);
    }
    qd_status status = boxes && lists ? qd_array_set_boxes(arena, array, boxes, n) : qd_fail_memory();
    free(boxes);
    free(lists);
    return status;
}

qd_status qd_simplify_view(qd_arena *arena, qd_array *input, qd_view *view, qd_array *array,
                           bool *is_folded) {
    merge_axes(view);
    while (move_down(input, view, array->dtype)) continue;
    array->store = input->store;
    bool has_same_dtype = input->dtype == array->dtype;
    *is_folded = true;
    if (has_same_dtype && is_run(view) && input->n_dims == array->n_dims &&
        memcmp(input->shape, array->shape, array->n_dims * sizeof *array->shape) == 0) {
        *array = *input;
        return QD_OK;
    }
    if (lies_in_bytes(input) && !input->boxes && is_run(view)) {
        array->offset_bytes = input->offset_bytes + qd_dtype_bytes(array->dtype, view->offset);
        return QD_OK;
    }
    uint64_t strides[QD_MAX_DIMS];
    block b;
    if (lies_in_bytes(input) && find_strides(view, array, strides)) {
        qd_box box = input->boxes ? input->boxes[0] : whole_box(input);
        bool is_dense = !input->boxes || (input->n_boxes == 1 && qd_box_is_dense(&box, input->n_dims));
        if (is_dense && (has_same_dtype || !box.flags)) {
            skip(&box, array->dtype, view->offset);
            box.origin = box.extent = NULL;
            box.strides = strides;
            return qd_array_set_boxes(arena, array, &box, 1);
        }
        if (has_same_dtype && find_block(input, view->offset, strides, array, &b))
            return cut_boxes(arena, input, &b, array);
    }
    *is_folded = false;
    return QD_OK;
}

static void move_boxes(const qd_expr *concat, qd_box *boxes, uint64_t *origins) {
    for (size_t i = 0; i < concat->n_inputs; i++) {
        const qd_array *input = &concat->inputs[i];
        for (size_t j = 0; j < qd_max(input->n_boxes, 1); j++, boxes++, origins += input->n_dims) {
            *boxes = input->boxes ? input->boxes[j] : whole_box(input);
            if (input->boxes) memcpy(origins, boxes->origin, input->n_dims * sizeof *origins);
            if (!input->boxes) boxes->extent = input->shape;
            origins[concat->axis] += concat->numbers[i];
            boxes->origin = origins;
        }
    }
}

qd_status qd_simplify_concat(qd_arena *arena, const qd_expr *concat, qd_array *array, bool *is_folded) {
    size_t n_boxes = 0;
    *is_folded = false;
    for (size_t i = 0; i < concat->n_inputs; i++) {
        const qd_array *input = &concat->inputs[i];
        if (input->shape[concat->axis] == array->shape[concat->axis]) {
            *array = *input;
            *is_folded = true;
            return QD_OK;
        }
    }
    for (size_t i = 0; i < concat->n_inputs; i++) {
        n_boxes += qd_max(concat->inputs[i].n_boxes, 1);
        if (!lies_in_bytes(&concat->inputs[i]) || n_boxes > QD_MAX_BOXES) return QD_OK;
    }
    qd_box *boxes = calloc(n_boxes + 1, sizeof *boxes);
    uint64_t *origins = calloc(n_boxes * array->n_dims + 1, sizeof *origins);
    if (boxes && origins) move_boxes(concat, boxes, origins);
    qd_status status = boxes && origins ? qd_array_set_boxes(arena, array, boxes, n_boxes) : qd_fail_memory();
    *is_folded = true;
    free(boxes);
    free(origins);
    return status;
}
