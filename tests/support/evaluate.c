/* Usage: evaluate OUTPUT < CASES.json
 *
 * Builds each case's expression, sends it as a rank would get it, and appends the runs that the case lists to
 * OUTPUT. It prints a line for each: whether it is stored, whether its CRCs were checked, and a tensor's
 * scheme. runs/test_expressions.py describes the cases. */
#include "access.h"
#include "arithmetic.h"
#include "boxes.h"
#include "catalog.h"
#include "file.h"
#include "json_text.h"
#include "leaves.h"
#include "names.h"
#include "reader.h"
#include "tensors.h"
#include "wire.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_INPUTS = 8, MAX_JSON_DEPTH = 100 };

typedef struct {
    qd_model model; /* the checkpoint, and the arena */
    qd_names names;
    qd_range data;
    qd_access *access;
    const qd_spec *scheme;
    FILE *output;
} driver;

static json_object *item(json_object *object, const char *key, size_t index) {
    return json_object_array_get_idx(qd_json_get(object, key, json_type_array), index);
}

static size_t length(json_object *object, const char *key) {
    return qd_json_length(qd_json_get(object, key, json_type_array));
}

static uint64_t count(json_object *object, const char *key) {
    return (uint64_t)qd_json_get_number(object, key, 0);
}

static const uint64_t *counts(driver *d, json_object *object, const char *key) {
    uint64_t *list = qd_arena_allocate(&d->model.arena, length(object, key) + 1, sizeof *list);
    for (size_t i = 0; list && i < length(object, key); i++)
        list[i] = json_object_get_uint64(item(object, key, i));
    return list;
}

static qd_array form_of(driver *d, json_object *node) {
    qd_array form = {
        .n_dims = (uint32_t)length(node, "shape"), .shape = counts(d, node, "shape"), .store = d->data.store};
    qd_dtype_from_name(qd_json_get_string(node, "dtype"), &form.dtype);
    return form;
}

static qd_view view_of(json_object *node) {
    qd_view view = {.offset = count(node, "offset")};
    qd_json_get_counts(node, "counts", view.counts, QD_MAX_DIMS, &view.n_axes);
    qd_json_get_counts(node, "strides", view.strides, QD_MAX_DIMS, &view.n_axes);
    return view;
}

static qd_status build_stored(driver *d, json_object *node, qd_array *array) {
    *array = form_of(d, node);
    array->offset_bytes = count(node, "offset");
    qd_box *boxes;
    QD_NEW(&d->model.arena, boxes, length(node, "boxes"));
    for (size_t i = 0; i < length(node, "boxes"); i++) {
        json_object *box = item(node, "boxes", i);
        qd_crc crc = {.bytes = qd_subrange(d->data, count(box, "offset"), count(box, "bytes")),
                      .value = (uint32_t)count(box, "crc")};
        boxes[i] = (qd_box){.bytes = crc.bytes,
                            .origin = counts(d, box, "origin"),
                            .extent = counts(d, box, "extent"),
                            .strides = counts(d, box, "strides"),
                            .flags = (unsigned)count(box, "flags"),
                            .crc = qd_arena_copy(&d->model.arena, &crc, sizeof crc)};
    }
    return length(node, "boxes") ? qd_array_set_boxes(&d->model.arena, array, boxes, length(node, "boxes"))
                                 : QD_OK;
}

static qd_status build_tensor(driver *d, json_object *node, qd_array *array) {
    qd_tensor tensor = *qd_names_find(&d->names, qd_json_get_string(node, "name"));
    qd_view rows = view_of(node);
    QD_TRY(qd_tensor_pick_rows(&d->model.arena, &tensor, &rows, counts(d, node, "shape"),
                               length(node, "shape"), &tensor));
    d->scheme = tensor.scheme;
    return qd_expr_values(&d->model.arena, &tensor, array);
}

static qd_status build(driver *d, json_object *node, qd_array *array) {
    qd_arena *arena = &d->model.arena;
    const char *op = qd_json_get_string(node, "op");
    qd_array in[MAX_INPUTS] = {0};
    float weights[MAX_INPUTS];
    size_t n = length(node, "inputs"), axis = count(node, "axis");
    for (size_t i = 0; i < n; i++) QD_TRY(build(d, item(node, "inputs", i), &in[i]));
    for (size_t i = 0; i < length(node, "weights"); i++)
        weights[i] = (float)json_object_get_double(item(node, "weights", i));
    qd_view view = view_of(node);
    qd_map map = {.function = count(node, "exp") ? QD_EXP : QD_IDENTITY,
                  .scale = (float)qd_json_get_number(node, "scale", 1),
                  .shift = (float)qd_json_get_number(node, "shift", 0)};
    if (strcmp(op, "stored") == 0) return build_stored(d, node, array);
    if (strcmp(op, "rows") == 0) return build_tensor(d, node, array);
    if (strcmp(op, "view") == 0) return qd_expr_view(arena, in, &view, form_of(d, node), array);
    if (strcmp(op, "slice") == 0)
        return qd_expr_slice(arena, in, axis, view.offset, count(node, "count"), array);
    if (strcmp(op, "concat") == 0) return qd_expr_concat(arena, in, n, axis, array);
    if (strcmp(op, "fill") == 0) return qd_expr_fill(arena, form_of(d, node), map.shift, array);
    if (strcmp(op, "gather") == 0)
        return qd_expr_gather(arena, in, axis, counts(d, node, "indices"), length(node, "indices"), array);
    if (strcmp(op, "map") == 0) return qd_expr_map(arena, in, map, form_of(d, node).dtype, array);
    if (strcmp(op, "sum") == 0) return qd_expr_sum(arena, in, weights, n, array);
    return qd_expr_product(arena, &in[0], &in[1], array);
}

/* With one element a slice, a span asks for just the run. */
static qd_status read_run(driver *d, qd_array *array, qd_run run, uint32_t *crc) {
    uint64_t n_elements = qd_shape_elements(array->shape, array->n_dims);
    qd_tensor tensor = {.name = "",
                        .scheme = &qd_spec_none,
                        .view = {n_elements, 1},
                        .slice = {1, 1},
                        .n_parts = 1,
                        .parts = array};
    qd_span span = {.task = {.action = QD_CHECK, .source = &tensor},
                    .first_slice = run.first,
                    .n_slices = run.end - run.first};
    qd_text message = {0};
    qd_wire_span(&(qd_wire){.out = &message}, &span);
    const qd_array *received = qd_wire_span(&(qd_wire){.in = message.data}, NULL)->task.source->parts;
    uint64_t n_bytes = qd_dtype_bytes(array->dtype, run.end - run.first);
    void *bytes = malloc(n_bytes);
    qd_status status =
        qd_access_read(d->access, received, qd_dtype_bytes(array->dtype, run.first), n_bytes, bytes, crc);
    if (status == QD_OK && fwrite(bytes, 1, n_bytes, d->output) != n_bytes)
        status = qd_fail_errno("cannot write");
    free(bytes);
    qd_text_free(&message);
    return status;
}

/* The cuts run from 0 to the number of elements. The runs between them are read from last to first. */
static qd_status run_case(driver *d, json_object *node) {
    qd_array array;
    d->scheme = NULL;
    if (build(d, node, &array) != QD_OK) {
        printf("refused %s\n", qd_message());
        return QD_OK;
    }
    const uint64_t *cuts = counts(d, node, "cuts");
    bool checks = qd_reads_crcs_once(&array);
    uint32_t crc = checks ? qd_expected_crc(&array) : 0;
    for (size_t i = length(node, "cuts"); i-- > 1;)
        QD_TRY(read_run(d, &array, (qd_run){cuts[i - 1], cuts[i]}, checks ? &crc : NULL));
    printf("%s %s %s\n", array.expr ? "computed" : "stored",
           !checks ? "unchecked"
           : crc   ? "damaged"
                   : "checked",
           d->scheme ? qd_spec_text(d->scheme).text : "-");
    return QD_OK;
}

static qd_status run(driver *d, json_object *job) {
    QD_TRY(qd_source_open(qd_json_get_string(job, "checkpoint"), &d->model));
    QD_TRY(qd_names_index(&d->model, &d->names));
    QD_TRY(qd_add_file_range(&d->model, qd_json_get_string(job, "data"), &d->data));
    QD_TRY(qd_access_open(&d->access, QD_MIB, false, true));
    for (size_t i = 0; i < length(job, "cases"); i++)
        QD_TRY_IN(run_case(d, item(job, "cases", i)), "case %zu", i);
    return QD_OK;
}

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    driver d = {.output = fopen(argv[1], "wb")};
    json_object *job = json_object_from_fd_ex(STDIN_FILENO, MAX_JSON_DEPTH);
    qd_status status = d.output && job ? run(&d, job) : qd_fail("cannot open the files");
    if (status != QD_OK) fprintf(stderr, "%s\n", qd_message());
    json_object_put(job);
    qd_access_close(d.access);
    qd_names_free(&d.names);
    qd_model_free(&d.model);
    return (d.output && fclose(d.output) != 0) || status != QD_OK;
}
