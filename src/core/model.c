#include "model.h"

#include "arithmetic.h"
#include "stop.h"
#include "text.h"

#include <ctype.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const qd_spec qd_spec_none = {0};

enum { MAX_KERNEL_EXTENT = 32, MAX_KERNEL_AXES = 3, TENSORS_PER_STOP_CHECK = 1024, MAX_SHAPES_IN_TURN = 6 };

void qd_model_free(qd_model *model) {
    for (qd_model *input; (input = model->next_input) != NULL; free(input)) {
        model->next_input = input->next_input;
        input->next_input = NULL;
        qd_model_free(input);
    }
    free(model->tensors.items);
    free(model->replaced.items);
    free(model->dropped_names.items);
    free(model->files.items);
    free(model->spare_files.items);
    free(model->stores.items);
    free(model->notes.items);
    qd_arena_free(&model->arena);
    *model = (qd_model){0};
}

qd_status qd_model_add_input(qd_model *model, qd_model **input) {
    QD_NEED(*input = calloc(1, sizeof **input));
    (*input)->next_input = model->next_input;
    model->next_input = *input;
    return QD_OK;
}

qd_status qd_model_share_stores(qd_model *model, const qd_model *input) {
    for (size_t i = 0; i < input->stores.count; i++) QD_APPEND(model->stores, input->stores.items[i]);
    return QD_OK;
}

qd_status qd_model_add_store(qd_model *model, qd_store store, qd_store **added) {
    QD_NEED(store.path = qd_arena_string(&model->arena, store.path));
    QD_NEED(store.label = store.label ? qd_arena_string(&model->arena, store.label) : store.path);
    QD_NEED(*added = qd_arena_copy(&model->arena, &store, sizeof store));
    QD_APPEND(model->stores, *added);
    return QD_OK;
}

uint64_t qd_shape_elements(const uint64_t *shape, size_t n_dims) {
    uint64_t n_elements = 1;
    for (size_t i = 0; i < n_dims; i++) n_elements *= shape[i];
    return n_elements;
}

bool qd_is_stacked(const char *name, size_t n_dims) {
    const char *layers = strstr(name, "coder.layers.");
    return n_dims > 1 && layers && isalpha((unsigned char)layers[strlen("coder.layers.")]);
}

/* Kernel axes fold into the columns with the input channels; any other leading axes fold into the rows. */
qd_extent qd_default_view(const char *name, qd_dtype dtype, const uint64_t *shape, size_t n_dims) {
    if (n_dims < 2 || qd_dtype_bits(dtype) < 8) return (qd_extent){1, qd_shape_elements(shape, n_dims)};
    size_t first = n_dims - 1, n_row_axes = qd_is_stacked(name, n_dims) ? 2 : 1;
    while (first > n_row_axes && n_dims - first <= MAX_KERNEL_AXES && shape[first] <= MAX_KERNEL_EXTENT)
        first--;
    return (qd_extent){qd_shape_elements(shape, first), qd_shape_elements(shape + first, n_dims - first)};
}

qd_status qd_check_name(const char *name) {
    if (strlen(name) > QD_MAX_NAME_BYTES)
        return qd_fail("tensor '%.80s...': its name passes the limit of %d bytes; rename it", name,
                       QD_MAX_NAME_BYTES);
    if (!qd_is_utf8(name)) return qd_fail("tensor '%s': its name is not UTF-8; rename it", name);
    return QD_OK;
}

static qd_status check_new_name(const qd_model *model, const char *name) {
    /* Every parser and every translation of names comes by here. */
    if ((model->tensors.count + 1) % TENSORS_PER_STOP_CHECK == 0) QD_TRY(qd_check_stop());
    if (model->tensors.count >= QD_MAX_TENSORS)
        return qd_fail("it has more than %d tensors, the limit; convert it in parts", QD_MAX_TENSORS);
    return qd_check_name(name);
}

static qd_status check_shape(const qd_model *model, qd_dtype dtype, const uint64_t *shape, size_t n_dims) {
    if (n_dims > QD_MAX_DIMS)
        return qd_fail("it has %zu axes, and the limit is %d; reshape it", n_dims, QD_MAX_DIMS);
    /* Zero extents are passed over, so that no product of some of the axes can overflow either. */
    uint64_t bound = 1;
    for (size_t i = 0; i < n_dims; i++)
        if (!qd_multiply(bound, qd_max(shape[i], 1), &bound) || bound > QD_MAX_ELEMENTS)
            return qd_fail("its shape passes the limit of 2^48 elements; the file is probably damaged");
    uint64_t n_elements = qd_shape_elements(shape, n_dims);
    if (model->n_elements + n_elements > QD_MAX_ELEMENTS)
        return qd_fail("with it the checkpoint passes the limit of 2^48 elements; convert it in parts");
    if (n_elements * qd_dtype_bits(dtype) % 8 != 0)
        return qd_fail("its %s elements do not fill whole bytes; the file is damaged", qd_dtype_name(dtype));
    return QD_OK;
}

/* Experts repeat a few shapes by the thousand. */
static const uint64_t *keep_shape(qd_model *model, const uint64_t *shape, size_t n_dims) {
    for (size_t i = model->tensors.count;
         n_dims > 0 && i > 0 && model->tensors.count - i < MAX_SHAPES_IN_TURN; i--) {
        const qd_tensor *earlier = &model->tensors.items[i - 1];
        if (earlier->n_dims == n_dims && memcmp(earlier->shape, shape, n_dims * sizeof *shape) == 0)
            return earlier->shape;
    }
    return qd_arena_copy(&model->arena, shape, n_dims * sizeof *shape);
}

qd_status qd_model_add_tensor(qd_model *model, const char *name, qd_dtype dtype, const uint64_t *shape,
                              size_t n_dims, qd_tensor **added) {
    QD_TRY(check_new_name(model, name));
    QD_TRY_IN(check_shape(model, dtype, shape, n_dims), "tensor '%s'", name);
    qd_tensor tensor = {.dtype = dtype,
                        .n_dims = (uint32_t)n_dims,
                        .view = qd_default_view(name, dtype, shape, n_dims),
                        .scheme = &qd_spec_none,
                        .n_parts = 1,
                        .mean_row_error = NAN,
                        .tied_to = QD_UNTIED};
    QD_NEED(tensor.name = qd_arena_string(&model->arena, name));
    QD_NEED(tensor.shape = keep_shape(model, shape, n_dims));
    QD_NEW(&model->arena, tensor.parts, 1);
    tensor.parts[0] = (qd_array){.dtype = dtype, .n_dims = tensor.n_dims, .shape = tensor.shape};
    QD_APPEND(model->tensors, tensor);
    model->n_elements += qd_tensor_elements(&tensor);
    *added = &model->tensors.items[model->tensors.count - 1];
    return QD_OK;
}

qd_status qd_model_add_tied_name(qd_model *model, const char *name, size_t owner) {
    QD_TRY(check_new_name(model, name));
    qd_tensor tensor = model->tensors.items[owner];
    QD_NEED(tensor.name = qd_arena_string(&model->arena, name));
    tensor.tied_to = owner;
    QD_APPEND(model->tensors, tensor);
    return QD_OK;
}

qd_status qd_model_replace(qd_model *model, const bool *is_replaced) {
    size_t n_kept = 0, *kept_as; /* for each owner, the first of its names that is kept, plus one */
    QD_NEW(&model->arena, kept_as, model->tensors.count);
    model->n_elements = 0;
    for (size_t i = 0; i < model->tensors.count; i++) {
        qd_tensor tensor = model->tensors.items[i];
        /* An owner that stays may yet be filtered out, and its checksums with it. */
        bool needs_check = tensor.tied_to == QD_UNTIED || (tensor.checksums && !is_replaced[tensor.tied_to]);
        if (is_replaced[i] && needs_check) QD_APPEND(model->replaced, tensor);
        if (is_replaced[i]) continue;
        size_t *first = &kept_as[tensor.tied_to == QD_UNTIED ? i : tensor.tied_to];
        tensor.tied_to = *first ? *first - 1 : QD_UNTIED;
        model->tensors.items[n_kept++] = tensor;
        if (*first) continue;
        *first = n_kept;
        model->n_elements += qd_tensor_elements(&tensor);
    }
    model->tensors.count = n_kept;
    return QD_OK;
}

qd_status qd_model_drop(qd_model *model, const bool *is_dropped) {
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        if (is_dropped[i])
            QD_APPEND(model->dropped_names, tensor->former_name ? tensor->former_name : tensor->name);
    }
    size_t n_replaced = model->replaced.count;
    QD_TRY(qd_model_replace(model, is_dropped));
    model->replaced.count = n_replaced;
    return QD_OK;
}

qd_status qd_model_substitute(qd_model *model, qd_tensor *tensor, qd_tensor edited) {
    edited.tied_to = tensor->tied_to;
    const qd_tensor *owner = tensor->tied_to == QD_UNTIED ? tensor : &model->tensors.items[tensor->tied_to];
    /* An owner that has lost its checksums is among the replaced already. */
    if (tensor->checksums && owner->checksums) QD_APPEND(model->replaced, *tensor);
    if (owner == tensor) model->n_elements += qd_tensor_elements(&edited) - qd_tensor_elements(tensor);
    *tensor = edited;
    return QD_OK;
}

bool qd_is_inner_path(const char *path) {
    for (;;) {
        size_t length = strcspn(path, "/");
        if (length <= 2 && strspn(path, ".") >= length) return false;
        if (!path[length]) return true;
        path += length + 1;
    }
}

bool qd_may_escape(const char *name) {
    static const char *const globs[] = {"[/\\\\]*", "[A-Za-z]:[/\\\\.]*", "..[/\\\\]*", "*[/\\\\]..[/\\\\]*",
                                        NULL};
    return qd_matches_any(name, globs);
}

qd_status qd_model_add_file(qd_model *model, qd_side_file file) {
    if (model->files.count >= QD_MAX_SIDE_FILES)
        return qd_fail("it has more than %d side files, the limit; move the others away", QD_MAX_SIDE_FILES);
    if (!qd_is_inner_path(file.name))
        return qd_fail("the path '%s' leaves the checkpoint's folder; do not trust this file", file.name);
    if (!qd_is_utf8(file.name)) return qd_fail("the name of '%s' is not UTF-8; rename that file", file.name);
    QD_NEED(file.name = qd_arena_string(&model->arena, file.name));
    QD_APPEND(model->files, file);
    return QD_OK;
}

const qd_side_file *qd_model_find_file(const qd_model *model, const char *name) {
    for (size_t i = 0; i < model->files.count; i++)
        if (strcmp(model->files.items[i].name, name) == 0) return &model->files.items[i];
    return NULL;
}

bool qd_is_form_file(const qd_side_file *file) {
    return qd_starts_with(file->name, QD_FORM_PREFIX);
}

qd_status qd_model_note(qd_model *model, const char *format, ...) {
    char text[QD_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    const char *note = qd_arena_string(&model->arena, text);
    QD_NEED(note);
    QD_APPEND(model->notes, note);
    return QD_OK;
}

uint64_t qd_array_bytes(const qd_array *array) {
    return qd_dtype_bytes(array->dtype, qd_shape_elements(array->shape, array->n_dims));
}

bool qd_is_arranged(const qd_array *array) {
    qd_arrangement how = array->arrangement;
    return how.flipped_bits || how.pads_rows || how.packs_rows;
}

uint64_t qd_arranged_bytes(const qd_array *array) {
    uint64_t n_bytes = qd_array_bytes(array);
    if (n_bytes == 0 || !qd_is_arranged(array)) return n_bytes;
    uint64_t n_rows = array->shape[0], row_bytes = n_bytes / n_rows;
    if (array->arrangement.packs_rows)
        return qd_ceil_div(n_rows, QD_PACKED_ROWS) * row_bytes * sizeof(uint32_t);
    return array->arrangement.pads_rows ? n_rows * qd_round_up(row_bytes, sizeof(uint32_t)) : n_bytes;
}

uint64_t qd_tensor_bytes(const qd_tensor *tensor) {
    uint64_t n_bytes = 0;
    for (size_t i = 0; tensor->tied_to == QD_UNTIED && i < tensor->n_parts; i++)
        n_bytes += qd_array_bytes(&tensor->parts[i]);
    return n_bytes;
}
