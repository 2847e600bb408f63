/* Laying out and writing a torch zip: the pickle, a storage for each tensor, and those that have no name. */
#include "torch.h"

#include "crc.h"
#include "file.h"
#include "torch_edit.h"
#include "torch_rebuild.h"
#include "zip.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FOLDER "archive/"

/* The only one that torch's weights_only loader reads. */
enum { PROTOCOL = 2 };

/* Marks on persistent values and their ids. They are clear of those of torch_paths.c. */
enum { ACCOUNTED_FOR = 16 };

typedef struct unnamed_storage {
    struct unnamed_storage *next;
    const char *key;
    qd_side_file file;
    qd_zip_body body;
    uint32_t crc;
} unnamed_storage;

struct qd_torch_zip {
    const qd_output_file *file;
    qd_zip_writer *writer;
    unnamed_storage *unnamed;
    uint64_t size_bytes;
};

typedef struct {
    qd_tensor *tensor;
    qd_py *storage;
    bool is_in_tree;
} entry;

typedef struct {
    qd_model *model;
    const char *prefix, *form;
    qd_torch_zip *zip;
    entry *entries, **by_name;
    size_t n_entries;
    qd_torch_builder builder;
    qd_torch_edit edit;
    bool lacks_storage;
    qd_text text;
    qd_arena arena;
} layout;

static int compare_names(const void *a, const void *b) {
    return strcmp((*(entry *const *)a)->tensor->name, (*(entry *const *)b)->tensor->name);
}

static entry *find_entry(const layout *l, const char *name) {
    entry *key = &(entry){.tensor = &(qd_tensor){.name = name}};
    entry **found = name ? bsearch(&key, l->by_name, l->n_entries, sizeof key, compare_names) : NULL;
    return found ? *found : NULL;
}

typedef struct {
    char text[24];
} storage_key;

static storage_key key_of(size_t index) {
    storage_key key;
    snprintf(key.text, sizeof key.text, "%zu", index);
    return key;
}

static qd_status make_storage(layout *l, size_t index) {
    entry *own = &l->entries[index];
    if (own->tensor->tied_to == QD_UNTIED) {
        QD_TRY(qd_torch_new_storage(&l->builder, own->tensor->parts, key_of(index).text, &own->storage));
        own->storage->marks = ACCOUNTED_FOR;
        return QD_OK;
    }
    const char *owner_name = l->model->tensors.items[own->tensor->tied_to].name;
    const entry *owner = find_entry(l, owner_name);
    if (!owner || !owner->storage)
        return qd_fail("it is tied to '%s', which goes to another file; rename both alike", owner_name);
    own->storage = owner->storage;
    return QD_OK;
}

static qd_status list_entries(layout *l, qd_tensor *const *tensors) {
    QD_NEW(&l->arena, l->entries, l->n_entries);
    QD_NEW(&l->arena, l->by_name, l->n_entries);
    for (size_t i = 0; i < l->n_entries; i++)
        *(l->by_name[i] = &l->entries[i]) = (entry){.tensor = tensors[i]};
    qsort(l->by_name, l->n_entries, sizeof *l->by_name, compare_names);
    for (size_t i = 0; i < l->n_entries; i++) QD_TRY_IN(make_storage(l, i), "tensor '%s'", tensors[i]->name);
    return QD_OK;
}

static qd_status new_tensor(layout *l, const entry *own, qd_py **tensor) {
    return qd_torch_new_tensor(&l->builder, own->tensor->parts, own->storage, tensor);
}

static qd_status make_state_dict(layout *l, qd_py **root) {
    QD_NEED(*root = qd_torch_new_ordered_dict(&l->builder));
    for (const entry *own = l->entries; own < l->entries + l->n_entries; own++) {
        qd_py *tensor, *key = qd_py_new_string(&l->arena, own->tensor->name + strlen(l->prefix));
        QD_TRY(new_tensor(l, own, &tensor));
        QD_TRY(qd_py_put(&l->arena, *root, key, tensor));
    }
    return QD_OK;
}

/* Gives the tree's tensors their new shapes, dtypes and storages. */
static qd_status attach_tensors(layout *l, bool *fits) {
    size_t n_attached = 0;
    *fits = true;
    for (size_t i = 0; i < l->edit.paths.steps.count; i++) {
        entry *own = find_entry(l, l->edit.names[i]);
        if (!own) {
            l->edit.names[i] = NULL;
            continue;
        }
        qd_torch_call call;
        QD_TRY(qd_torch_find_call(l->edit.paths.steps.items[i].value, &call));
        const qd_py *earlier = qd_py_item(*call.arguments, 0);
        /* One object under two names has room for one storage. */
        *fits &= !own->is_in_tree && (earlier == own->storage || !(earlier->marks & ACCOUNTED_FOR));
        own->is_in_tree = true;
        n_attached++;
        QD_TRY(qd_torch_attach(&l->builder, call, own->tensor->parts, own->storage));
    }
    *fits &= n_attached == l->n_entries;
    return QD_OK;
}

static qd_status find_form_file(layout *l, const char *ending, const char *key, const qd_side_file **file) {
    const char *name = qd_arena_format(&l->arena, "%s%s%s", l->form, ending, key);
    QD_NEED(name);
    *file = qd_model_find_file(l->model, name);
    return QD_OK;
}

static qd_status add_unnamed(void *context, qd_py *persistent) {
    layout *l = context;
    qd_py *id = persistent->items[0];
    if ((persistent->marks | id->marks) & ACCOUNTED_FOR) return QD_OK;
    id->marks |= ACCOUNTED_FOR;
    const char *key = qd_py_string(qd_py_item(id, QD_ID_KEY));
    const qd_side_file *file = NULL;
    if (key) QD_TRY(find_form_file(l, QD_TORCH_STORAGE_ENDING, key, &file));
    if (!file) {
        l->lacks_storage = true;
        return QD_OK;
    }
    unnamed_storage *storage;
    QD_NEW(&l->model->arena, storage, 1);
    *storage = (unnamed_storage){
        .next = l->zip->unnamed, .key = key, .file = *file, .body = {file->size_bytes, &storage->crc}};
    l->zip->unnamed = storage;
    return QD_OK;
}

static qd_status parse_form(layout *l, const qd_side_file *file, qd_py **root) {
    QD_TRY(qd_side_file_load(file, &l->text));
    const qd_store store = {QD_STORE_MEMORY, "", file->name, l->text.length, .bytes = l->text.data};
    qd_reader unused = {0};
    QD_TRY(qd_pickle_parse(&unused,
                           (qd_range){.store = &store, .offset_bytes = 0, .size_bytes = store.size_bytes},
                           &l->arena, root, NULL));
    return qd_torch_find_paths(*root, l->prefix, &l->arena, &l->edit.paths);
}

static qd_status fit_tree(layout *l, const qd_side_file *file, qd_py **root, qd_torch_outcome *outcome) {
    qd_py *flat = qd_torch_new_ordered_dict(&l->builder);
    bool fits;
    QD_NEED(flat);
    QD_TRY(parse_form(l, file, root));
    QD_TRY(qd_torch_follow_renames(&l->edit, l->model));
    QD_TRY(attach_tensors(l, &fits));
    *outcome = QD_TORCH_UNFIT;
    if (!fits) return QD_OK;
    QD_TRY(qd_torch_apply_names(&l->edit, flat, outcome));
    if (*outcome == QD_TORCH_FLATTENED) *root = flat;
    /* Something that stays may still point at a tensor that is gone. */
    QD_TRY(qd_py_each_persistent(*root, add_unnamed, l));
    if (l->lacks_storage) *outcome = QD_TORCH_UNFIT;
    return QD_OK;
}

static void take_form_files(const layout *l) {
    qd_model *model = l->model;
    size_t n_kept = 0;
    for (size_t i = 0; i < model->files.count; i++) {
        const char *name = model->files.items[i].name;
        if (!qd_starts_with(name, l->form) || name[strlen(l->form)] != '.')
            model->files.items[n_kept++] = model->files.items[i];
    }
    model->files.count = n_kept;
}

static qd_status make_root(layout *l, qd_py **root) {
    const qd_side_file *tree = NULL, *plain = NULL;
    if (l->form) QD_TRY(find_form_file(l, QD_TORCH_TREE_ENDING, "", &tree));
    if (l->form) QD_TRY(find_form_file(l, QD_TORCH_PLAIN_ENDING, "", &plain));
    const qd_side_file *file = tree ? tree : plain;
    if (!file) {
        bool is_bare = l->n_entries == 1 && strcmp(l->entries->tensor->name, l->prefix) == 0;
        return is_bare ? new_tensor(l, l->entries, root) : make_state_dict(l, root);
    }
    qd_torch_outcome outcome;
    QD_TRY_IN(fit_tree(l, file, root, &outcome), "%s", file->name);
    take_form_files(l);
    if (outcome != QD_TORCH_KEPT && tree)
        QD_TRY(
            qd_model_note(l->model,
                          "the tensors no longer fit the original's tree, so the output is a flat state dict "
                          "of the tensors%s; other objects are left out",
                          outcome == QD_TORCH_FLATTENED ? " and any _extra_state" : ""));
    if (outcome != QD_TORCH_UNFIT) return QD_OK;
    l->zip->unnamed = NULL;
    return make_state_dict(l, root);
}

static qd_status add_text(const layout *l, const char *name, const char *text) {
    return qd_zip_add(l->zip->writer, name, text, strlen(text), NULL);
}

static qd_status add_members(layout *l, qd_py *root) {
    qd_zip_writer *writer = l->zip->writer;
    l->text.length = 0;
    QD_TRY(qd_pickle_write(root, PROTOCOL, &l->text));
    QD_TRY(qd_zip_add(writer, FOLDER "data.pkl", l->text.data, l->text.length, NULL));
    QD_TRY(add_text(l, FOLDER "byteorder", "little"));
    for (size_t i = 0; i < l->n_entries; i++) {
        if (l->entries[i].tensor->tied_to != QD_UNTIED) continue;
        const char *name = qd_arena_format(&l->arena, FOLDER "data/%s", key_of(i).text);
        QD_NEED(name);
        QD_TRY(qd_zip_add(writer, name, NULL, 0, l->entries[i].tensor));
    }
    for (unnamed_storage *storage = l->zip->unnamed; storage; storage = storage->next) {
        const char *name = qd_arena_format(&l->arena, FOLDER "data/%s", storage->key);
        QD_NEED(name);
        QD_TRY(qd_zip_add_body(writer, name, NULL, 0, &storage->body));
    }
    QD_TRY(add_text(l, FOLDER "version", "3\n"));
    l->zip->size_bytes = qd_zip_end(writer);
    return QD_OK;
}

static qd_status fill(layout *l, qd_torch_place place, qd_tensor *const *tensors) {
    qd_py *root;
    QD_NEW(&l->model->arena, l->zip, 1);
    l->zip->file = place.file;
    QD_TRY(qd_zip_start(&l->model->arena, &place.file->store, place.offset_bytes, &l->zip->writer));
    QD_TRY(list_entries(l, tensors));
    QD_TRY(make_root(l, &root));
    return add_members(l, root);
}

static qd_status lay_out(layout l, qd_torch_place place, qd_tensor *const *tensors, qd_torch_zip **zip) {
    l.builder.arena = l.edit.arena = &l.arena;
    l.edit.prefix = l.prefix;
    qd_status status = fill(&l, place, tensors);
    *zip = l.zip;
    free(l.edit.paths.steps.items);
    qd_text_free(&l.text);
    qd_arena_free(&l.arena);
    return status;
}

qd_status qd_torch_lay_out(qd_model *model, qd_torch_place place, qd_tensor *first, size_t n_tensors,
                           const char *prefix, const char *form, qd_torch_zip **zip) {
    qd_tensor **tensors = calloc(n_tensors + 1, sizeof *tensors);
    QD_NEED(tensors);
    for (size_t i = 0; i < n_tensors; i++) tensors[i] = &first[i];
    qd_status status =
        lay_out((layout){.model = model, .prefix = prefix, .form = form, .n_entries = n_tensors}, place,
                tensors, zip);
    free(tensors);
    return status;
}

qd_status qd_torch_lay_out_list(qd_model *model, qd_torch_place place, qd_tensor *const *tensors,
                                size_t n_tensors, const char *form, qd_torch_zip **zip) {
    return lay_out((layout){.model = model, .prefix = "", .form = form, .n_entries = n_tensors}, place,
                   tensors, zip);
}

/* With all of its name as the prefix, none is left for a key. */
qd_status qd_torch_lay_out_bare(qd_model *model, qd_torch_place place, qd_tensor *tensor,
                                qd_torch_zip **zip) {
    return lay_out((layout){.model = model, .prefix = tensor->name, .n_entries = 1}, place, &tensor, zip);
}

uint64_t qd_torch_zip_bytes(const qd_torch_zip *zip) {
    return zip->size_bytes;
}

typedef struct {
    const qd_output_file *file;
    uint64_t offset_bytes;
    uint32_t crc;
} storage_copy;

static qd_status copy_bytes(void *context, const void *bytes, size_t n_bytes) {
    storage_copy *copy = context;
    copy->crc = qd_crc_share(copy->crc, n_bytes) ^ qd_crc_of(bytes, n_bytes);
    copy->offset_bytes += n_bytes;
    return qd_output_write(copy->file, bytes, n_bytes, copy->offset_bytes - n_bytes);
}

qd_status qd_torch_write(const qd_torch_zip *zip) {
    for (unnamed_storage *storage = zip->unnamed; storage; storage = storage->next) {
        storage_copy copy = {.file = zip->file, .offset_bytes = storage->body.offset_bytes};
        QD_TRY(qd_side_file_stream(&storage->file, copy_bytes, &copy));
        storage->crc = copy.crc;
    }
    return qd_zip_write(zip->writer, zip->file->fd);
}
