/* A form gives an order as a function from each new row to an old one. Listing it for all rows tells which
 * few strided views say the same, so the tensor is still read in long runs and packed codes stay packed. The
 * same list, read backwards, undoes the form. A family therefore states each form once. */
#include "forms.h"

#include "arithmetic.h"
#include "picks.h"
#include "settings.h"
#include "tensors.h"

#include <stdlib.h>
#include <string.h>

#define UNSET UINT64_MAX
#define MISFIT                                                                                               \
    "the settings do not divide it into its parts; use the config that was saved with these weights"

enum { MAX_ORDERED = 1 << 24 };

static uint64_t pair_halves(const qd_settings *settings, uint64_t i) {
    uint64_t in_head = i % qd_count_of(settings, QD_HEAD_DIM), n_turned = qd_count_of(settings, QD_ROTARY);
    return in_head < n_turned ? i - in_head + in_head % 2 * (n_turned / 2) + in_head / 2 : i;
}

const qd_form qd_paired_halves = {.rows = pair_halves};
const qd_form qd_plus_one = {.map = {.scale = 1, .shift = 1}};
const qd_form qd_transposed = {.transposes = true};

static qd_form form_of(qd_use use) {
    qd_form form = use.row->form ? *use.row->form : (qd_form){0};
    if (form.factor) form.map.scale = (float)use.settings->values[form.factor];
    return use.parameter == QD_PARAMETER_BIAS ? (qd_form){.rows = form.rows, .drops_rows = form.drops_rows}
                                              : form;
}

bool qd_is_plain_row(const qd_tensor_row *row) {
    return !row->form && !row->shape[0] && !row->is_stacked && qd_count_roles(row) == 1;
}

size_t qd_count_continued(const qd_tensor_row *row) {
    size_t count = 1;
    while (row[count - 1].is_continued) count++;
    return count;
}

size_t qd_count_stacked(qd_use use) {
    return use.row->is_stacked ? qd_count_of(use.settings, QD_N_EXPERTS) : 1;
}

static qd_shape shape_of(const qd_settings *settings, const qd_setting_id *axes) {
    qd_shape shape = {0};
    for (; shape.n_dims < QD_MAX_AXES && axes[shape.n_dims]; shape.n_dims++)
        shape.axes[shape.n_dims] = qd_count_of(settings, axes[shape.n_dims]);
    return shape;
}

static qd_shape swap_last_axes(qd_shape shape) {
    uint64_t *last = &shape.axes[shape.n_dims - 1], n_cols = *last;
    last[0] = last[-1];
    last[-1] = n_cols;
    return shape;
}

static uint64_t elements_of(qd_shape shape) {
    return qd_shape_elements(shape.axes, shape.n_dims);
}

static qd_shape plain_shape(qd_use use, size_t index) {
    qd_shape shape = shape_of(use.settings, qd_weight_for(use.settings, qd_role_in(use.row, index))->shape);
    if (use.parameter == QD_PARAMETER_BIAS) shape.n_dims = 1;
    return shape;
}

static qd_shape joined_shape(qd_use use) {
    qd_shape shape = plain_shape(use, 0);
    for (size_t i = 1; i < qd_count_roles(use.row); i++) shape.axes[0] += plain_shape(use, i).axes[0];
    return shape;
}

static uint64_t row_length(qd_use use) {
    qd_shape shape = plain_shape(use, 0);
    return shape.n_dims > 1 ? shape.axes[shape.n_dims - 1] : 1;
}

/* So many plain rows, as a matrix or a vector. */
static qd_shape shape_of_rows(qd_use use, uint64_t n_rows) {
    return (qd_shape){.n_dims = plain_shape(use, 0).n_dims > 1 ? 2 : 1, .axes = {n_rows, row_length(use)}};
}

qd_shape qd_shape_in_dialect(qd_use use) {
    if (!use.row->shape[0])
        return form_of(use).transposes ? swap_last_axes(joined_shape(use)) : joined_shape(use);
    qd_shape shape = shape_of(use.settings, use.row->shape);
    if (use.parameter != QD_PARAMETER_BIAS) return shape;
    use.parameter = QD_PARAMETER_WEIGHT;
    return (qd_shape){.n_dims = 1, .axes = {elements_of(shape) / row_length(use)}};
}

static uint64_t count_rows(qd_use use) {
    return elements_of(qd_shape_in_dialect(use)) / row_length(use);
}

/* The caller frees the list. */
static qd_status start_list(uint64_t count, uint64_t **list) {
    if (count > MAX_ORDERED)
        return qd_fail("it has over %d rows or columns to reorder; convert it with --to hf", MAX_ORDERED);
    QD_NEED(*list = malloc((count + 1) * sizeof **list));
    memset(*list, 0xFF, count * sizeof **list);
    return QD_OK;
}

static qd_status find_order(const qd_settings *settings, qd_order *order, uint64_t count, qd_picks *picks) {
    uint64_t *list;
    QD_TRY(start_list(count, &list));
    for (uint64_t i = 0; i < count; i++) list[i] = order(settings, i);
    qd_status status = qd_find_picks(list, count, picks);
    free(list);
    return status;
}

/* Notes, for each of `n_old` rows or columns that the order takes, that it is now number `first` + i. */
static qd_status invert_order(const qd_settings *settings, qd_order *order, uint64_t first, uint64_t count,
                              uint64_t *places, uint64_t n_old) {
    for (uint64_t i = 0; i < count; i++) {
        uint64_t old = order ? order(settings, i) : i;
        if (old >= n_old) return qd_fail(MISFIT);
        places[old] = first + i;
    }
    return QD_OK;
}

static qd_status reshape(qd_arena *arena, qd_shape shape, qd_tensor *tensor) {
    return qd_tensor_reshape(arena, tensor, shape.axes, shape.n_dims, tensor);
}

static qd_status order_columns(qd_arena *arena, qd_use use, bool undoes, qd_tensor *tensor) {
    qd_order *order = form_of(use).columns;
    uint64_t n_cols = row_length(use), *places = NULL;
    qd_picks picks = {0};
    qd_status status = undoes ? start_list(n_cols, &places) : find_order(use.settings, order, n_cols, &picks);
    if (undoes && status == QD_OK) status = invert_order(use.settings, order, 0, n_cols, places, n_cols);
    if (undoes && status == QD_OK) status = qd_find_picks(places, n_cols, &picks);
    if (status == QD_OK) status = qd_tensor_take_columns(arena, tensor, &picks, tensor);
    free(places);
    free(picks.items);
    return status;
}

static qd_status order_rows(qd_arena *arena, qd_use use, qd_tensor *tensor) {
    qd_picks picks = {0};
    qd_status status = find_order(use.settings, form_of(use).rows, count_rows(use), &picks);
    if (status == QD_OK) status = qd_tensor_take_rows(arena, tensor, &picks, tensor);
    free(picks.items);
    return status;
}

/* The low half of each. */
static qd_status narrow_integers(qd_arena *arena, qd_tensor *tensor) {
    if (tensor->dtype == QD_I32) return QD_OK;
    if (tensor->dtype != QD_I64)
        return qd_fail("it must hold integers of 32 or 64 bits; give the model as it was saved");
    qd_view halves = {.n_axes = 1, .counts = {qd_tensor_elements(tensor)}, .strides = {2}};
    qd_array values;
    QD_TRY(qd_expr_values(arena, tensor, &values));
    qd_array narrow = values;
    narrow.dtype = tensor->dtype = QD_I32;
    QD_TRY(qd_expr_view(arena, &values, &halves, narrow, &narrow));
    return qd_tensor_of_values(arena, tensor, &narrow, tensor);
}

qd_status qd_give_form(qd_arena *arena, qd_use use, const qd_tensor *weights, qd_tensor *result) {
    qd_form form = form_of(use);
    qd_shape shape = qd_shape_in_dialect(use);
    QD_TRY(qd_tensor_join_rows(arena, weights, qd_count_roles(use.row), result));
    if (form.narrows_integers) QD_TRY(narrow_integers(arena, result));
    if (form.rows) QD_TRY(order_rows(arena, use, result));
    if (form.columns) QD_TRY(order_columns(arena, use, false, result));
    QD_TRY(reshape(arena, form.transposes ? swap_last_axes(shape) : shape, result));
    if (form.transposes) QD_TRY(qd_tensor_transpose(arena, result, result));
    return form.map.scale != 0 ? qd_tensor_map(arena, result, form.map, result) : QD_OK;
}

static qd_status undo_map(qd_arena *arena, qd_map map, qd_tensor *tensor) {
    QD_TRY(qd_tensor_map(arena, tensor, (qd_map){.scale = 1 / map.scale, .shift = -map.shift / map.scale},
                         tensor));
    return map.function == QD_EXP
               ? qd_tensor_map(arena, tensor, (qd_map){.function = QD_LOG, .scale = 1}, tensor)
               : QD_OK;
}

/* A stack is transposed whole, since codes that run down its columns cannot be cut before that. */
static qd_status undo_last_steps(qd_arena *arena, qd_form form, qd_tensor *tensor) {
    if (form.map.scale != 0) QD_TRY(undo_map(arena, form.map, tensor));
    return form.transposes ? qd_tensor_transpose(arena, tensor, tensor) : QD_OK;
}

/* Where each role's rows lie among those of the dialect's tensors. A dropped row lies just after them all. */
static qd_status find_roles(qd_use use, uint64_t *places, uint64_t n_places, qd_picks *picks) {
    uint64_t n_rows = 0;
    qd_use part = use;
    for (size_t i = 0; i < qd_count_continued(use.row); i++, part.row++) {
        QD_TRY(invert_order(use.settings, form_of(part).rows, n_rows, count_rows(part), places, n_places));
        n_rows += count_rows(part);
    }
    for (uint64_t i = 0; i < n_places; i++) {
        if (places[i] == UNSET && !form_of(use).drops_rows) return qd_fail(MISFIT);
        if (places[i] == UNSET) places[i] = n_rows;
    }
    for (size_t i = 0; i < qd_count_roles(use.row); i++) {
        uint64_t count = elements_of(plain_shape(use, i)) / row_length(use);
        QD_TRY(qd_find_picks(places, count, &picks[i]));
        places += count;
    }
    return QD_OK;
}

static qd_status undo_first_steps(qd_arena *arena, qd_use use, const qd_picks *picks,
                                  const qd_tensor *tensors, size_t expert, qd_tensor *weights) {
    qd_tensor parts[QD_MAX_CONTINUED], joined;
    qd_use part = use;
    size_t n_parts = qd_count_continued(use.row);
    for (size_t i = 0; i < n_parts; i++, part.row++) {
        parts[i] = tensors[i];
        if (use.row->is_stacked) QD_TRY(qd_tensor_take_entry(arena, &parts[i], expert, &parts[i]));
        QD_TRY(reshape(arena, shape_of_rows(part, count_rows(part)), &parts[i]));
        if (form_of(part).columns) QD_TRY(order_columns(arena, part, true, &parts[i]));
    }
    QD_TRY(qd_tensor_join_rows(arena, parts, n_parts, &joined));
    if (form_of(use).drops_rows) {
        qd_extent longer = {joined.shape[0] + 1, joined.n_dims == 1 ? joined.shape[0] + 1 : joined.shape[1]};
        QD_TRY(qd_tensor_pad(arena, &joined, longer, 0, &joined));
    }
    for (size_t i = 0; i < qd_count_roles(use.row); i++) {
        weights[i] = joined;
        if (picks[i].count) QD_TRY(qd_tensor_take_rows(arena, &joined, &picks[i], &weights[i]));
        QD_TRY(reshape(arena, plain_shape(use, i), &weights[i]));
    }
    return QD_OK;
}

qd_status qd_undo_form(qd_arena *arena, qd_use use, const qd_tensor *tensors, qd_tensor *weights) {
    size_t n_parts = qd_count_continued(use.row), n_roles = qd_count_roles(use.row);
    qd_tensor parts[QD_MAX_CONTINUED];
    qd_use part = use;
    for (size_t i = 0; i < n_parts; i++, part.row++) {
        parts[i] = tensors[i];
        QD_TRY(undo_last_steps(arena, form_of(part), &parts[i]));
    }
    uint64_t n_places = elements_of(joined_shape(use)) / row_length(use), *places = NULL;
    qd_picks picks[QD_MAX_FUSED_ROLES] = {0};
    qd_status status = QD_OK;
    if (n_parts > 1 || n_roles > 1 || form_of(use).rows) status = start_list(n_places, &places);
    if (places) status = find_roles(use, places, n_places, picks);
    for (size_t i = 0; status == QD_OK && i < qd_count_stacked(use); i++)
        status = undo_first_steps(arena, use, picks, parts, i, weights + i * n_roles);
    for (size_t i = 0; i < n_roles; i++) free(picks[i].items);
    free(places);
    return status;
}
