/* One safetensors file as a format. */
#include "safetensors.h"

#include "file.h"

#include <string.h>

/* A file cut short inside its header must still be recognised, so the length is only held to be plausible. */
static int bid(const qd_probe *probe) {
    uint64_t length;
    if (probe->n_head_bytes <= sizeof length) return 0;
    memcpy(&length, probe->head, sizeof length);
    bool opens_object = probe->head[8] == '{' || probe->head[8] == ' ';
    if (opens_object && length >> 32 == 0) return 40;
    return probe->head[8] == '{' && probe->head[9] == '"' ? 16 : 0;
}

static qd_status open_file(const char *path, qd_model *model) {
    qd_text metadata = {0};
    qd_status status = qd_safetensors_read(path, model, &metadata);
    if (status == QD_OK) qd_safetensors_read_mark(model, &metadata);
    if (status == QD_OK) status = qd_add_side_text(model, QD_SAFETENSORS_METADATA_FILE, &metadata);
    qd_text_free(&metadata);
    return status;
}

static qd_status lay_out(qd_sink *sink) {
    qd_model *model = sink->model;
    qd_tensor **tensors;
    QD_NEW(&model->arena, tensors, model->tensors.count);
    for (size_t i = 0; i < model->tensors.count; i++) tensors[i] = &model->tensors.items[i];
    qd_safetensors_metadata metadata = {0};
    qd_status status = qd_safetensors_metadata_load(model, &metadata);
    if (status == QD_OK)
        status = qd_safetensors_lay_out(sink, NULL, tensors, model->tensors.count,
                                        qd_safetensors_metadata_of(&metadata, 0));
    qd_safetensors_metadata_free(&metadata);
    return status;
}

const qd_format qd_format_safetensors = {
    .name = "safetensors",
    .summary = "one safetensors file",
    .suffixes = {".safetensors"},
    .bid = bid,
    .open = open_file,
    .lay_out = lay_out,
};
