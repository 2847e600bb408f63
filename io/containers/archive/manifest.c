#include "manifest.h"

#include "arithmetic.h"
#include "json_text.h"
#include "stop.h"
#include "stored.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_LINE_BYTES = 64 << 20, MAX_SLICE_ELEMENTS = 1 << 26, ERROR_WIDTH = 23 };

static qd_status bad_field(const char *key) {
    return qd_fail("the manifest's \"%s\" is missing or wrong; " QD_DAMAGED, key);
}

static qd_status check_version(const json_object *header, uint64_t *version) {
    const char *format = qd_json_get_string(header, "format");
    if (!format || strcmp(format, "qdist") != 0) return bad_field("format");
    if (!qd_json_get_count(header, "version", version) || *version == 0) return bad_field("version");
    if (*version > QD_ARCHIVE_VERSION)
        return qd_fail("it has format version %" PRIu64 ", and this qdist reads up to %d; use a newer qdist",
                       *version, QD_ARCHIVE_VERSION);
    return QD_OK;
}

qd_status qd_manifest_check_version(const char *text, size_t length) {
    const char *end = memchr(text, '\n', length);
    json_object *header = NULL;
    uint64_t version = 0;
    if (end && qd_json_parse(text, (size_t)(end - text), &header) == QD_OK) check_version(header, &version);
    json_object_put(header);
    return version > QD_ARCHIVE_VERSION ? QD_FAILED : QD_OK;
}

static qd_status read_header(qd_manifest_reader *reader, const json_object *line) {
    qd_model *model = reader->model;
    uint64_t version;
    QD_TRY(check_version(line, &version));
    model->format_version = (unsigned)version;
    const char *source_format = qd_json_get_string(line, "source_format");
    if (!source_format) return bad_field("source_format");
    QD_NEED(model->source_format = qd_arena_string(&model->arena, source_format));
    json_object *recipe = qd_json_get(line, "recipe", json_type_object);
    if (recipe) {
        const char *text = json_object_to_json_string(recipe);
        QD_NEED(text && (model->recipe_json = qd_arena_string(&model->arena, text)));
    }
    if (!qd_json_get_count(line, "tensors", &reader->n_tensor_lines)) return bad_field("tensors");
    if (!qd_json_get_count(line, "files", &reader->n_file_lines)) return bad_field("files");
    return QD_OK;
}

static qd_status read_extent(const json_object *line, const char *key, qd_extent *extent) {
    uint64_t pair[2];
    size_t n;
    if (!qd_json_get_counts(line, key, pair, 2, &n) || n != 2) return bad_field(key);
    *extent = (qd_extent){.n_rows = pair[0], .n_cols = pair[1]};
    return QD_OK;
}

static qd_status read_grid(const json_object *line, qd_tensor *tensor) {
    qd_extent view, slice;
    QD_TRY(read_extent(line, "view", &view));
    QD_TRY(read_extent(line, "slice", &slice));
    uint64_t area;
    if (!qd_multiply(view.n_rows, view.n_cols, &area) || area != qd_tensor_elements(tensor) ||
        qd_max(view.n_rows, view.n_cols) > QD_MAX_ELEMENTS ||
        (qd_dtype_bits(tensor->dtype) < 8 && view.n_rows != 1))
        return bad_field("view");
    if (!qd_multiply(slice.n_rows, slice.n_cols, &area) || area == 0 || area > MAX_SLICE_ELEMENTS)
        return bad_field("slice");
    tensor->view = view;
    tensor->slice = slice;
    return QD_OK;
}

static qd_status read_parts(qd_manifest_reader *reader, const json_object *line, qd_tensor *tensor) {
    const char *scheme = qd_json_get_string(line, "scheme");
    if (!scheme) return bad_field("scheme");
    qd_spec spec;
    if (qd_spec_parse(scheme, &spec) != QD_OK)
        return qd_fail("this qdist does not know its scheme '%s'; use a newer qdist", scheme);
    qd_codec codec;
    if (qd_codec_open(&codec, &spec, (qd_matrix){.dtype = tensor->dtype, .view = tensor->view}) != QD_OK ||
        codec.is_open || codec.is_fallback)
        return bad_field("scheme");
    if (!qd_falls_on_cells(tensor->slice, codec.cell, tensor->view)) return bad_field("slice");
    if (tensor > reader->model->tensors.items) tensor->scheme = tensor[-1].scheme; /* to share, if the same */
    QD_TRY(qd_tensor_set_codec(tensor, &codec, &reader->model->arena));
    json_object *parts = qd_json_get(line, "parts", json_type_array);
    if (!parts || json_object_array_length(parts) != tensor->n_parts) return bad_field("parts");
    for (size_t i = 0; i < tensor->n_parts; i++) {
        qd_array *part = &tensor->parts[i];
        const json_object *entry = json_object_array_get_idx(parts, i);
        const char *dtype = qd_json_get_string(entry, "dtype");
        if (!dtype || strcmp(dtype, qd_dtype_name(part->dtype)) != 0) return bad_field("dtype");
        uint64_t n_bytes;
        if (!qd_json_get_count(entry, "bytes", &n_bytes) || n_bytes != qd_array_bytes(part))
            return bad_field("bytes");
        if (!qd_json_get_count(entry, "offset", &part->offset_bytes) ||
            !qd_within(part->offset_bytes, n_bytes, reader->store->size_bytes))
            return bad_field("offset");
        part->store = reader->store;
    }
    return QD_OK;
}

static qd_status read_details(qd_manifest_reader *reader, const json_object *line, qd_tensor *tensor) {
    qd_model *model = reader->model;
    QD_TRY(read_grid(line, tensor));
    QD_TRY(read_parts(reader, line, tensor));
    json_object *rel_error = qd_json_get(line, "rel_error", json_type_double);
    if (!rel_error || !isfinite(tensor->rel_error = json_object_get_double(rel_error)))
        return bad_field("rel_error");
    json_object *mean_row_error = qd_json_get(line, "mean_row_error", json_type_double);
    if (mean_row_error) tensor->mean_row_error = json_object_get_double(mean_row_error);
    uint64_t shard;
    if (!qd_json_get_count(line, "shard", &shard) || shard > UINT32_MAX) return bad_field("shard");
    tensor->shard = (uint32_t)shard;
    const char *reason = qd_json_get_string(line, "reason");
    if (reason) QD_NEED(tensor->reason = qd_arena_string(&model->arena, reason));

    json_object *tied = qd_json_get(line, "tied", json_type_array);
    size_t owner = model->tensors.count - 1;
    for (size_t i = 0; tied && i < json_object_array_length(tied); i++) {
        const char *name = qd_json_as_string(json_object_array_get_idx(tied, i));
        QD_TRY(name ? qd_model_add_tied_name(model, name, owner) : bad_field("tied"));
    }
    return QD_OK;
}

static qd_status read_tensor(qd_manifest_reader *reader, const json_object *line) {
    const char *name = qd_json_get_string(line, "name"), *dtype_name = qd_json_get_string(line, "dtype");
    qd_dtype dtype;
    uint64_t shape[QD_MAX_DIMS];
    size_t n_dims;
    if (!name) return bad_field("name");
    if (!dtype_name || !qd_dtype_from_name(dtype_name, &dtype)) return bad_field("dtype");
    if (!qd_json_get_counts(line, "shape", shape, QD_MAX_DIMS, &n_dims)) return bad_field("shape");
    qd_tensor *tensor;
    QD_TRY(qd_model_add_tensor(reader->model, name, dtype, shape, n_dims, &tensor));
    QD_TRY_IN(read_details(reader, line, tensor), "tensor '%s'", name);
    return QD_OK;
}

static qd_status read_file(qd_manifest_reader *reader, const json_object *line) {
    qd_side_file file = {.name = qd_json_get_string(line, "file"), .store = reader->store};
    if (!file.name || !qd_json_get_count(line, "bytes", &file.size_bytes)) return bad_field("file");
    return qd_model_add_file(reader->model, file);
}

static qd_status read_line(qd_manifest_reader *reader) {
    json_object *line;
    uint64_t number = reader->n_lines++;
    QD_TRY_IN(qd_json_parse(reader->pending.data, reader->pending.length, &line), "manifest line %" PRIu64,
              number + 1);
    reader->pending.length = 0;
    qd_status status = number == 0                        ? read_header(reader, line)
                       : number <= reader->n_tensor_lines ? read_tensor(reader, line)
                                                          : read_file(reader, line);
    json_object_put(line);
    return status;
}

qd_status qd_manifest_read(void *context, const void *bytes, size_t n_bytes) {
    qd_manifest_reader *reader = context;
    for (const char *at = bytes, *end = at + n_bytes; at < end;) {
        const char *newline = memchr(at, '\n', (size_t)(end - at)), *next = newline ? newline + 1 : end;
        qd_text_append(&reader->pending, at, (size_t)(next - at));
        QD_TRY(qd_text_status(&reader->pending));
        if (reader->pending.length > MAX_LINE_BYTES)
            return qd_fail("a manifest line passes the limit of 64 MiB");
        if (newline) QD_TRY(read_line(reader));
        at = next;
    }
    return QD_OK;
}

qd_status qd_manifest_finish(qd_manifest_reader *reader, qd_status status) {
    bool is_whole = reader->pending.length == 0 && reader->n_lines > reader->n_tensor_lines &&
                    reader->n_lines - reader->n_tensor_lines - 1 == reader->n_file_lines;
    qd_text_free(&reader->pending);
    return status == QD_OK && !is_whole ? qd_fail("its manifest is incomplete; " QD_DAMAGED) : status;
}

static void add_parts(qd_text *line, const qd_tensor *tensor, const qd_codec *codec) {
    qd_text_add(line, ",\"parts\":[");
    for (size_t i = 0; i < tensor->n_parts; i++) {
        const qd_array *part = &tensor->parts[i];
        qd_text_add(line, i ? ",{\"name\":" : "{\"name\":");
        qd_json_add_string(line, codec->parts[i].name);
        qd_json_add_member(line, "dtype", qd_dtype_name(part->dtype));
        qd_json_add_counts(line, "shape", part->shape, part->n_dims);
        qd_json_add_count(line, "offset", part->offset_bytes);
        qd_json_add_count(line, "bytes", qd_array_bytes(part));
        qd_text_add(line, "}");
    }
    qd_text_add(line, "]");
}

/* Of one width, so that the manifest's size is known before the errors are. */
static void add_error(qd_text *line, const char *key, double error, const char *unless_finite) {
    qd_json_add_key(line, key);
    size_t end = line->length + ERROR_WIDTH;
    if (isfinite(error))
        qd_text_format(line, "%.16e", error);
    else
        qd_text_add(line, unless_finite);
    qd_text_repeat(line, ' ', end - qd_min(line->length, end));
}

/* next_name[i] is the next tensor with the same data as tensor i, or 0. */
static qd_status add_tensor(qd_text *line, const qd_model *model, size_t index, const size_t *next_name) {
    const qd_tensor *tensor = &model->tensors.items[index];
    qd_codec codec;
    QD_TRY(qd_tensor_codec(tensor, &codec));
    qd_text_add(line, "{\"name\":");
    qd_json_add_string(line, tensor->name);
    qd_json_add_member(line, "dtype", qd_dtype_name(tensor->dtype));
    qd_json_add_counts(line, "shape", tensor->shape, tensor->n_dims);
    qd_json_add_counts(line, "view", (uint64_t[]){tensor->view.n_rows, tensor->view.n_cols}, 2);
    qd_json_add_counts(line, "slice", (uint64_t[]){tensor->slice.n_rows, tensor->slice.n_cols}, 2);
    qd_json_add_member(line, "scheme", qd_spec_text(tensor->scheme).text);
    qd_json_add_member(line, "reason", tensor->reason);
    if (qd_is_whole(&codec)) add_error(line, "mean_row_error", tensor->mean_row_error, "null");
    add_error(line, "rel_error", tensor->rel_error, "0.0000000000000000e+00");
    qd_json_add_count(line, "shard", tensor->shard);
    qd_text_add(line, ",\"tied\":[");
    for (size_t tied = next_name[index]; tied; tied = next_name[tied]) {
        qd_json_add_string(line, model->tensors.items[tied].name);
        if (next_name[tied]) qd_text_add(line, ",");
    }
    qd_text_add(line, "]");
    add_parts(line, tensor, &codec);
    qd_text_add(line, "}\n");
    return QD_OK;
}

static qd_status emit(qd_text *line, qd_bytes_consumer consume, void *context) {
    QD_TRY(qd_text_status(line));
    size_t length = line->length;
    line->length = 0;
    return consume(context, line->data, length);
}

static qd_status write_lines(const qd_model *model, const char *recipe_json, size_t *next_name, qd_text *line,
                             qd_bytes_consumer consume, void *context) {
    size_t n_owners = 0;
    for (size_t i = model->tensors.count; i-- > 0;) {
        size_t owner = model->tensors.items[i].tied_to;
        n_owners += owner == QD_UNTIED;
        if (owner == QD_UNTIED) continue;
        next_name[i] = next_name[owner];
        next_name[owner] = i;
    }
    qd_text_format(line, "{\"format\":\"qdist\",\"version\":%d", QD_ARCHIVE_VERSION);
    qd_json_add_member(line, "source_format", model->source_format);
    qd_text_format(line, ",\"tensors\":%zu,\"files\":%zu,\"recipe\":%s}\n", n_owners, model->files.count,
                   recipe_json);
    QD_TRY(emit(line, consume, context));
    for (size_t i = 0; i < model->tensors.count; i++) {
        if (model->tensors.items[i].tied_to != QD_UNTIED) continue;
        QD_TRY(qd_check_stop());
        QD_TRY(add_tensor(line, model, i, next_name));
        QD_TRY(emit(line, consume, context));
    }
    for (size_t i = 0; i < model->files.count; i++) {
        qd_text_add(line, "{\"file\":");
        qd_json_add_string(line, model->files.items[i].name);
        qd_text_format(line, ",\"bytes\":%" PRIu64 "}\n", model->files.items[i].size_bytes);
        QD_TRY(emit(line, consume, context));
    }
    return QD_OK;
}

qd_status qd_manifest_write(const qd_model *model, const char *recipe_json, qd_bytes_consumer consume,
                            void *context) {
    size_t *next_name = calloc(model->tensors.count + 1, sizeof *next_name);
    QD_NEED(next_name);
    qd_text line = {0};
    qd_status status = write_lines(model, recipe_json, next_name, &line, consume, context);
    qd_text_free(&line);
    free(next_name);
    return status;
}
