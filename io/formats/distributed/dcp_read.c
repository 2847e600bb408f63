#include "dcp.h"

#include "arithmetic.h"
#include "boxes.h"
#include "file.h"
#include "file_roles.h"
#include "names.h"
#include "stop.h"
#include "torch.h"

#include <stdlib.h>
#include <string.h>

static int compare_items(const void *a, const void *b) {
    const qd_dcp_item *left = a, *right = b;
    int order = strcmp(left->name, right->name);
    if (order) return order;
    if (!left->origin || !right->origin) return !right->origin - !left->origin;
    if (left->n_dims != right->n_dims) return left->n_dims < right->n_dims ? -1 : 1;
    return memcmp(left->origin, right->origin, left->n_dims * sizeof *left->origin);
}

/* The length comes first, since any number of items may share one string. */
static const char *short_string(const qd_py *value) {
    return qd_py_is(value, QD_PY_STRING) && value->count <= QD_MAX_NAME_BYTES ? qd_py_string(value) : NULL;
}

static qd_status read_item(qd_arena *arena, const qd_py *key, const qd_py *place, qd_dcp_item *item) {
    item->name = short_string(qd_py_attribute(key, "fqn"));
    if (!item->name)
        return qd_fail("a chunk has no name of at most %d bytes; " QD_DAMAGED, QD_MAX_NAME_BYTES);
    item->file = short_string(qd_py_attribute(place, "relative_path"));
    if (!item->file || !qd_py_count(qd_py_attribute(place, "offset"), &item->offset_bytes) ||
        !qd_py_count(qd_py_attribute(place, "length"), &item->size_bytes))
        return qd_fail(
            "'%s': it has no place in a file; only what torch's FileSystemWriter saves can be read",
            item->name);
    if (!qd_is_inner_path(item->file))
        return qd_fail("'%s': its path '%s' leaves the checkpoint's folder; do not trust this checkpoint",
                       item->name, item->file);
    const qd_py *transforms = qd_py_attribute(place, "transform_descriptors");
    if (qd_py_length(transforms) > 0) {
        const char *transform = short_string(qd_py_item(transforms, 0));
        return qd_fail("'%s': it is compressed or transformed by the extension '%s', which qdist does not "
                       "undo; save it again without extensions",
                       item->name, transform ? transform : "?");
    }
    const qd_py *offset = qd_py_attribute(key, "offset");
    if (!offset || qd_py_is(offset, QD_PY_NONE)) return QD_OK;
    uint64_t origin[QD_MAX_DIMS];
    if (!qd_py_shape(offset, origin, &item->n_dims))
        return qd_fail("tensor '%s': a chunk's offset is not a list of counts; " QD_DAMAGED, item->name);
    QD_NEED(item->origin = qd_arena_copy(arena, origin, item->n_dims * sizeof *origin));
    return QD_OK;
}

qd_status qd_dcp_index_read(qd_reader *reader, qd_range range, qd_dcp_index *index) {
    QD_TRY(qd_pickle_parse(reader, range, &index->arena, &index->root, NULL));
    index->entries = qd_py_attribute(index->root, "state_dict_metadata");
    const qd_py *places = qd_py_attribute(index->root, "storage_data");
    if (!places || !(qd_py_is(index->entries, QD_PY_DICT) || qd_py_is_object(index->entries)))
        return qd_fail("it does not describe a distributed checkpoint; " QD_DAMAGED);
    for (size_t i = 0; i < qd_py_entries(index->entries); i++)
        if (!short_string(qd_py_key(index->entries, i)))
            return qd_fail("an entry's name is not text of at most %d bytes; rename it", QD_MAX_NAME_BYTES);
    index->n_items = qd_py_entries(places);
    QD_NEW(&index->arena, index->items, index->n_items);
    for (size_t i = 0; i < index->n_items; i++)
        QD_TRY(read_item(&index->arena, qd_py_key(places, i), qd_py_value(places, i), &index->items[i]));
    qsort(index->items, index->n_items, sizeof *index->items, compare_items);
    return QD_OK;
}

qd_dcp_item *qd_dcp_find(const qd_dcp_index *index, const char *name, const uint64_t *origin, size_t n_dims) {
    if (index->n_items == 0) return NULL;
    return bsearch(&(qd_dcp_item){.name = name, .origin = origin, .n_dims = n_dims}, index->items,
                   index->n_items, sizeof *index->items, compare_items);
}

bool qd_dcp_is_bytes(const qd_py *entry) {
    return qd_py_has_class(entry, "torch.distributed.checkpoint.metadata.BytesStorageMetadata");
}

enum { MAX_CHUNKS = 10 * 1000 * 1000 };
#define MAX_ENTRY_BYTES (2048 * QD_MIB)

/* A chunk that is not empty, or a byte entry. */
typedef struct {
    const qd_dcp_item *item;
    qd_box *box; /* of a chunk */
    qd_dtype dtype;
    uint64_t joined_offset_bytes; /* of a byte entry */
} piece;

typedef struct {
    qd_box *items;
    size_t count;
} box_list;

typedef struct {
    qd_tree *tree;
    qd_model *model;
    const char *prefix;
    qd_dcp_index index;
    QD_LIST(piece) pieces;
    QD_LIST(box_list) boxes; /* one list for each tensor added */
    uint64_t n_chunks, n_entries, entry_bytes;
    char *joined_entries;
} dcp_reader;

static qd_status take_item(dcp_reader *r, const char *name, const uint64_t *origin, size_t n_dims,
                           const qd_dcp_item **taken) {
    qd_dcp_item *item = qd_dcp_find(&r->index, name, origin, n_dims);
    if (!item)
        return qd_fail("no file is recorded for %s; the checkpoint is incomplete, so save it again",
                       origin ? "one of its chunks" : "it");
    if (item->is_taken)
        return qd_fail("%s; the checkpoint is damaged, so save it again",
                       origin ? "its chunks overlap, for two start at one place" : "it is listed twice");
    item->is_taken = true;
    *taken = item;
    return QD_OK;
}

static qd_status list_byte_entry(dcp_reader *r, const char *name) {
    piece entry = {.joined_offset_bytes = r->entry_bytes};
    QD_TRY(take_item(r, name, NULL, 0, &entry.item));
    if (!qd_within(r->entry_bytes, entry.item->size_bytes, MAX_ENTRY_BYTES))
        return qd_fail("with it the entries that are not tensors pass the limit of 2 GiB; save large data as "
                       "tensors");
    r->entry_bytes += entry.item->size_bytes;
    r->n_entries++;
    QD_APPEND(r->pieces, entry);
    return QD_OK;
}

static bool is_empty(const qd_py *chunk) {
    const qd_py *sizes = qd_py_attribute(chunk, "sizes");
    for (size_t i = 0; i < qd_min(qd_py_length(sizes), QD_MAX_DIMS); i++) {
        uint64_t size;
        if (qd_py_count(qd_py_item(sizes, i), &size) && size == 0) return true;
    }
    return false;
}

static qd_status list_chunk(dcp_reader *r, const qd_tensor *tensor, const qd_py *chunk, box_list *boxes) {
    uint64_t origin[QD_MAX_DIMS], extent[QD_MAX_DIMS];
    size_t n_origin, n_dims;
    if (!qd_py_shape(qd_py_attribute(chunk, "offsets"), origin, &n_origin) ||
        !qd_py_shape(qd_py_attribute(chunk, "sizes"), extent, &n_dims) || n_origin != n_dims ||
        n_dims != tensor->n_dims)
        return qd_fail("a chunk does not have its axes; " QD_DAMAGED);
    piece listed = {.box = &boxes->items[boxes->count++], .dtype = tensor->dtype};
    QD_TRY(take_item(r, tensor->name, origin, n_dims, &listed.item));
    listed.box->origin = listed.item->origin;
    QD_NEED(listed.box->extent = qd_arena_copy(&r->index.arena, extent, n_dims * sizeof *extent));
    QD_APPEND(r->pieces, listed);
    return QD_OK;
}

static qd_status list_chunks(dcp_reader *r, const qd_tensor *tensor, const qd_py *chunks) {
    size_t n_chunks = qd_py_length(chunks);
    if ((r->n_chunks += n_chunks) > MAX_CHUNKS)
        return qd_fail("with it the checkpoint passes the limit of %d chunks; save it in fewer", MAX_CHUNKS);
    box_list boxes = {0};
    size_t n_filled = 0;
    for (size_t i = 0; i < n_chunks; i++) n_filled += !is_empty(qd_py_item(chunks, i));
    QD_NEW(&r->index.arena, boxes.items, n_filled);
    for (size_t i = 0; i < n_chunks; i++)
        if (!is_empty(qd_py_item(chunks, i))) QD_TRY(list_chunk(r, tensor, qd_py_item(chunks, i), &boxes));
    QD_APPEND(r->boxes, boxes);
    return QD_OK;
}

static qd_status list_tensor(dcp_reader *r, const char *name, const qd_py *entry) {
    const qd_py *properties = qd_py_attribute(entry, "properties");
    const char *global = qd_py_global(qd_py_item(qd_py_state(properties), 0));
    if (!global) global = qd_py_global(qd_py_attribute(properties, "dtype"));
    uint64_t shape[QD_MAX_DIMS];
    size_t n_dims;
    if (!global || !qd_py_shape(qd_py_attribute(entry, "size"), shape, &n_dims))
        return qd_fail("'%s': it is neither bytes nor a tensor of at most %d axes; " QD_DAMAGED, name,
                       QD_MAX_DIMS);
    qd_dtype dtype;
    qd_tensor *tensor;
    QD_TRY_IN(qd_torch_dtype(global, &dtype), "tensor '%s'", name);
    QD_TRY(qd_model_add_tensor(r->model, name, dtype, shape, n_dims, &tensor));
    QD_TRY_IN(list_chunks(r, tensor, qd_py_attribute(entry, "chunks")), "tensor '%s'", name);
    return QD_OK;
}

static qd_status list_pieces(dcp_reader *r, qd_range range) {
    QD_TRY(qd_dcp_index_read(r->tree->reader, range, &r->index));
    for (size_t i = 0; i < qd_py_entries(r->index.entries); i++) {
        const char *name = qd_py_string(qd_py_key(r->index.entries, i));
        const qd_py *entry = qd_py_value(r->index.entries, i);
        if (qd_dcp_is_bytes(entry)) {
            QD_TRY_IN(list_byte_entry(r, name), "entry '%s'", name);
        } else {
            QD_TRY(list_tensor(r, name, entry));
        }
    }
    return QD_OK;
}

/* Megatron may save a layer's chunk without the stacking axis, so axes of one element are passed over. */
static bool match_axes(const qd_torch_bare *bare, const uint64_t *extent, size_t n_dims, uint64_t *strides) {
    size_t next = 0;
    for (size_t i = 0; i < n_dims; i++) {
        if (extent[i] == 1) continue;
        while (next < bare->n_dims && bare->shape[next] == 1) next++;
        if (next == bare->n_dims || bare->shape[next] != extent[i]) return false;
        strides[i] = bare->strides[next++];
    }
    while (next < bare->n_dims && bare->shape[next] == 1) next++;
    return next == bare->n_dims;
}

static qd_status explain_chunk(dcp_reader *r, qd_range file, uint64_t offset_bytes) {
    char head[10];
    if (qd_within(offset_bytes, sizeof head, file.size_bytes) &&
        qd_range_read(r->tree->reader, file, offset_bytes, sizeof head, head) == QD_OK &&
        memcmp(head + 4, "\0\0\0\0{\"", 6) == 0)
        return qd_fail(
            "it was saved with serialization_format=SAFETENSORS, which torch's own reader does not "
            "load either; save it again with the default");
    return QD_FAILED;
}

static qd_status read_chunk(dcp_reader *r, const piece *chunk, qd_range file) {
    qd_range range = qd_subrange(file, chunk->item->offset_bytes, chunk->item->size_bytes);
    qd_torch_bare bare;
    qd_status status = qd_torch_read_bare(r->tree->reader, r->model, range, &bare);
    if (status != QD_OK)
        return status == QD_STOPPED ? status : explain_chunk(r, file, chunk->item->offset_bytes);
    if (bare.dtype != chunk->dtype)
        return qd_fail("a chunk is %s where " QD_DCP_INDEX
                       " says %s; the files are of different saves, so copy "
                       "the folder again",
                       qd_dtype_name(bare.dtype), qd_dtype_name(chunk->dtype));
    qd_box *box = chunk->box;
    uint64_t *strides;
    QD_NEW(&r->index.arena, strides, chunk->item->n_dims);
    if (!match_axes(&bare, box->extent, chunk->item->n_dims, strides))
        return qd_fail("a chunk's shape is not what " QD_DCP_INDEX
                       " says; the files are of different saves, so "
                       "copy the folder again");
    *box = (qd_box){.bytes = bare.box.bytes,
                    .origin = box->origin,
                    .extent = box->extent,
                    .strides = strides,
                    .flags = bare.box.flags,
                    .crc = bare.box.crc};
    return QD_OK;
}

static qd_status read_piece(dcp_reader *r, const piece *current, const qd_dcp_item *previous) {
    const qd_dcp_item *item = current->item;
    qd_tree_member *member = qd_tree_find(r->tree, r->prefix, item->file);
    if (!member)
        return qd_fail("this file is missing, so the checkpoint is incomplete; copy it, or save again");
    QD_TRY(qd_tree_use(r->tree, member));
    if (!qd_within(item->offset_bytes, item->size_bytes, member->range.size_bytes))
        return qd_fail(
            "the file is truncated before its end, so the checkpoint is incomplete; copy it again, or "
            "save again");
    /* Besides being wrong, shared bytes would let a small file cost any amount of time. */
    if (previous && strcmp(previous->file, item->file) == 0 &&
        previous->offset_bytes + previous->size_bytes > item->offset_bytes)
        return qd_fail("its bytes overlap those of '%s'; the checkpoint is damaged, so save it again",
                       previous->name);
    if (current->box) return read_chunk(r, current, member->range);
    return qd_range_read(r->tree->reader, member->range, item->offset_bytes, item->size_bytes,
                         r->joined_entries + current->joined_offset_bytes);
}

static int compare_places(const void *a, const void *b) {
    const qd_dcp_item *left = ((const piece *)a)->item, *right = ((const piece *)b)->item;
    int order = strcmp(left->file, right->file);
    if (order) return order;
    if (left->offset_bytes != right->offset_bytes) return left->offset_bytes < right->offset_bytes ? -1 : 1;
    return (left->size_bytes > right->size_bytes) - (left->size_bytes < right->size_bytes);
}

/* In the order of their places, since the files may be many or lie in one gzip stream. */
static qd_status read_pieces(dcp_reader *r) {
    piece *pieces = r->pieces.items;
    if (!pieces) return QD_OK;
    qsort(pieces, r->pieces.count, sizeof *pieces, compare_places);
    QD_NEW(&r->model->arena, r->joined_entries, r->entry_bytes);
    for (size_t i = 0; i < r->pieces.count; i++) {
        QD_TRY(qd_check_stop());
        QD_TRY_IN(read_piece(r, &pieces[i], i ? pieces[i - 1].item : NULL), "%s/%s%s: %s '%s'",
                  r->tree->label, r->prefix, pieces[i].item->file, pieces[i].box ? "tensor" : "entry",
                  pieces[i].item->name);
    }
    if (r->n_entries == 0) return QD_OK;
    return qd_model_add_file(
        r->model,
        (qd_side_file){.name = QD_DCP_BYTES_FORM, .size_bytes = r->entry_bytes, .bytes = r->joined_entries});
}

static qd_status assemble_tensors(dcp_reader *r, const qd_store *index_store) {
    for (size_t i = 0; i < r->boxes.count; i++) {
        qd_tensor *tensor = &r->model->tensors.items[r->model->tensors.count - r->boxes.count + i];
        tensor->parts[0].store = index_store; /* until it has a chunk */
        QD_TRY_IN(qd_array_set_boxes(&r->model->arena, tensor->parts, r->boxes.items[i].items,
                                     r->boxes.items[i].count),
                  "tensor '%s'", tensor->name);
    }
    return QD_OK;
}

/* A rank with nothing to save leaves an empty file, and an earlier save from more ranks leaves full ones. */
static qd_status pass_over_other_files(dcp_reader *r) {
    for (size_t i = 0; i < r->index.n_items; i++) {
        const qd_dcp_item *item = &r->index.items[i];
        qd_tree_member *member = item->is_taken ? NULL : qd_tree_find(r->tree, r->prefix, item->file);
        if (member) QD_TRY(qd_tree_use(r->tree, member));
    }
    qd_tree_span span = qd_tree_under(r->tree, r->prefix);
    for (qd_tree_member *member = span.first; member != span.end; member++) {
        const char *name = member->name + strlen(r->prefix);
        /* Those in a subfolder are another checkpoint's, and so side files. */
        if (member->is_used || strchr(name, '/') || !qd_ends_with(name, QD_DCP_DATA_ENDING)) continue;
        QD_TRY(qd_tree_use(r->tree, member));
        if (member->range.size_bytes == 0) continue;
        QD_NEED(name = qd_arena_format(&r->model->arena, QD_LEFTOVER_FORM "%s", name));
        QD_TRY(qd_tree_keep(r->tree, member, name));
    }
    return QD_OK;
}

static qd_status explain_missing_index(const qd_tree *tree, const char *prefix) {
    if (qd_tree_find(tree, prefix, "__0" QD_DCP_INDEX))
        return qd_fail("%s/%s: it has per-rank metadata such as __0" QD_DCP_INDEX
                       ", which does not say how the "
                       "ranks' parts join; save it again with use_collectives=True",
                       tree->label, prefix);
    return qd_fail("%s/%s" QD_DCP_INDEX
                   ": this file is missing, so the checkpoint is incomplete: the save did "
                   "not finish, or a copy left out this hidden file",
                   tree->label, prefix);
}

static qd_status read_checkpoint(dcp_reader *r) {
    qd_tree_member *index = qd_tree_find(r->tree, r->prefix, QD_DCP_INDEX);
    if (!index) return explain_missing_index(r->tree, r->prefix);
    QD_TRY(qd_tree_keep(r->tree, index, QD_DCP_INDEX_FORM));
    QD_TRY_IN(list_pieces(r, index->range), "%s/%s", r->tree->label, index->name);
    QD_TRY(read_pieces(r));
    QD_TRY_IN(assemble_tensors(r, index->range.store), "%s/%s", r->tree->label, index->name);
    return pass_over_other_files(r);
}

qd_status qd_dcp_read(qd_tree *tree, const char *prefix) {
    dcp_reader r = {.tree = tree, .model = tree->model, .prefix = prefix};
    qd_status status = read_checkpoint(&r);
    free(r.pieces.items);
    free(r.boxes.items);
    qd_arena_free(&r.index.arena);
    return status;
}
