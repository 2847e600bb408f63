/* Adding a torch file's tensors to a model, and keeping its object tree as a form file. */
#include "torch.h"

#include "boxes.h"
#include "file.h"
#include "torch_paths.h"
#include "torch_rebuild.h"

#include <stdlib.h>
#include <string.h>

/* Protocol 4 has bytes as they are. */
enum { FORM_PROTOCOL = 4 };

typedef struct {
    qd_reader *reader;
    qd_model *model;
    const char *form;
    qd_torch_container container;
    qd_torch_paths paths;
    qd_py *no_storage;
    size_t n_unnamed;
    qd_text text;
} file_reader;

/* What two names must have in common to be tied, as a list of numbers. */
typedef struct {
    uint64_t *numbers;
    size_t n_bytes, step;
} view_key;

static qd_status make_key(qd_arena *arena, const qd_torch_bare *view, size_t step, view_key *key) {
    const qd_range *bytes = &view->box.bytes;
    uint64_t head[] = {(uintptr_t)bytes->store, bytes->offset_bytes, view->dtype, view->box.flags};
    *key = (view_key){.n_bytes = sizeof head + 2 * view->n_dims * sizeof(uint64_t), .step = step};
    QD_NEED(key->numbers = qd_arena_allocate(arena, key->n_bytes, 1));
    uint64_t *next = mempcpy(key->numbers, head, sizeof head);
    for (size_t i = 0; i < view->n_dims; i++) {
        *next++ = view->shape[i];
        *next++ = view->shape[i] > 1 ? view->strides[i] : 0;
    }
    return QD_OK;
}

static int compare_views(const view_key *a, const view_key *b) {
    if (a->n_bytes != b->n_bytes) return a->n_bytes < b->n_bytes ? -1 : 1;
    return memcmp(a->numbers, b->numbers, a->n_bytes);
}

static int compare_keys(const void *left, const void *right) {
    const view_key *a = left, *b = right;
    int order = compare_views(a, b);
    return order ? order : (a->step > b->step) - (a->step < b->step);
}

static qd_status describe(const file_reader *r, const qd_torch_step *step, qd_torch_bare *view) {
    QD_TRY_IN(qd_torch_describe(&r->container, step->value, view), "tensor '%s'", step->name);
    return QD_OK;
}

/* Gives each step to a tensor the first step that has the same view. */
static qd_status find_owners(file_reader *r, size_t *owners) {
    qd_arena *arena = &r->container.arena;
    view_key *keys;
    size_t n_keys = 0;
    QD_NEW(arena, keys, r->paths.steps.count);
    for (size_t i = 0; i < r->paths.steps.count; i++) {
        qd_torch_bare view;
        if (!r->paths.steps.items[i].is_tensor) continue;
        QD_TRY(describe(r, &r->paths.steps.items[i], &view));
        QD_TRY(make_key(arena, &view, i, &keys[n_keys++]));
    }
    qsort(keys, n_keys, sizeof *keys, compare_keys);
    for (size_t i = 0, first = 0; i < n_keys; i++) {
        if (compare_views(&keys[first], &keys[i]) != 0) first = i;
        owners[keys[i].step] = keys[first].step;
    }
    return QD_OK;
}

static qd_status add_tensor(file_reader *r, const qd_torch_step *step) {
    qd_torch_bare view;
    qd_tensor *tensor;
    QD_TRY(describe(r, step, &view));
    QD_TRY(qd_model_add_tensor(r->model, step->name, view.dtype, view.shape, view.n_dims, &tensor));
    tensor->parts[0].store = view.box.bytes.store;
    QD_TRY_IN(qd_array_set_boxes(&r->model->arena, &tensor->parts[0], &view.box, 1), "tensor '%s'",
              step->name);
    return QD_OK;
}

static qd_status add_tensors(file_reader *r) {
    size_t *owners, *in_model;
    QD_NEW(&r->container.arena, owners, r->paths.steps.count);
    QD_NEW(&r->container.arena, in_model, r->paths.steps.count);
    QD_TRY(find_owners(r, owners));
    for (size_t i = 0; i < r->paths.steps.count; i++) {
        const qd_torch_step *step = &r->paths.steps.items[i];
        if (!step->is_tensor) continue;
        in_model[i] = r->model->tensors.count;
        QD_TRY(owners[i] == i ? add_tensor(r, step)
                              : qd_model_add_tied_name(r->model, step->name, in_model[owners[i]]));
    }
    return QD_OK;
}

static qd_status add_swapped(file_reader *r, const char *name, qd_range bytes, size_t width) {
    r->text.length = 0;
    QD_TRY(qd_range_load(r->reader, bytes, &r->text));
    for (size_t at = 0; at < r->text.length; at += width) {
        for (char *low = r->text.data + at, *high = low + width - 1; low < high; low++, high--) {
            char byte = *low;
            *low = *high;
            *high = byte;
        }
    }
    return qd_add_side_text(r->model, name, &r->text);
}

/* A storage that something without a name uses travels whole, as a form file. */
static qd_status keep_storage(void *context, qd_py *persistent) {
    file_reader *r = context;
    qd_arena *arena = &r->container.arena;
    if (persistent == r->no_storage) return QD_OK;
    qd_torch_storage *storage;
    qd_range bytes;
    QD_TRY(qd_torch_container_find(&r->container, persistent, &storage, &bytes));
    bool is_whole = bytes.size_bytes == storage->bytes.size_bytes;
    if (is_whole && storage->saved_id) {
        persistent->items[0] = storage->saved_id;
        return QD_OK;
    }

    const char *key = qd_arena_format(arena, "unnamed%zu", r->n_unnamed++);
    qd_py *id = qd_torch_new_id(arena, qd_py_item(persistent->items[0], QD_ID_CLASS), key,
                                bytes.size_bytes / storage->element.n_bytes);
    QD_NEED(persistent->items[0] = id);
    if (is_whole) storage->saved_id = id;
    if (!r->form) return QD_OK;
    const char *name = qd_arena_format(arena, "%s" QD_TORCH_STORAGE_ENDING "%s", r->form, key);
    QD_NEED(name);
    QD_TRY(qd_torch_check_crc(r->reader, storage->crc));
    storage->crc = NULL;
    if (r->container.is_big_endian) return add_swapped(r, name, bytes, storage->element.n_number_bytes);
    return qd_model_add_file(r->model, (qd_side_file){.name = name,
                                                      .size_bytes = bytes.size_bytes,
                                                      .store = bytes.store,
                                                      .offset_bytes = bytes.offset_bytes});
}

static qd_status keep_form(file_reader *r) {
    qd_arena *arena = &r->container.arena;
    QD_NEED(r->no_storage = QD_PY_OF(arena, QD_PY_PERSISTENT, qd_py_new(arena, QD_PY_NONE)));
    for (size_t i = 0; i < r->paths.steps.count; i++)
        if (r->paths.steps.items[i].is_tensor)
            QD_TRY(qd_torch_detach(r->paths.steps.items[i].value, r->no_storage));
    QD_TRY_IN(qd_py_each_persistent(r->container.root, keep_storage, r), "a tensor without a name");
    if (r->n_unnamed)
        QD_TRY(qd_model_note(r->model,
                             "%zu of the storages hold tensors that a state dict would not list, such as "
                             "non-persistent buffers; %s",
                             r->n_unnamed,
                             r->form ? "only archives and torch files keep those, unconverted"
                                     : "those are left out"));
    if (!r->form) return QD_OK;
    bool is_plain = !r->paths.has_objects && !r->n_unnamed;
    const char *name =
        qd_arena_format(arena, "%s%s", r->form, is_plain ? QD_TORCH_PLAIN_ENDING : QD_TORCH_TREE_ENDING);
    QD_NEED(name);
    r->text.length = 0;
    QD_TRY(qd_pickle_write(r->container.root, FORM_PROTOCOL, &r->text));
    return qd_add_side_text(r->model, name, &r->text);
}

static qd_status read_file(file_reader *r, qd_range range, const char *prefix) {
    QD_TRY(qd_torch_container_open(r->reader, r->model, range, &r->container));
    QD_TRY(qd_torch_find_paths(r->container.root, prefix, &r->container.arena, &r->paths));
    QD_TRY(add_tensors(r));
    if (!r->container.is_torchscript) return keep_form(r);
    return qd_model_note(r->model, "it is a TorchScript module: its tensor attributes are read, and its code "
                                   "and constants are left out");
}

qd_status qd_torch_read(qd_reader *reader, qd_model *model, qd_range range, const char *prefix,
                        const char *form) {
    file_reader r = {.reader = reader, .model = model, .form = form};
    qd_status status = read_file(&r, range, prefix);
    qd_torch_container_close(&r.container);
    free(r.paths.steps.items);
    qd_text_free(&r.text);
    return status;
}

qd_status qd_torch_read_bare(qd_reader *reader, qd_model *model, qd_range range, qd_torch_bare *bare) {
    qd_torch_container container = {0};
    qd_status status = qd_torch_container_open(reader, model, range, &container);
    if (status == QD_OK && !qd_torch_is_tensor(container.root))
        status = qd_fail("it holds something other than a tensor; " QD_DAMAGED);
    if (status == QD_OK) status = qd_torch_describe(&container, container.root, bare);
    qd_torch_container_close(&container);
    return status;
}
