#include "safetensors.h"

#include "arithmetic.h"
#include "file.h"
#include "json_text.h"
#include "method.h"
#include "reader.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    qd_model *model;
    qd_range range;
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
    tensor->parts[0].store = reader->range.store;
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
    uint64_t end = reader->data_start_bytes,
             size_bytes = reader->range.offset_bytes + reader->range.size_bytes;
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

static qd_status read_header(header_reader *reader, qd_reader *file, char **header) {
    const char *path = reader->range.store->label;
    qd_model *model = reader->model;
    uint64_t length;
    QD_TRY(qd_range_read(file, reader->range, 0, sizeof length, &length));
    if (length > QD_SAFETENSORS_MAX_HEADER_BYTES)
        return qd_fail("%s: its header passes safetensors' limit of 100 MB; " QD_DAMAGED, path);
    if (!qd_within(sizeof length, length, reader->range.size_bytes))
        return qd_fail("%s: truncated inside its header; copy or download it again", path);
    QD_NEED(*header = malloc(length + 1));
    QD_TRY(qd_range_read(file, reader->range, sizeof length, length, *header));
    reader->data_start_bytes = reader->range.offset_bytes + sizeof length + length;
    size_t first = model->tensors.count;
    if (qd_json_each_member(*header, length, read_entry, reader) != QD_OK) {
        qd_prefix_message("%s: header", path);
        return qd_fail_as_damaged();
    }
    QD_TRY_IN(check_coverage(reader, model->tensors.items + first, model->tensors.count - first), "%s", path);
    qd_text_add(reader->metadata_lines, "\n");
    return QD_OK;
}

qd_status qd_safetensors_read_range(qd_range range, qd_model *model, qd_text *metadata_lines) {
    header_reader reader = {.model = model, .range = range, .metadata_lines = metadata_lines};
    qd_reader file = {0};
    char *header = NULL;
    qd_status status = read_header(&reader, &file, &header);
    free(header);
    qd_reader_close(&file);
    return status;
}

qd_status qd_safetensors_read(const char *path, qd_model *model, qd_text *metadata_lines) {
    qd_range range;
    QD_TRY(qd_add_file_range(model, path, &range));
    return qd_safetensors_read_range(range, model, metadata_lines);
}

/* A line goes into a header as it is, and may come from an archive that something else wrote. */
static qd_status check_line(const char *line) {
    json_object *object;
    if (!*line) return QD_OK;
    QD_TRY(qd_json_parse(line, strlen(line), &object));
    bool is_metadata = qd_safetensors_is_metadata(object);
    json_object_put(object);
    return is_metadata ? QD_OK : qd_fail("a line is not a map of strings; " QD_DAMAGED);
}

qd_status qd_safetensors_metadata_load(const qd_model *model, qd_safetensors_metadata *metadata) {
    const qd_side_file *file = qd_model_find_file(model, QD_SAFETENSORS_METADATA_FILE);
    if (!file) return QD_OK;
    QD_TRY(qd_side_file_load(file, &metadata->text));
    for (char *line = metadata->text.data, *end; (end = strchr(line, '\n')); line = end + 1) {
        *end = '\0';
        QD_TRY_IN(check_line(line), "%s: %s", model->path, file->name);
        QD_APPEND(metadata->lines, line);
    }
    return QD_OK;
}

const char *qd_safetensors_metadata_of(const qd_safetensors_metadata *metadata, size_t shard) {
    return shard < metadata->lines.count ? metadata->lines.items[shard] : "{\"format\":\"pt\"}";
}

void qd_safetensors_metadata_free(qd_safetensors_metadata *metadata) {
    qd_text_free(&metadata->text);
    free(metadata->lines.items);
}

/* Wider types first, which aligns every tensor. Otherwise the order is kept. */
static int compare_widths(const void *a, const void *b) {
    const qd_tensor *x = *(qd_tensor *const *)a, *y = *(qd_tensor *const *)b;
    uint64_t x_bits = qd_max(8, qd_dtype_bits(x->parts[0].dtype)),
             y_bits = qd_max(8, qd_dtype_bits(y->parts[0].dtype));
    if (x_bits != y_bits) return x_bits > y_bits ? -1 : 1;
    return (x > y) - (x < y);
}

static qd_status build_header(qd_text *header, qd_tensor **tensors, size_t n_tensors, const char *metadata,
                              uint64_t *data_bytes) {
    qd_text_repeat(header, '\0', sizeof(uint64_t));
    qd_text_add(header, "{");
    if (*metadata) qd_text_format(header, "\"" QD_SAFETENSORS_METADATA_KEY "\":%s", metadata);
    *data_bytes = 0;
    for (size_t i = 0; i < n_tensors; i++) {
        qd_array *data = &tensors[i]->parts[0];
        if (strcmp(tensors[i]->name, QD_SAFETENSORS_METADATA_KEY) == 0)
            return qd_fail("tensor '%s': safetensors reserves this name; drop it with --exclude",
                           tensors[i]->name);
        if (i > 0 || *metadata) qd_text_add(header, ",");
        qd_json_add_string(header, tensors[i]->name);
        qd_text_format(header, ":{\"dtype\":\"%s\",\"shape\":", qd_dtype_name(data->dtype));
        qd_text_add_shape(header, data->shape, data->n_dims);
        data->offset_bytes = *data_bytes;
        *data_bytes += qd_array_bytes(data);
        qd_text_format(header, ",\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", data->offset_bytes,
                       *data_bytes);
    }
    qd_text_add(header, "}");
    qd_text_repeat(header, ' ', qd_round_up(header->length, 8) - header->length);
    QD_TRY(qd_text_status(header));
    uint64_t length = header->length - sizeof length;
    if (length > QD_SAFETENSORS_MAX_HEADER_BYTES)
        return qd_fail(
            "its header would pass safetensors' limit of 100 MB; use --to hf with a smaller --shard-size");
    memcpy(header->data, &length, sizeof length);
    return QD_OK;
}

qd_status qd_safetensors_lay_out(qd_sink *sink, const char *name, qd_tensor **tensors, size_t n_tensors,
                                 const char *metadata) {
    qd_output_file *file;
    QD_TRY(qd_output_create(sink->output, name, QD_STORE_FILE, &file));
    qsort(tensors, n_tensors, sizeof *tensors, compare_widths);
    qd_text header = {0};
    uint64_t data_bytes = 0;
    qd_status status = build_header(&header, tensors, n_tensors, metadata, &data_bytes);
    if (status != QD_OK) qd_prefix_message("%s", file->store.label);
    if (status == QD_OK) status = qd_output_write(file, header.data, header.length, 0);
    uint64_t data_start_bytes = header.length;
    qd_text_free(&header);
    QD_TRY(status);
    for (size_t i = 0; i < n_tensors; i++) {
        qd_array *data = tensors[i]->parts;
        data->offset_bytes += data_start_bytes;
        if (data->store)
            QD_TRY(qd_output_write(file, data->store->bytes, qd_array_bytes(data), data->offset_bytes));
        data->store = &file->store;
    }
    return qd_output_seal(file, data_start_bytes + data_bytes);
}

/* The mark lies in __metadata__, which loaders ignore and which tools that save a model anew do not keep. */

#define MARK_KEY "qdist.quantization"

void qd_safetensors_read_mark(qd_model *model, const qd_text *metadata_lines) {
    qd_set_method(model, qd_find_method(metadata_lines->data, MARK_KEY));
}

/* A line is empty or a JSON object. */
static void add_marked(qd_text *out, const char *line, qd_method method) {
    const char *members = *line ? strchr(line, '{') + 1 : "\"format\":\"pt\"}";
    bool is_empty = members[strspn(members, " \t\r")] == '}';
    if (method == QD_FOREIGN)
        qd_text_format(out, "%s\n", line);
    else
        qd_text_format(out, "{\"" MARK_KEY "\":\"%s\"%s%s\n", qd_method_name(method), is_empty ? "" : ",",
                       members);
}

/* The line may have the mark of codes that are gone. */
static qd_status add_marked_anew(qd_text *out, const char *line, qd_method method) {
    if (!strstr(line, MARK_KEY)) {
        add_marked(out, line, method);
        return QD_OK;
    }
    json_object *object;
    QD_TRY(qd_json_parse(line, strlen(line), &object));
    json_object_object_del(object, MARK_KEY);
    const char *rest = json_object_to_json_string_ext(object, JSON_C_TO_STRING_NOSLASHESCAPE);
    if (rest) add_marked(out, rest, method);
    json_object_put(object);
    return rest ? QD_OK : qd_fail_memory();
}

qd_status qd_safetensors_write_mark(qd_model *model) {
    qd_safetensors_metadata metadata = {0};
    qd_text marked = {0};
    qd_status status = qd_safetensors_metadata_load(model, &metadata);
    for (size_t i = 0; status == QD_OK && i < qd_max(metadata.lines.count, 1); i++)
        status = add_marked_anew(&marked, qd_safetensors_metadata_of(&metadata, i), qd_method_of(model));
    size_t n_kept = 0;
    for (size_t i = 0; i < model->files.count; i++)
        if (strcmp(model->files.items[i].name, QD_SAFETENSORS_METADATA_FILE) != 0)
            model->files.items[n_kept++] = model->files.items[i];
    model->files.count = n_kept;
    if (status == QD_OK) status = qd_add_side_text(model, QD_SAFETENSORS_METADATA_FILE, &marked);
    qd_text_free(&marked);
    qd_safetensors_metadata_free(&metadata);
    return status;
}
