#include "tensors.h"

#include "arithmetic.h"
#include "fp4.h"
#include "stored.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static qd_status start_tensor(qd_arena *arena, const qd_tensor *input, const uint64_t *shape, size_t n_dims,
                              qd_tensor *tensor) {
    *tensor = *input;
    tensor->checksums = NULL;
    tensor->tied_to = QD_UNTIED;
    bool has_same_shape = n_dims == input->n_dims && memcmp(shape, input->shape, n_dims * sizeof *shape) == 0;
    if (has_same_shape) return QD_OK;
    tensor->n_dims = (uint32_t)n_dims;
    QD_NEED(tensor->shape = qd_arena_copy(arena, shape, n_dims * sizeof *shape));
    tensor->view = qd_default_view(input->name, input->dtype, shape, n_dims);
    return QD_OK;
}

/* What an archive recorded of a tensor does not hold for other values. */
static void forget_origin(qd_tensor *tensor) {
    tensor->rel_error = 0;
    tensor->mean_row_error = NAN;
    tensor->reason = NULL;
}

qd_status qd_tensor_of_values(qd_arena *arena, const qd_tensor *model, const qd_array *values,
                              qd_tensor *result) {
    qd_tensor tensor;
    QD_TRY(start_tensor(arena, model, values->shape, values->n_dims, &tensor));
    bool is_cast = model->n_parts == 1 && model->parts->dtype == values->dtype;
    tensor.scheme = values->dtype == model->dtype ? &qd_spec_none : is_cast ? model->scheme : &qd_spec_f32;
    tensor.n_parts = 1;
    if (!is_cast) forget_origin(&tensor);
    QD_NEED(tensor.parts = qd_arena_copy(arena, values, sizeof *values));
    *result = tensor;
    return QD_OK;
}

/* Each of the view's rows as `width` consecutive elements. */
static qd_status widen_view(const qd_view *rows, uint64_t width, qd_view *view) {
    *view = *rows;
    bool fits = rows->n_axes < QD_MAX_DIMS && qd_multiply(rows->offset, width, &view->offset);
    for (size_t i = 0; fits && i < rows->n_axes; i++)
        fits = qd_multiply(rows->strides[i], width, &view->strides[i]);
    if (!fits)
        return qd_fail("its shape is not the one that is to be cut; use the config that was saved with it");
    view->counts[view->n_axes] = width;
    view->strides[view->n_axes++] = 1;
    return QD_OK;
}

/* The rows of a part that hold the view's rows, if no other row shares them. */
static bool find_part_rows(const qd_part_layout *part, const qd_view *rows, uint64_t n_rows, qd_view *found) {
    uint64_t per = part->per.n_rows;
    if (per == 1) *found = *rows;
    if (per <= 1 || part->is_common) return per == 1 && !part->is_common;
    *found = qd_run_view(rows->offset / per, n_rows / per);
    return rows->n_axes == 1 && rows->strides[0] == 1 && rows->offset % per == 0 && n_rows % per == 0;
}

static qd_status pick_codes(qd_arena *arena, const qd_tensor *input, const qd_view *rows, qd_tensor *tensor,
                            bool *is_done) {
    qd_codec from, to;
    qd_view part_rows[QD_MAX_PARTS];
    QD_TRY(qd_tensor_codec(input, &from));
    *is_done = !from.scheme->is_plain && tensor->n_dims >= 2 && input->view.n_cols == tensor->view.n_cols &&
               tensor->view.n_cols == tensor->shape[tensor->n_dims - 1] &&
               qd_tensor_codec(tensor, &to) == QD_OK && to.n_parts == from.n_parts &&
               (from.cell.n_rows == 1 || !from.scheme->needs_peak);
    for (size_t i = 0; *is_done && i < from.n_parts; i++)
        *is_done = find_part_rows(&from.parts[i], rows, tensor->view.n_rows, &part_rows[i]) &&
                   to.parts[i].per.n_rows == from.parts[i].per.n_rows;
    if (!*is_done) return QD_OK;
    QD_TRY(qd_tensor_set_codec(tensor, &to, arena));
    for (size_t i = 0; i < from.n_parts; i++) {
        qd_view view;
        QD_TRY(widen_view(&part_rows[i], from.parts[i].extent.n_cols, &view));
        QD_TRY(qd_expr_view(arena, &input->parts[i], &view, tensor->parts[i], &tensor->parts[i]));
    }
    return QD_OK;
}

qd_status qd_tensor_pick_rows(qd_arena *arena, const qd_tensor *input, const qd_view *rows,
                              const uint64_t *shape, size_t n_dims, qd_tensor *result) {
    qd_tensor tensor;
    bool is_done;
    QD_TRY(start_tensor(arena, input, shape, n_dims, &tensor));
    QD_TRY(pick_codes(arena, input, rows, &tensor, &is_done));
    if (is_done) {
        *result = tensor;
        return QD_OK;
    }
    qd_array values;
    qd_view view;
    QD_TRY(qd_expr_values(arena, input, &values));
    QD_TRY(widen_view(rows, input->n_dims >= 2 ? input->shape[input->n_dims - 1] : 1, &view));
    qd_array form = {.dtype = values.dtype, .n_dims = (uint32_t)n_dims, .shape = shape};
    QD_TRY(qd_expr_view(arena, &values, &view, form, &values));
    return qd_tensor_of_values(arena, input, &values, result);
}

static uint64_t count_rows(const qd_tensor *tensor) {
    return qd_shape_elements(tensor->shape, tensor->n_dims > 1 ? tensor->n_dims - 1 : tensor->n_dims);
}

qd_status qd_tensor_reshape(qd_arena *arena, const qd_tensor *input, const uint64_t *shape, size_t n_dims,
                            qd_tensor *result) {
    qd_view rows = qd_run_view(0, count_rows(input));
    if (n_dims != input->n_dims || memcmp(shape, input->shape, n_dims * sizeof *shape) != 0)
        return qd_tensor_pick_rows(arena, input, &rows, shape, n_dims, result);
    *result = *input;
    return QD_OK;
}

qd_status qd_tensor_take_entry(qd_arena *arena, const qd_tensor *input, uint64_t index, qd_tensor *result) {
    if (input->n_dims < 2 || index >= input->shape[0])
        return qd_fail("it has no entry %" PRIu64 "; use the config that was saved with these weights",
                       index);
    uint64_t n_rows = count_rows(input) / input->shape[0];
    qd_view rows = qd_run_view(index * n_rows, n_rows);
    return qd_tensor_pick_rows(arena, input, &rows, input->shape + 1, input->n_dims - 1, result);
}

/* Whether no rows of two inputs would have to share a scale. */
static bool can_join_codes(const qd_tensor *inputs, size_t n_inputs, const qd_codec *codec) {
    bool can = !codec->scheme->is_plain && (codec->cell.n_rows == 1 || !codec->scheme->needs_peak);
    for (size_t i = 0; can && i < n_inputs; i++) {
        can = qd_same_spec(inputs[i].scheme, &codec->spec) && inputs[i].dtype == inputs->dtype &&
              inputs[i].view.n_cols == codec->matrix.view.n_cols && inputs[i].n_parts == codec->n_parts;
        for (const qd_part_layout *part = codec->parts; can && part < codec->parts + codec->n_parts; part++)
            can = !part->is_common && part->per.n_rows > 0 && inputs[i].view.n_rows % part->per.n_rows == 0;
    }
    return can;
}

static qd_status join_codes(qd_arena *arena, const qd_tensor *inputs, size_t n_inputs, const qd_codec *codec,
                            qd_array *pieces, qd_tensor *tensor) {
    QD_TRY(qd_tensor_set_codec(tensor, codec, arena));
    for (size_t part = 0; part < codec->n_parts; part++) {
        for (size_t i = 0; i < n_inputs; i++) pieces[i] = inputs[i].parts[part];
        QD_TRY(qd_expr_concat(arena, pieces, n_inputs, 0, pieces));
        QD_TRY(qd_expr_spread(arena, pieces, tensor->parts[part], &tensor->parts[part]));
    }
    return QD_OK;
}

static qd_status join_values(qd_arena *arena, const qd_tensor *inputs, size_t n_inputs, qd_array *pieces,
                             qd_tensor *result) {
    bool is_mixed = false;
    for (size_t i = 0; i < n_inputs; i++) {
        QD_TRY(qd_expr_values(arena, &inputs[i], &pieces[i]));
        is_mixed |= pieces[i].dtype != pieces->dtype;
    }
    for (size_t i = 0; is_mixed && i < n_inputs; i++)
        QD_TRY(qd_expr_map(arena, &pieces[i], (qd_map){.scale = 1}, QD_F32, &pieces[i]));
    QD_TRY(qd_expr_concat(arena, pieces, n_inputs, 0, pieces));
    return qd_tensor_of_values(arena, inputs, pieces, result);
}

qd_status qd_tensor_join_rows(qd_arena *arena, const qd_tensor *inputs, size_t n_inputs, qd_tensor *result) {
    qd_tensor tensor = *inputs;
    if (n_inputs > 1) {
        uint64_t shape[QD_MAX_DIMS];
        memcpy(shape, inputs->shape, inputs->n_dims * sizeof *shape);
        for (size_t i = 1; i < n_inputs; i++) shape[0] += inputs[i].shape[0];
        QD_TRY(start_tensor(arena, inputs, shape, inputs->n_dims, &tensor));
        qd_array *pieces = calloc(n_inputs, sizeof *pieces);
        QD_NEED(pieces);
        qd_codec codec;
        qd_status status =
            qd_tensor_codec(&tensor, &codec) == QD_OK && can_join_codes(inputs, n_inputs, &codec)
                ? join_codes(arena, inputs, n_inputs, &codec, pieces, &tensor)
                : join_values(arena, inputs, n_inputs, pieces, &tensor);
        free(pieces);
        QD_TRY(status);
    }
    *result = tensor;
    return QD_OK;
}

qd_status qd_transpose_stack(qd_arena *arena, const qd_array *input, qd_dtype dtype, qd_extent matrix,
                             qd_array *result) {
    uint64_t area = matrix.n_rows * matrix.n_cols;
    qd_view view = {.n_axes = 3,
                    .counts = {qd_array_bytes(input) / qd_max(1, qd_dtype_bytes(dtype, area)), matrix.n_cols,
                               matrix.n_rows},
                    .strides = {area, 1, matrix.n_cols}};
    return qd_expr_view(arena, input, &view, (qd_array){.dtype = dtype, .n_dims = 3, .shape = view.counts},
                        result);
}

static qd_status transpose_codes(qd_arena *arena, const qd_tensor *input, const qd_codec *from,
                                 qd_tensor *tensor) {
    uint64_t n_rows = input->shape[input->n_dims - 2];
    qd_codec to;
    tensor->scheme = from->scheme->transposed;
    tensor->view = (qd_extent){qd_shape_elements(tensor->shape, tensor->n_dims - 1), n_rows};
    QD_TRY(qd_tensor_codec(tensor, &to));
    QD_TRY(qd_tensor_set_codec(tensor, &to, arena));
    for (size_t i = 0; i < from->n_parts; i++) {
        const qd_part_layout *part = &from->parts[i];
        qd_array swapped;
        if (i + 1 == from->n_parts && qd_without_factors(tensor->scheme)) {
            qd_view factors = {.n_axes = 2,
                               .counts = {input->view.n_rows / qd_max(n_rows, 1), input->view.n_cols},
                               .strides = {n_rows, 0}};
            return qd_expr_view(arena, &input->parts[i], &factors, tensor->parts[i], &tensor->parts[i]);
        }
        QD_TRY(qd_transpose_stack(arena, &input->parts[i], part->dtype,
                                  (qd_extent){n_rows / part->per.n_rows, part->extent.n_cols}, &swapped));
        QD_TRY(qd_expr_spread(arena, &swapped, tensor->parts[i], &tensor->parts[i]));
    }
    return QD_OK;
}

qd_status qd_tensor_transpose(qd_arena *arena, const qd_tensor *input, qd_tensor *result) {
    size_t n_dims = input->n_dims;
    if (n_dims < 2) return qd_fail("it is not a matrix, so it cannot be transposed");
    qd_extent matrix = {input->shape[n_dims - 2], input->shape[n_dims - 1]};
    uint64_t shape[QD_MAX_DIMS];
    memcpy(shape, input->shape, n_dims * sizeof *shape);
    shape[n_dims - 2] = matrix.n_cols;
    shape[n_dims - 1] = matrix.n_rows;
    qd_codec from;
    QD_TRY(qd_tensor_codec(input, &from));
    if (from.scheme->transposed) {
        qd_tensor tensor;
        QD_TRY(start_tensor(arena, input, shape, n_dims, &tensor));
        QD_TRY(transpose_codes(arena, input, &from, &tensor));
        *result = tensor;
        return QD_OK;
    }
    qd_array values;
    QD_TRY(qd_expr_values(arena, input, &values));
    QD_TRY(qd_transpose_stack(arena, &values, values.dtype, matrix, &values));
    qd_array form = {.dtype = values.dtype, .n_dims = (uint32_t)n_dims, .shape = shape};
    QD_TRY(qd_expr_spread(arena, &values, form, &values));
    return qd_tensor_of_values(arena, input, &values, result);
}

qd_status qd_tensor_map(qd_arena *arena, const qd_tensor *input, qd_map map, qd_tensor *result) {
    qd_array values;
    QD_TRY(qd_expr_values(arena, input, &values));
    QD_TRY(qd_expr_map(arena, &values, map, QD_F32, &values));
    return qd_tensor_of_values(arena, input, &values, result);
}

static qd_status pad_axis(qd_arena *arena, qd_array *values, size_t axis, uint64_t length, float value) {
    uint64_t shape[2];
    memcpy(shape, values->shape, values->n_dims * sizeof *shape);
    shape[axis] = length - shape[axis];
    qd_array pieces[] = {
        *values, {.dtype = values->dtype, .n_dims = values->n_dims, .shape = shape, .store = values->store}};
    QD_TRY(qd_expr_fill(arena, pieces[1], value, &pieces[1]));
    return qd_expr_concat(arena, pieces, QD_COUNT(pieces), axis, values);
}

qd_status qd_tensor_pad(qd_arena *arena, const qd_tensor *input, qd_extent extent, float value,
                        qd_tensor *result) {
    qd_array values;
    QD_TRY(qd_expr_values(arena, input, &values));
    QD_TRY(pad_axis(arena, &values, values.n_dims - 1, extent.n_cols, value));
    if (values.n_dims == 2) QD_TRY(pad_axis(arena, &values, 0, extent.n_rows, value));
    QD_TRY(qd_tensor_of_values(arena, input, &values, result));
    forget_origin(result);
    return QD_OK;
}

static bool computes(const qd_array *array) {
    const qd_expr *expr = array->expr;
    if (!expr || expr->op == QD_FILL) return false;
    bool is_moved = expr->op == QD_VIEW || expr->op == QD_CONCAT || expr->op == QD_GATHER;
    return !is_moved || computes(expr->inputs);
}

bool qd_is_computed(const qd_tensor *tensor) {
    return qd_scheme_of(tensor->scheme) == &qd_scheme_f32 && computes(tensor->parts);
}
