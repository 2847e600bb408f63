#include "expr.h"

#include "arithmetic.h"
#include "node.h"
#include "simplify.h"
#include "stored.h"
#include "values.h"

#include <string.h>

static uint64_t n_elements_of(const qd_array *array) {
    return qd_shape_elements(array->shape, array->n_dims);
}

/* An array that lies nowhere yet, with a shape of its own in which `axis`, if it exists, has `length`. */
static qd_status start_array(qd_arena *arena, const qd_array *form, size_t axis, uint64_t length,
                             qd_array *array) {
    uint64_t *shape = qd_arena_copy(arena, form->shape, form->n_dims * sizeof *shape), bound = 1;
    QD_NEED(shape);
    if (axis < form->n_dims) shape[axis] = length;
    for (size_t i = 0; i < form->n_dims; i++)
        if (!qd_multiply(bound, qd_max(shape[i], 1), &bound) || bound > QD_MAX_ELEMENTS)
            return qd_fail("its shape would pass the limit of 2^48 elements");
    *array = (qd_array){.dtype = form->dtype, .n_dims = form->n_dims, .shape = shape, .store = form->store};
    return QD_OK;
}

static qd_status finish_array(qd_arena *arena, qd_array array, qd_expr expr, qd_array *result) {
    for (size_t i = 0; i < expr.n_inputs; i++)
        if (expr.inputs[i].expr) expr.depth = (uint32_t)qd_max(expr.depth, expr.inputs[i].expr->depth + 1);
    if (expr.depth >= QD_MAX_EXPR_DEPTH)
        return qd_fail("it would be rearranged more than %d times; convert in two steps", QD_MAX_EXPR_DEPTH);
    if (n_elements_of(&array) > 0) {
        QD_NEED(expr.inputs = qd_arena_copy(arena, expr.inputs, expr.n_inputs * sizeof *expr.inputs));
        QD_NEED(expr.numbers = qd_arena_copy(arena, expr.numbers, expr.n_numbers * sizeof *expr.numbers));
        QD_NEED(array.expr = qd_arena_copy(arena, &expr, sizeof expr));
    }
    *result = array;
    return QD_OK;
}

qd_status qd_expr_node(qd_arena *arena, qd_array form, qd_expr expr, qd_array *result) {
    qd_array array;
    QD_TRY(start_array(arena, &form, SIZE_MAX, 0, &array));
    return finish_array(arena, array, expr, result);
}

uint64_t qd_next_serial(void) {
    static uint64_t n_built;
    return ++n_built;
}

static qd_status require_bytes(qd_dtype dtype) {
    if (qd_dtype_bits(dtype) >= 8) return QD_OK;
    return qd_fail("its %s elements are not whole bytes, so they cannot be rearranged", qd_dtype_name(dtype));
}

qd_status qd_require_float_type(qd_dtype dtype) {
    if (qd_dtype_is_wide_float(dtype) || qd_dtype_is_f8(dtype)) return QD_OK;
    return qd_fail("it is %s, and only floats can be computed with", qd_dtype_name(dtype));
}

static qd_status check_view(const qd_view *view, uint64_t n_available, uint64_t n_wanted) {
    uint64_t n_picked = 1, last = view->offset, step;
    bool fits = true;
    for (size_t i = 0; fits && i < view->n_axes; i++)
        fits = qd_multiply(n_picked, view->counts[i], &n_picked) &&
               qd_multiply(qd_max(view->counts[i], 1) - 1, view->strides[i], &step) &&
               qd_add(last, step, &last);
    if (fits && n_picked == n_wanted && (n_wanted == 0 || last < n_available)) return QD_OK;
    return qd_fail("its shape is not the one that is to be cut; use the config that was saved with it");
}

qd_status qd_expr_view(qd_arena *arena, const qd_array *input, const qd_view *view, qd_array form,
                       qd_array *result) {
    QD_TRY(require_bytes(form.dtype));
    qd_array array, source = *input;
    form.store = input->store;
    QD_TRY(start_array(arena, &form, SIZE_MAX, 0, &array));
    QD_TRY(check_view(view, qd_array_bytes(input) / qd_value_bytes(form.dtype), n_elements_of(&array)));
    qd_view simple = *view;
    bool is_stored = n_elements_of(&array) == 0;
    if (!is_stored) QD_TRY(qd_simplify_view(arena, &source, &simple, &array, &is_stored));
    if (is_stored) {
        *result = array;
        return QD_OK;
    }
    uint64_t numbers[2 * QD_MAX_DIMS];
    memcpy(numbers, simple.counts, simple.n_axes * sizeof *numbers);
    memcpy(numbers + simple.n_axes, simple.strides, simple.n_axes * sizeof *numbers);
    qd_expr expr = {.op = QD_VIEW,
                    .n_inputs = 1,
                    .inputs = &source,
                    .numbers = numbers,
                    .n_numbers = 2 * simple.n_axes,
                    .offset = simple.offset};
    return finish_array(arena, array, expr, result);
}

qd_status qd_expr_spread(qd_arena *arena, const qd_array *input, qd_array form, qd_array *result) {
    qd_view view = qd_run_view(0, n_elements_of(&form));
    bool repeats = n_elements_of(input) == 1 && input->dtype == form.dtype;
    if (!repeats && qd_arranged_bytes(&form) != qd_array_bytes(input))
        return qd_fail("its size does not fit that of the tensor that it belongs to");
    view.strides[0] = !repeats;
    if (!qd_is_arranged(&form)) return qd_expr_view(arena, input, &view, form, result);
    /* An arrangement reads bytes, which need not have the array's shape. */
    form.store = input->store;
    QD_NEED(form.shape = qd_arena_copy(arena, form.shape, form.n_dims * sizeof *form.shape));
    uint64_t numbers[] = {qd_array_bytes(input), 1};
    qd_expr bytes = {.op = QD_VIEW, .n_inputs = 1, .inputs = input, .numbers = numbers, .n_numbers = 2};
    return finish_array(arena, form, bytes, result);
}

static qd_status check_axis(const qd_array *input, size_t axis) {
    QD_TRY(require_bytes(input->dtype));
    return axis < input->n_dims ? QD_OK : qd_fail("it has no axis %zu", axis);
}

qd_status qd_expr_slice(qd_arena *arena, const qd_array *input, size_t axis, uint64_t first, uint64_t count,
                        qd_array *result) {
    QD_TRY(check_axis(input, axis));
    if (!qd_within(first, count, input->shape[axis]))
        return qd_fail("its axis %zu is too short to cut", axis);
    qd_view view = {.n_axes = input->n_dims};
    for (uint64_t i = input->n_dims, stride = 1; i-- > 0; stride *= input->shape[i]) {
        view.counts[i] = i == axis ? count : input->shape[i];
        view.strides[i] = stride;
    }
    view.offset = first * view.strides[axis];
    qd_array form = {.dtype = input->dtype, .n_dims = input->n_dims, .shape = view.counts};
    return qd_expr_view(arena, input, &view, form, result);
}

/* Whether the shapes are equal, but perhaps on one axis. */
static bool have_one_shape(const qd_array *a, const qd_array *b, size_t free_axis) {
    bool is_same = a->n_dims == b->n_dims;
    for (size_t i = 0; is_same && i < a->n_dims; i++) is_same = i == free_axis || a->shape[i] == b->shape[i];
    return is_same;
}

qd_status qd_expr_concat(qd_arena *arena, const qd_array *inputs, size_t n_inputs, size_t axis,
                         qd_array *result) {
    QD_TRY(check_axis(inputs, axis));
    uint64_t *starts;
    QD_NEW(arena, starts, n_inputs + 1);
    for (size_t i = 0; i < n_inputs; i++)
        if (inputs[i].dtype != inputs->dtype || !have_one_shape(&inputs[i], inputs, axis) ||
            !qd_add(starts[i], inputs[i].shape[axis], &starts[i + 1]))
            return qd_fail("its pieces have different types or shapes, and cannot be joined");
    qd_array array;
    bool is_stored = false;
    QD_TRY(start_array(arena, inputs, axis, starts[n_inputs], &array));
    qd_expr expr = {.op = QD_CONCAT,
                    .n_inputs = (uint32_t)n_inputs,
                    .inputs = inputs,
                    .numbers = starts,
                    .n_numbers = n_inputs + 1,
                    .axis = (uint32_t)axis};
    QD_TRY(qd_simplify_concat(arena, &expr, &array, &is_stored));
    if (!is_stored) return finish_array(arena, array, expr, result);
    *result = array;
    return QD_OK;
}

qd_status qd_expr_fill(qd_arena *arena, qd_array form, float value, qd_array *result) {
    qd_array array;
    qd_expr expr = {.op = QD_FILL};
    QD_TRY(qd_require_float_type(form.dtype));
    QD_TRY(start_array(arena, &form, SIZE_MAX, 0, &array));
    qd_convert_values(&value, QD_F32, expr.filler, form.dtype, 1);
    return finish_array(arena, array, expr, result);
}

qd_status qd_expr_gather(qd_arena *arena, const qd_array *input, size_t axis, const uint64_t *indices,
                         uint64_t n_indices, qd_array *result) {
    QD_TRY(check_axis(input, axis));
    bool is_run = true;
    for (uint64_t i = 0; i < n_indices; i++) {
        if (indices[i] >= input->shape[axis]) return qd_fail("an index lies outside its axis %zu", axis);
        is_run &= indices[i] == indices[0] + i;
    }
    if (is_run) return qd_expr_slice(arena, input, axis, n_indices ? indices[0] : 0, n_indices, result);
    qd_array array;
    QD_TRY(start_array(arena, input, axis, n_indices, &array));
    qd_expr expr = {.op = QD_GATHER,
                    .n_inputs = 1,
                    .inputs = input,
                    .numbers = indices,
                    .n_numbers = n_indices,
                    .axis = (uint32_t)axis};
    return finish_array(arena, array, expr, result);
}

qd_status qd_expr_map(qd_arena *arena, const qd_array *input, qd_map map, qd_dtype dtype, qd_array *result) {
    qd_array array;
    QD_TRY(qd_require_float_type(input->dtype));
    QD_TRY(qd_require_float_type(dtype));
    QD_TRY(start_array(arena, input, SIZE_MAX, 0, &array));
    array.dtype = dtype;
    return finish_array(arena, array, (qd_expr){.op = QD_MAP, .n_inputs = 1, .inputs = input, .map = map},
                        result);
}

qd_status qd_expr_sum(qd_arena *arena, const qd_array *inputs, const float *weights, size_t n_inputs,
                      qd_array *result) {
    for (size_t i = 0; i < n_inputs; i++) {
        QD_TRY(qd_require_float_type(inputs[i].dtype));
        if (!have_one_shape(&inputs[i], inputs, SIZE_MAX))
            return qd_fail("its terms have different shapes, and cannot be added");
    }
    qd_array array;
    qd_expr expr = {.op = QD_SUM, .n_inputs = (uint32_t)n_inputs, .inputs = inputs};
    QD_NEED(expr.weights = qd_arena_copy(arena, weights, n_inputs * sizeof *weights));
    QD_TRY(start_array(arena, inputs, SIZE_MAX, 0, &array));
    array.dtype = QD_F32;
    return finish_array(arena, array, expr, result);
}

qd_status qd_expr_values(qd_arena *arena, const qd_tensor *tensor, qd_array *result) {
    qd_codec codec;
    QD_TRY(qd_tensor_codec(tensor, &codec));
    if (codec.scheme->is_plain) {
        *result = tensor->parts[0];
        return QD_OK;
    }
    qd_array array = {
        .dtype = QD_F32, .n_dims = tensor->n_dims, .shape = tensor->shape, .store = tensor->parts->store};
    qd_tensor coded = {
        .name = tensor->name, .dtype = tensor->dtype, .view = tensor->view, .scheme = tensor->scheme};
    qd_expr expr = {.op = QD_DECODE, .n_inputs = tensor->n_parts, .inputs = tensor->parts};
    QD_NEED(expr.coded = qd_arena_copy(arena, &coded, sizeof coded));
    return finish_array(arena, array, expr, result);
}
