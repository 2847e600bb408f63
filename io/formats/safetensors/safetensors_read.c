#include "safetensors.h"

#include "arithmetic.h"
#include "file.h"
#include "json_text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    qd_model *model;
    const qd_store *store;
    uint64_t data_start_bytes;
    qd_text *metadata_lines;
    bool has_metadata;
} header_reader;

bool qd_safetensors_is_metadata(json_object *object) {
    if (!json_object_is_type(object, json_type_object)) return false;
    json_object_object_foreach(object, key, value) {
        if (!key || !json_object_is_type(value, json_type_string)) return false;
    }
    return true;
}

static qd_status read_metadata(header_reader *reader, const qd_json_member *member) {
    if (reader->has_metadata || (member->value && !qd_safetensors_is_metadata(member->value)))
        return qd_fail("its " QD_SAFETENSORS_METADATA_KEY
                       " is repeated or is not a map of strings; " QD_DAMAGED);
    reader->has_metadata = true;
    for (size_t i = 0; member->value && i < member->length; i++)
        qd_text_append(reader->metadata_lines, member->text[i] == '\n' ? " " : &member->text[i], 1);
    return QD_OK;
}

static qd_status read_entry(void *context, const qd_json_member *member) {
    header_reader *reader = context;
    const char *name = member->key, *dtype_name = qd_json_get_string(member->value, "dtype");
    if (strcmp(name, QD_SAFETENSORS_METADATA_KEY) == 0) return read_metadata(reader, member);
    uint64_t shape[QD_MAX_DIMS], range[2];
    size_t n_dims, n_offsets;
    qd_dtype dtype;
    bool has_shape = qd_json_get_counts(member->value, "shape", shape, QD_MAX_DIMS, &n_dims);
    if (!dtype_name || (!has_shape && n_dims <= QD_MAX_DIMS) ||
        !qd_json_get_counts(member->value, "data_offsets", range, 2, &n_offsets) || n_offsets != 2)
        return qd_fail(
            "tensor '%s': its header entry lacks a valid dtype, shape or data_offsets; " QD_DAMAGED, name);
    if (!qd_dtype_from_name(dtype_name, &dtype))
        return qd_fail("tensor '%s': unknown dtype '%s'; a newer qdist may know it", name, dtype_name);
    qd_tensor *tensor;
    QD_TRY(qd_model_add_tensor(reader->model, name, dtype, shape, n_dims, &tensor));
    if (range[1] < range[0] || range[1] - range[0] != qd_tensor_bytes(tensor))
        return qd_fail("tensor '%s': its shape and dtype need %" PRIu64
                       " bytes, but its data_offsets are %" PRIu64 " to %" PRIu64 "; " QD_DAMAGED,
                       name, qd_tensor_bytes(tensor), range[0], range[1]);
    tensor->parts[0].store = reader->store;
    tensor->parts[0].offset_bytes = reader->data_start_bytes + range[0];
    tensor->shard = (uint32_t)reader->model->tensors.count;
    return QD_OK;
}

/* Empty tensors share offsets, and keep the header's order among themselves: `shard` holds it for now. */
static int compare_places(const void *a, const void *b) {
    const qd_tensor *x = a, *y = b;
    uint64_t keys[][2] = {{x->parts[0].offset_bytes, y->parts[0].offset_bytes},
                          {qd_tensor_bytes(x), qd_tensor_bytes(y)},
                          {x->shard, y->shard}};
    for (size_t i = 0; i < QD_COUNT(keys); i++)
        if (keys[i][0] != keys[i][1]) return keys[i][0] < keys[i][1] ? -1 : 1;
    return 0;
}

static qd_status check_coverage(const header_reader *reader, qd_tensor *tensors, size_t n_tensors) {
    if (n_tensors > 0) qsort(tensors, n_tensors, sizeof *tensors, compare_places);
    uint64_t end = reader->data_start_bytes, size_bytes = reader->store->size_bytes;
    for (size_t i = 0; i < n_tensors; i++) {
        const qd_array *data = &tensors[i].parts[0];
        tensors[i].shard = 0;
        if (data->offset_bytes < end)
            return qd_fail("tensor '%s': its data overlaps that of '%s'; " QD_DAMAGED, tensors[i].name,
                           tensors[i ? i - 1 : 0].name);
        if (data->offset_bytes > end)
            return qd_fail("tensor '%s': there is a gap before its data; " QD_DAMAGED, tensors[i].name);
        end += qd_array_bytes(data);
        if (end > size_bytes)
            return qd_fail("tensor '%s': the file is truncated: it has %" PRIu64
                           " bytes, and this tensor ends at "
                           "%" PRIu64 "; copy or download it again",
                           tensors[i].name, size_bytes, end);
    }
    if (end < size_bytes)
        return qd_fail("it has %" PRIu64 " trailing bytes that its header does not describe; " QD_DAMAGED,
                       size_bytes - end);
    return QD_OK;
}

static qd_status read_header(header_reader *reader, int fd, char **header) {
    const char *path = reader->store->label;
    qd_model *model = reader->model;
    uint64_t length;
    QD_TRY(qd_read_at(fd, &length, sizeof length, 0, path));
    if (length > QD_SAFETENSORS_MAX_HEADER_BYTES)
        return qd_fail("%s: its header passes safetensors' limit of 100 MB; " QD_DAMAGED, path);
    if (!qd_within(sizeof length, length, reader->store->size_bytes))
        return qd_fail("%s: truncated inside its header; copy or download it again", path);
    QD_NEED(*header = malloc(length + 1));
    QD_TRY(qd_read_at(fd, *header, length, sizeof length, path));
    reader->data_start_bytes = sizeof length + length;
    size_t first = model->tensors.count;
    if (qd_json_each_member(*header, length, read_entry, reader) != QD_OK)
        return qd_prefix_message("%s: header", path), qd_fail_as_damaged();
    QD_TRY_IN(check_coverage(reader, model->tensors.items + first, model->tensors.count - first), "%s", path);
    qd_text_add(reader->metadata_lines, "\n");
    return QD_OK;
}

qd_status qd_safetensors_read(const char *path, qd_model *model, qd_text *metadata_lines) {
    qd_store *store;
    int fd;
    QD_TRY(qd_add_file_store(model, path, QD_STORE_FILE, &store));
    QD_TRY(qd_open_input(path, &fd, &store->size_bytes));
    header_reader reader = {.model = model, .store = store, .metadata_lines = metadata_lines};
    char *header = NULL;
    qd_status status = read_header(&reader, fd, &header);
    free(header);
    close(fd);
    return status;
}
