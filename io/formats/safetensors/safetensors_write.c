#include "safetensors.h"

#include "arithmetic.h"
#include "file.h"
#include "json_text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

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
