#include "manifest.h"

#include "json_text.h"
#include "stored.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

static void add_parts(qd_text *line, const qd_tensor *tensor, const qd_codec *codec) {
    qd_text_add(line, ",\"parts\":[");
    for (size_t i = 0; i < tensor->n_parts; i++) {
        const qd_array *part = &tensor->parts[i];
        qd_text_format(line, "%s{\"name\":\"%s\",\"dtype\":\"%s\",\"shape\":", i ? "," : "",
                       codec->parts[i].name, qd_dtype_name(part->dtype));
        qd_text_add_shape(line, part->shape, part->n_dims);
        qd_text_format(line, ",\"offset\":%" PRIu64 ",\"bytes\":%" PRIu64 "}", part->offset_bytes,
                       qd_array_bytes(part));
    }
    qd_text_add(line, "]");
}

/* next_name[i] is the next tensor with the same data as tensor i, or 0. */
static qd_status add_tensor(qd_text *line, const qd_model *model, size_t index, const size_t *next_name) {
    const qd_tensor *tensor = &model->tensors.items[index];
    qd_codec codec;
    QD_TRY(qd_tensor_codec(tensor, &codec));
    qd_text_add(line, "{\"name\":");
    qd_json_add_string(line, tensor->name);
    qd_text_format(line, ",\"dtype\":\"%s\",\"shape\":", qd_dtype_name(tensor->dtype));
    qd_text_add_shape(line, tensor->shape, tensor->n_dims);
    qd_text_format(line, ",\"view\":[%" PRIu64 ",%" PRIu64 "],\"slice\":[%" PRIu64 ",%" PRIu64 "]",
                   tensor->view.n_rows, tensor->view.n_cols, tensor->slice.n_rows, tensor->slice.n_cols);
    qd_json_add_member(line, "scheme", qd_spec_text(tensor->scheme).text);
    qd_json_add_member(line, "reason", tensor->reason);
    if (qd_is_whole(&codec) && isfinite(tensor->mean_row_error))
        qd_text_format(line, ",\"mean_row_error\":%-23.16e", tensor->mean_row_error);
    else if (qd_is_whole(&codec))
        qd_text_format(line, ",\"mean_row_error\":%-23s", "null");
    qd_text_format(line, ",\"rel_error\":%-23.16e,\"shard\":%" PRIu32 ",\"tied\":[",
                   isfinite(tensor->rel_error) ? tensor->rel_error : 0, tensor->shard);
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
