/* The tensors are sorted by kind. Each kind becomes one tensor of a second model, whose parts have one more
 * axis, and HDF5 lays that model out. A member's parts then lie at its row of those. The dataset `index` is
 * JSON that gives each name its stack and row. */
#include "stacks.h"

#include "arithmetic.h"
#include "json_text.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    uint32_t stack, row;
} place;

typedef struct {
    qd_model *model;
    qd_model shown;     /* to HDF5; what it points to lives in the arena of `model` */
    qd_tensor **sorted; /* the tensors that own their data */
    size_t n_sorted;
    place *places; /* for each of the model's tensors */
    qd_text index;
} stacker;

static int compare_kinds(const qd_tensor *a, const qd_tensor *b) {
    if (a->dtype != b->dtype) return a->dtype < b->dtype ? -1 : 1;
    if (a->n_dims != b->n_dims) return a->n_dims < b->n_dims ? -1 : 1;
    int order = a->n_dims ? memcmp(a->shape, b->shape, a->n_dims * sizeof *a->shape) : 0;
    if (order == 0) order = memcmp(&a->view, &b->view, sizeof a->view);
    if (order != 0 || a->scheme == b->scheme) return order;
    return memcmp((const char *)a->scheme, (const char *)b->scheme, sizeof *a->scheme);
}

/* Rows keep the model's order, in which ranks write and read them. */
static int compare_tensors(const void *left, const void *right) {
    const qd_tensor *a = *(qd_tensor *const *)left, *b = *(qd_tensor *const *)right;
    int order = compare_kinds(a, b);
    return order ? order : (a > b) - (a < b);
}

/* Packed elements are rows of bytes, and a part with no axis to spare is flattened. */
static qd_status stack_part(qd_arena *arena, const qd_array *part, uint64_t n_rows, qd_array *stacked) {
    bool is_packed = qd_dtype_bits(part->dtype) < 8, is_flat = is_packed || part->n_dims == QD_MAX_DIMS;
    uint64_t *shape;
    *stacked =
        (qd_array){.dtype = is_packed ? QD_U8 : part->dtype, .n_dims = 1 + (is_flat ? 1 : part->n_dims)};
    QD_NEW(arena, shape, stacked->n_dims);
    shape[0] = n_rows;
    for (size_t i = 1; i < stacked->n_dims; i++)
        shape[i] = is_flat ? qd_array_bytes(part) / qd_dtype_bytes(stacked->dtype, 1) : part->shape[i - 1];
    stacked->shape = shape;
    return QD_OK;
}

static qd_status add_stack(stacker *s, qd_tensor *const *members, size_t n_members) {
    qd_arena *arena = &s->model->arena;
    qd_tensor stack = *members[0];
    size_t number = s->shown.tensors.count;
    QD_NEED(stack.name = qd_arena_format(arena, "stacks/%zu", number));
    QD_NEW(arena, stack.parts, stack.n_parts);
    for (size_t i = 0; i < stack.n_parts; i++)
        QD_TRY(stack_part(arena, &members[0]->parts[i], n_members, &stack.parts[i]));
    for (size_t row = 0; row < n_members; row++)
        s->places[members[row] - s->model->tensors.items] = (place){(uint32_t)number, (uint32_t)row};
    QD_APPEND(s->shown.tensors, stack);
    return QD_OK;
}

static qd_status add_stacks(stacker *s) {
    qd_tensor *tensors = s->model->tensors.items;
    for (size_t i = 0; i < s->model->tensors.count; i++)
        if (tensors[i].tied_to == QD_UNTIED) s->sorted[s->n_sorted++] = &tensors[i];
    qsort(s->sorted, s->n_sorted, sizeof *s->sorted, compare_tensors);
    for (size_t first = 0, end = 0; first < s->n_sorted; first = end) {
        while (end < s->n_sorted && compare_kinds(s->sorted[first], s->sorted[end]) == 0) end++;
        QD_TRY(add_stack(s, s->sorted + first, end - first));
    }
    return QD_OK;
}

static qd_status add_index(stacker *s) {
    qd_text *index = &s->index;
    for (size_t i = 0; i < s->model->tensors.count; i++) {
        const qd_tensor *tensor = &s->model->tensors.items[i];
        place at = s->places[tensor->tied_to == QD_UNTIED ? i : tensor->tied_to];
        qd_text_add(index, i ? ",\n" : "{");
        qd_json_add_string(index, tensor->name);
        qd_text_add(index, ":[\"");
        qd_text_add(index, s->shown.tensors.items[at.stack].name);
        qd_text_add(index, "\",");
        qd_text_add_count(index, at.row);
        qd_text_add(index, "]");
    }
    qd_text_add(index, "}\n");
    QD_TRY(qd_text_status(index));
    qd_tensor *added;
    return qd_model_add_tensor(&s->shown, "index", QD_U8, &(uint64_t){index->length}, 1, &added);
}

static void place_members(const stacker *s) {
    for (size_t i = 0; i < s->model->tensors.count; i++) {
        qd_tensor *tensor = &s->model->tensors.items[i];
        for (size_t j = 0; tensor->tied_to == QD_UNTIED && j < tensor->n_parts; j++) {
            const qd_array *stacked = &s->shown.tensors.items[s->places[i].stack].parts[j];
            qd_array *part = &tensor->parts[j];
            part->store = stacked->store;
            part->dataset_address = stacked->dataset_address;
            part->offset_bytes = stacked->offset_bytes + s->places[i].row * qd_array_bytes(part);
        }
    }
}

static qd_status lay_out(stacker *s, qd_output_file *file, qd_h5_layout layout, uint64_t *size_bytes) {
    QD_NEED(s->sorted = calloc(s->model->tensors.count, sizeof *s->sorted));
    QD_NEED(s->places = calloc(s->model->tensors.count, sizeof *s->places));
    QD_TRY(add_stacks(s));
    QD_TRY(add_index(s));
    QD_TRY(qd_h5_lay_out(&s->shown, file, layout, size_bytes));

    const qd_tensor *index = &s->shown.tensors.items[s->shown.tensors.count - 1];
    place_members(s);
    return qd_output_write(file, s->index.data, s->index.length, index->parts->offset_bytes);
}

qd_status qd_lay_out_stacks(qd_model *model, qd_output_file *file, qd_h5_layout layout,
                            uint64_t *size_bytes) {
    stacker s = {.model = model, .shown = {.path = model->path}};
    qd_status status = lay_out(&s, file, layout, size_bytes);
    qd_model_free(&s.shown);
    free(s.sorted);
    free(s.places);
    qd_text_free(&s.index);
    return status;
}
