#include "dcp.h"

#include "arithmetic.h"
#include "dcp_stacks.h"
#include "file.h"
#include "file_roles.h"
#include "names.h"
#include "stop.h"
#include "torch.h"
#include "torch_objects.h"

#include <string.h>

enum { ZIP_ALIGNMENT_BYTES = 64 };
#define DEFAULT_FILE_BYTES ((uint64_t)5 * 1000 * 1000 * 1000)
#define METADATA_MODULE "torch.distributed.checkpoint.metadata"

typedef struct qd_dcp_file {
    qd_place place;
    qd_torch_zip **zips; /* one a chunk */
    size_t n_zips;
} data_file;

typedef struct {
    qd_py *file;
    uint64_t offset_bytes, size_bytes;
} storage_place;

/* The values that every entry shares. */
typedef struct {
    qd_py *size, *tensor, *properties, *chunk, *index, *storage, *strided, *contiguous, *none, *no;
    qd_py *properties_key, *size_key, *chunks_key, *offsets_key, *sizes_key, *fqn_key, *offset_key,
        *index_key, *path_key, *length_key;
} vocabulary;

typedef struct {
    qd_sink *sink;
    qd_model *model;
    qd_tree_writer *tree;
    const char *prefix;
    qd_dcp_index original; /* empty if the source was no DCP */
    qd_arena *arena;       /* the original's, so that the new index can share its values */
    vocabulary words;
    qd_names names;
    const qd_stack **stacks; /* of each tensor */
    storage_place **places;  /* of each tensor's chunks; NULL once it is described */
    storage_place next_entry;
    size_t n_files;
    qd_py *entries, *storage_data, *nesting;
    qd_text text;
} dcp_writer;

static vocabulary make_vocabulary(qd_arena *arena) {
    qd_py *get_layout = qd_py_new_global(arena, "torch.serialization", "_get_layout");
    qd_py *memory_format = qd_py_new_global(arena, METADATA_MODULE, "_MEM_FORMAT_ENCODING");
    return (vocabulary){
        .size = qd_py_new_global(arena, "torch", "Size"),
        .tensor = qd_py_new_global(arena, METADATA_MODULE, "TensorStorageMetadata"),
        .properties = qd_py_new_global(arena, METADATA_MODULE, "TensorProperties"),
        .chunk = qd_py_new_global(arena, METADATA_MODULE, "ChunkStorageMetadata"),
        .index = qd_py_new_global(arena, METADATA_MODULE, "MetadataIndex"),
        .storage = qd_py_new_global(arena, "torch.distributed.checkpoint.filesystem", "_StorageInfo"),
        .strided = qd_py_new_call(arena, get_layout,
                                  QD_PY_TUPLE_OF(arena, qd_py_new_string(arena, "torch.strided"))),
        .contiguous = qd_py_new_call(arena, memory_format, QD_PY_TUPLE_OF(arena, qd_py_new_int(arena, 0))),
        .none = qd_py_new(arena, QD_PY_NONE),
        .no = qd_py_new_bool(arena, false),
        .properties_key = qd_py_new_string(arena, "properties"),
        .size_key = qd_py_new_string(arena, "size"),
        .chunks_key = qd_py_new_string(arena, "chunks"),
        .offsets_key = qd_py_new_string(arena, "offsets"),
        .sizes_key = qd_py_new_string(arena, "sizes"),
        .fqn_key = qd_py_new_string(arena, "fqn"),
        .offset_key = qd_py_new_string(arena, "offset"),
        .index_key = qd_py_new_string(arena, "index"),
        .path_key = qd_py_new_string(arena, "relative_path"),
        .length_key = qd_py_new_string(arena, "length"),
    };
}

static qd_status name_next_file(dcp_writer *w, qd_py **name, const char **member) {
    const char *form; /* of a leftover that would have the same name */
    do {
        QD_NEED(form =
                    qd_arena_format(w->arena, QD_LEFTOVER_FORM "__0_%zu" QD_DCP_DATA_ENDING, w->n_files++));
    } while (qd_model_find_file(w->model, form));
    QD_NEED(*member = qd_arena_format(w->arena, "%s%s", w->prefix, form + strlen(QD_LEFTOVER_FORM)));
    QD_NEED(*name = qd_py_new_string(w->arena, *member + strlen(w->prefix)));
    return QD_OK;
}

/* A chunk has all the axes of its entry. */
static qd_status shape_chunk(const dcp_writer *w, size_t index, qd_tensor *chunk) {
    size_t n_axes = w->stacks[index]->n_axes;
    uint64_t *shape;
    QD_NEW(&w->model->arena, shape, n_axes + chunk->n_dims + 1);
    for (size_t i = 0; i < n_axes + chunk->n_dims; i++)
        shape[i] = i < n_axes ? 1 : chunk->parts->shape[i - n_axes];
    chunk->shape = chunk->parts->shape = shape;
    chunk->n_dims = chunk->parts->n_dims = (uint32_t)n_axes + chunk->n_dims;
    chunk->view = (qd_extent){.n_rows = 1, .n_cols = qd_shape_elements(shape, chunk->n_dims)};
    return QD_OK;
}

static qd_status lay_out_chunks(dcp_writer *w, size_t index, data_file *file, qd_py *file_name,
                                uint64_t *size_bytes) {
    const qd_tensor *tensor = &w->model->tensors.items[index];
    const qd_array *array = tensor->parts;
    qd_tensor *chunks;
    QD_NEW(&w->model->arena, chunks, array->n_pieces);
    QD_NEW(w->arena, w->places[index], array->n_pieces);
    for (size_t i = 0; i < array->n_pieces; i++) {
        chunks[i] = *tensor;
        chunks[i].parts = &array->pieces[i];
        QD_TRY(shape_chunk(w, index, &chunks[i]));
        uint64_t at = qd_round_up(*size_bytes, ZIP_ALIGNMENT_BYTES);
        qd_torch_zip **zip = &file->zips[file->n_zips++];
        QD_TRY(qd_torch_lay_out_bare(
            w->model,
            (qd_torch_place){.file = file->place.file, .offset_bytes = file->place.offset_bytes + at},
            &chunks[i], zip));
        w->places[index][i] =
            (storage_place){.file = file_name, .offset_bytes = at, .size_bytes = qd_torch_zip_bytes(*zip)};
        *size_bytes = at + qd_torch_zip_bytes(*zip);
    }
    return QD_OK;
}

/* Takes tensors from *next until the file is full. */
static qd_status lay_out_file(dcp_writer *w, size_t *next, data_file *file) {
    qd_py *name;
    const char *member;
    QD_TRY(name_next_file(w, &name, &member));
    QD_TRY(qd_tree_begin_member(w->tree, member, &file->place));
    uint64_t limit_bytes = w->sink->shard_bytes ? w->sink->shard_bytes : DEFAULT_FILE_BYTES, size_bytes = 0;
    for (; *next < w->model->tensors.count; ++*next) {
        if (file->n_zips && size_bytes + qd_tensor_bytes(&w->model->tensors.items[*next]) > limit_bytes)
            break;
        QD_TRY(qd_check_stop());
        QD_TRY(lay_out_chunks(w, *next, file, name, &size_bytes));
    }
    return qd_tree_end_member(w->tree, size_bytes);
}

static qd_status lay_out_files(dcp_writer *w, qd_distributed_writer *writer) {
    size_t n_tensors = w->model->tensors.count, n_chunks = 0;
    for (size_t i = 0; i < n_tensors; i++) {
        QD_TRY(qd_cut_into_chunks(w->model, &w->model->tensors.items[i]));
        n_chunks += w->model->tensors.items[i].parts->n_pieces;
    }
    qd_torch_zip **zips;
    QD_NEW(&w->model->arena, zips, n_chunks);
    QD_NEW(&w->model->arena, writer->files, n_tensors);
    QD_NEW(w->arena, w->places, n_tensors);
    for (size_t next = 0; next < n_tensors;) {
        data_file *file = &writer->files[writer->n_files++];
        file->zips = zips;
        QD_TRY(lay_out_file(w, &next, file));
        zips += file->n_zips;
    }
    const qd_side_file *entries = qd_model_find_file(w->model, QD_DCP_BYTES_FORM);
    if (!entries) return QD_OK;
    const char *member;
    QD_TRY(name_next_file(w, &w->next_entry.file, &member));
    return qd_tree_add_file(w->tree, member, entries);
}

/* `origin` is None for a byte entry. */
static qd_status record_place(dcp_writer *w, qd_py *name, qd_py *origin, storage_place place) {
    qd_arena *arena = w->arena;
    const vocabulary *v = &w->words;
    qd_py *key = QD_PY_DICT_OF(arena, v->fqn_key, name, v->index_key, v->none, v->offset_key, origin);
    qd_py *value = QD_PY_DICT_OF(arena, v->path_key, place.file, v->offset_key,
                                 qd_py_new_int(arena, (int64_t)place.offset_bytes), v->length_key,
                                 qd_py_new_int(arena, (int64_t)place.size_bytes));
    return qd_py_put(arena, w->storage_data, qd_py_new_instance(arena, v->index, key),
                     qd_py_new_instance(arena, v->storage, value));
}

static qd_py *new_size(const dcp_writer *w, const uint64_t *shape, size_t n_dims) {
    return qd_py_new_call(w->arena, w->words.size,
                          QD_PY_TUPLE_OF(w->arena, qd_py_new_shape(w->arena, shape, n_dims)));
}

static qd_status describe_chunks(dcp_writer *w, size_t index, qd_py *name, qd_py *chunks) {
    const vocabulary *v = &w->words;
    const qd_array *array = w->model->tensors.items[index].parts;
    size_t row_axis = w->stacks[index]->n_axes, n_dims = array->pieces->n_dims;
    uint64_t start[QD_MAX_DIMS] = {0};
    qd_place_in_stack(&w->model->tensors.items[index], start);
    for (size_t i = 0; i < array->n_pieces; i++) {
        if (i > 0) start[row_axis] += array->pieces[i - 1].shape[row_axis];
        qd_py *origin = new_size(w, start, n_dims);
        qd_py *state = QD_PY_DICT_OF(w->arena, v->offsets_key, origin, v->sizes_key,
                                     new_size(w, array->pieces[i].shape, n_dims));
        QD_TRY(qd_py_append(w->arena, chunks, qd_py_new_instance(w->arena, v->chunk, state)));
        QD_TRY(record_place(w, name, origin, w->places[index][i]));
    }
    w->places[index] = NULL;
    return QD_OK;
}

/* `original` is the tensor's entry in the original index, or NULL. */
static qd_status describe_tensor(dcp_writer *w, size_t index, qd_py *name, const qd_py *original) {
    qd_arena *arena = w->arena;
    const vocabulary *v = &w->words;
    const qd_array *array = w->model->tensors.items[index].parts;
    const char *dtype;
    QD_TRY_IN(qd_torch_dtype_name(array->dtype, &dtype), "tensor '%s'", w->model->tensors.items[index].name);
    qd_py *requires_grad = qd_py_item(qd_py_state(qd_py_attribute(original, "properties")), 2);
    qd_py *properties = QD_PY_TUPLE_OF(arena, qd_py_new_global(arena, "torch", dtype), v->strided,
                                       requires_grad ? requires_grad : v->no, v->contiguous, v->no);
    const qd_stack *stack = w->stacks[index];
    uint64_t shape[QD_MAX_DIMS];
    for (size_t i = 0; i < stack->n_axes + array->n_dims; i++)
        shape[i] = i < stack->n_axes ? stack->counts[i] : array->shape[i - stack->n_axes];
    qd_py *size = new_size(w, shape, stack->n_axes + array->n_dims), *chunks = qd_py_new(arena, QD_PY_LIST);
    for (size_t i = 0; i < stack->n_members; i++)
        QD_TRY(describe_chunks(w, (size_t)(stack->members[i] - w->model->tensors.items), name, chunks));
    qd_py *state =
        QD_PY_DICT_OF(arena, v->properties_key, qd_py_new_instance(arena, v->properties, properties),
                      v->size_key, size, v->chunks_key, chunks);
    return qd_py_put(arena, w->entries, name, qd_py_new_instance(arena, v->tensor, state));
}

static qd_status describe_byte_entry(dcp_writer *w, qd_py *name, qd_py *entry) {
    const qd_dcp_item *item = qd_dcp_find(&w->original, name->text, NULL, 0);
    if (!item || !w->next_entry.file)
        return qd_fail("entry '%s': its bytes are missing; " QD_DAMAGED, name->text);
    if (qd_names_find(&w->names, name->text))
        return qd_fail("tensor '%s': its name collides with an entry that is not a tensor; choose another "
                       "--rename",
                       name->text);
    w->next_entry.offset_bytes += w->next_entry.size_bytes;
    w->next_entry.size_bytes = item->size_bytes;
    QD_TRY(record_place(w, name, w->words.none, w->next_entry));
    return qd_py_put(w->arena, w->entries, name, entry);
}

static qd_status describe_original_entries(dcp_writer *w) {
    qd_mention byte_entries = {0};
    bool lacks_tensors = false;
    for (size_t i = 0; i < qd_py_entries(w->original.entries); i++) {
        qd_py *name = qd_py_key(w->original.entries, i), *entry = qd_py_value(w->original.entries, i);
        const qd_tensor *tensor = qd_names_find(&w->names, name->text);
        if (qd_dcp_is_bytes(entry)) {
            QD_TRY(describe_byte_entry(w, name, entry));
            qd_mention_add(&byte_entries, name->text);
        } else if (tensor && w->places[tensor - w->model->tensors.items]) {
            QD_TRY(describe_tensor(w, (size_t)(tensor - w->model->tensors.items), name, entry));
        } else {
            lacks_tensors = true;
        }
    }
    if (!lacks_tensors) return QD_OK;
    return qd_mention_note(&byte_entries, w->model,
                           "kept as they were, since --include, --exclude and --rename apply to tensors");
}

/* Megatron records no nesting, and then none is made up. */
static qd_status keep_original_nesting(dcp_writer *w) {
    qd_py *original = qd_py_attribute(w->original.root, "planner_data");
    w->nesting = original && !qd_py_is(original, QD_PY_DICT) ? original : qd_py_new(w->arena, QD_PY_DICT);
    for (size_t i = 0; w->nesting != original && i < qd_py_entries(original); i++) {
        const char *name = qd_py_string(qd_py_key(original, i));
        if (!name || qd_names_find(&w->names, name) || qd_dcp_find(&w->original, name, NULL, 0))
            QD_TRY(qd_py_put(w->arena, w->nesting, qd_py_key(original, i), qd_py_value(original, i)));
    }
    return QD_OK;
}

static qd_status describe_new_tensors(dcp_writer *w) {
    for (size_t i = 0; i < w->model->tensors.count; i++) {
        if (!w->places[i]) continue;
        QD_TRY(qd_check_stop());
        qd_py *name = qd_py_new_string(w->arena, qd_entry_name(&w->model->tensors.items[i]));
        QD_TRY(describe_tensor(w, i, name, NULL));
        if (qd_py_is(w->nesting, QD_PY_DICT))
            QD_TRY(qd_py_put(w->arena, w->nesting, name, QD_PY_TUPLE_OF(w->arena, name)));
    }
    return QD_OK;
}

/* Megatron saves each object in a list. `lines` ends with a line feed. */
static qd_status describe_empty_objects(dcp_writer *w, char *lines, qd_text *object, qd_text *file) {
    qd_arena *arena = w->arena;
    storage_place place = {0};
    const char *member;
    QD_TRY(name_next_file(w, &place.file, &member));
    QD_TRY(qd_torch_save_objects(QD_PY_OF(arena, QD_PY_LIST, w->words.none), object));
    place.size_bytes = object->length;
    qd_py *kind = qd_py_new_global(arena, METADATA_MODULE, "BytesStorageMetadata");
    qd_py *entry = qd_py_new_instance(arena, kind, qd_py_new(arena, QD_PY_DICT));
    for (const char *line; (line = strsep(&lines, "\n")) && *line; place.offset_bytes += object->length) {
        qd_py *name = qd_py_new_string(arena, line);
        QD_TRY(record_place(w, name, w->words.none, place));
        QD_TRY(qd_py_put(arena, w->entries, name, entry));
        qd_text_append(file, object->data, object->length);
    }
    QD_TRY(qd_text_status(file));
    return qd_tree_add_bytes(w->tree, member, file->data, file->length);
}

static qd_status add_empty_objects(dcp_writer *w) {
    const qd_side_file *list = qd_model_find_file(w->model, QD_DCP_EMPTY_OBJECTS_FORM);
    if (!list) return QD_OK;
    qd_text object = {0}, file = {0};
    w->text.length = 0;
    qd_status status = qd_side_file_load(list, &w->text);
    if (status == QD_OK) status = describe_empty_objects(w, w->text.data, &object, &file);
    qd_text_free(&object);
    qd_text_free(&file);
    return status;
}

static qd_status write_index(dcp_writer *w) {
    /* Megatron would take all_local_plans as leave to reuse this index for its own chunks. */
    static const char *const replaced[] = {"state_dict_metadata", "planner_data", "storage_data",
                                           "all_local_plans", NULL};
    qd_arena *arena = w->arena;
    qd_py *state = QD_PY_DICT_OF(arena, qd_py_new_string(arena, replaced[0]), w->entries,
                                 qd_py_new_string(arena, replaced[1]), w->nesting,
                                 qd_py_new_string(arena, replaced[2]), w->storage_data);
    const qd_py *original = qd_py_state(w->original.root);
    for (size_t i = 0; i < qd_py_entries(original); i++) {
        const char *key = qd_py_string(qd_py_key(original, i));
        if (key && !qd_matches_any(key, replaced))
            QD_TRY(qd_py_put(arena, state, qd_py_key(original, i), qd_py_value(original, i)));
    }
    qd_py *root = qd_py_new_instance(arena, qd_py_new_global(arena, METADATA_MODULE, "Metadata"), state);
    const char *member = qd_arena_format(arena, "%s" QD_DCP_INDEX, w->prefix);
    QD_NEED(root && member);
    w->text.length = 0;
    QD_TRY(qd_pickle_write(root, 4, &w->text));
    return qd_tree_add_bytes(w->tree, member, w->text.data, w->text.length);
}

static qd_status read_original(dcp_writer *w) {
    const qd_side_file *form = qd_model_find_file(w->model, QD_DCP_INDEX_FORM);
    if (!form) return QD_OK;
    QD_TRY(qd_side_file_load(form, &w->text));
    qd_store store = {QD_STORE_MEMORY, "", form->name, w->text.length, .bytes = w->text.data};
    QD_TRY_IN(
        qd_dcp_index_read(&(qd_reader){0},
                          (qd_range){.store = &store, .offset_bytes = 0, .size_bytes = store.size_bytes},
                          &w->original),
        "%s", form->name);
    return QD_OK;
}

static qd_status add_leftovers(const dcp_writer *w) {
    for (size_t i = 0; i < w->model->files.count; i++) {
        const qd_side_file *file = &w->model->files.items[i];
        if (!qd_starts_with(file->name, QD_LEFTOVER_FORM)) continue;
        const char *member =
            qd_arena_format(w->arena, "%s%s", w->prefix, file->name + strlen(QD_LEFTOVER_FORM));
        QD_NEED(member);
        QD_TRY(qd_tree_add_file(w->tree, member, file));
    }
    return QD_OK;
}

static qd_status lay_out(dcp_writer *w, qd_distributed_writer *writer) {
    QD_TRY(read_original(w));
    QD_TRY(qd_names_index(w->model, &w->names));
    QD_TRY(qd_find_stacks(w->model, w->arena, &w->stacks));
    QD_TRY(add_leftovers(w));
    QD_TRY(lay_out_files(w, writer));
    w->words = make_vocabulary(w->arena);
    w->entries = qd_py_new(w->arena, QD_PY_DICT);
    w->storage_data = qd_py_new(w->arena, QD_PY_DICT);
    QD_TRY(keep_original_nesting(w));
    QD_TRY(describe_original_entries(w));
    QD_TRY(describe_new_tensors(w));
    QD_TRY(add_empty_objects(w));
    return write_index(w);
}

qd_status qd_dcp_lay_out(qd_sink *sink, qd_tree_writer *tree, const char *prefix,
                         qd_distributed_writer *writer) {
    dcp_writer w = {.sink = sink, .model = sink->model, .tree = tree, .prefix = prefix};
    w.arena = &w.original.arena;
    qd_status status = lay_out(&w, writer);
    qd_text_free(&w.text);
    qd_names_free(&w.names);
    qd_arena_free(w.arena);
    return status;
}

static qd_status write_zips(const void *context, int fd) {
    (void)fd;
    const data_file *file = context;
    for (size_t i = 0; i < file->n_zips; i++) {
        QD_TRY(qd_check_stop_while_writing(i + 1));
        QD_TRY(qd_torch_write(file->zips[i]));
    }
    return QD_OK;
}

qd_status qd_distributed_finish(const qd_distributed_writer *writer) {
    for (size_t i = 0; i < writer->n_files; i++) {
        QD_TRY(qd_check_stop_while_writing(i + 1));
        QD_TRY(qd_tree_write_at(writer->files[i].place, write_zips, &writer->files[i]));
    }
    return QD_OK;
}
