#include "dcp_index.h"

#include "file.h"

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
    return bsearch(&(qd_dcp_item){name, origin, n_dims}, index->items, index->n_items, sizeof *index->items,
                   compare_items);
}

bool qd_dcp_is_bytes(const qd_py *entry) {
    return qd_py_has_class(entry, "torch.distributed.checkpoint.metadata.BytesStorageMetadata");
}
