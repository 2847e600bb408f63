/* A .keras file: a stored zip of metadata.json, config.json, model.weights.h5 and perhaps assets/. */
#include "format.h"

#include "arithmetic.h"
#include "crc.h"
#include "file.h"
#include "h5_layout.h"
#include "h5_skeleton.h"
#include "h5_source.h"
#include "zip.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WEIGHTS "model.weights.h5"
#define METADATA "metadata.json"
#define CONFIG "config.json"

static int bid(const qd_probe *probe) {
    if (qd_zip_holds(probe->path, probe->head, probe->n_head_bytes,
                     (const char *[]){WEIGHTS, "model.weights.npz", NULL}))
        return 80;
    /* All that is left to see of a truncated one. */
    return qd_zip_holds(probe->path, probe->head, probe->n_head_bytes, (const char *[]){METADATA, NULL}) ? 36
                                                                                                         : 0;
}

static qd_status read_members(qd_reader *reader, qd_model *model, const qd_zip *zip) {
    const qd_zip_member *weights = qd_zip_find(zip, WEIGHTS);
    if (!weights)
        return qd_fail(
            "the zip has no " WEIGHTS
            "; if Keras wrote it, save it with the default weights_format, and otherwise unzip it");
    for (const qd_zip_member *m = zip->members.items; m < zip->members.items + zip->members.count; m++) {
        if (qd_starts_with(m->name, QD_FORM_PREFIX))
            return qd_fail("member '%s' has a name that qdist reserves; remove it from the zip", m->name);
        if (m != weights) QD_TRY(qd_zip_keep(reader, model, zip, m, m->name));
    }
    qd_range content;
    qd_crc *crc;
    QD_TRY(qd_zip_content(reader, model, zip, weights, &content, &crc));
    QD_TRY_IN(qd_h5_source_open_range(model, content, crc), WEIGHTS);
    return QD_OK;
}

static qd_status open_file(const char *path, qd_model *model) {
    return qd_zip_read_file(path, model, read_members);
}

typedef struct {
    qd_output_file *file;
    qd_zip_writer *zip;
    qd_zip_body weights;
    uint32_t crc; /* of the weights file: at first only the share of HDF5's own bytes */
} keras_writer;

static uint32_t share_of(const keras_writer *w, uint32_t crc, uint64_t end_bytes) {
    return qd_crc_share(crc, w->weights.size_bytes - end_bytes);
}

static qd_status copy_gap(keras_writer *w, int scratch_fd, uint64_t at, uint64_t end) {
    char buffer[1 << 16];
    for (uint64_t n; at < end; at += n) {
        n = qd_min(sizeof buffer, end - at);
        QD_TRY(qd_read_at(scratch_fd, buffer, n, at, "a file in memory"));
        QD_TRY(qd_output_write(w->file, buffer, n, w->weights.offset_bytes + at));
        w->crc ^= share_of(w, qd_crc_of(buffer, n), at + n);
    }
    return QD_OK;
}

static int compare_offsets(const void *a, const void *b) {
    uint64_t x = (*(qd_array *const *)a)->offset_bytes, y = (*(qd_array *const *)b)->offset_bytes;
    return (x > y) - (x < y);
}

/* HDF5 lays the weights file out in a sparse scratch file. What lies between the datasets is copied into the
 * zip, and the ranks write the datasets there as plain bytes. */
static qd_status embed_weights(keras_writer *w, qd_model *model, int scratch_fd) {
    qd_output_file scratch = {.store = w->file->store, .fd = scratch_fd};
    qd_h5_layout layout = {.skeleton = qd_model_find_file(model, QD_H5_SKELETON_FILE)};
    QD_TRY(qd_h5_lay_out(model, &scratch, layout, &w->weights.size_bytes));
    w->weights.crc = &w->crc;
    QD_TRY(qd_zip_add_body(w->zip, WEIGHTS, NULL, 0, &w->weights));
    qd_array **arrays;
    QD_NEW(&model->arena, arrays, model->tensors.count);
    for (size_t i = 0; i < model->tensors.count; i++) arrays[i] = &model->tensors.items[i].parts[0];
    qsort(arrays, model->tensors.count, sizeof *arrays, compare_offsets);
    uint64_t at = 0;
    for (size_t i = 0; i < model->tensors.count; i++) {
        QD_TRY(copy_gap(w, scratch_fd, at, arrays[i]->offset_bytes));
        at = arrays[i]->offset_bytes + qd_array_bytes(arrays[i]);
        arrays[i]->store = &w->file->store;
        arrays[i]->dataset = NULL;
        arrays[i]->offset_bytes += w->weights.offset_bytes;
    }
    return copy_gap(w, scratch_fd, at, w->weights.size_bytes);
}

static qd_status lay_out(qd_sink *sink) {
    qd_model *model = sink->model;
    if (!qd_model_find_file(model, CONFIG) || !qd_model_find_file(model, METADATA))
        return qd_fail("a .keras file needs the " CONFIG " and " METADATA
                       " of a .keras source; write a .weights.h5 file instead");
    keras_writer *w;
    QD_NEW(&model->arena, w, 1);
    sink->state = w;
    QD_TRY(qd_output_create(sink->output, NULL, QD_STORE_FILE, &w->file));
    QD_TRY(qd_zip_start(&model->arena, &w->file->store, 0, &w->zip));
    for (const qd_side_file *file = model->files.items; file < model->files.items + model->files.count;
         file++)
        if (!qd_is_form_file(file)) QD_TRY(qd_zip_add_file(w->zip, file->name, file));
    int scratch_fd;
    QD_TRY(qd_open_scratch(&scratch_fd));
    qd_status status = embed_weights(w, model, scratch_fd);
    close(scratch_fd);
    QD_TRY(status);
    size_t n_kept = 0;
    for (size_t i = 0; i < model->files.count; i++)
        if (strcmp(model->files.items[i].name, QD_H5_SKELETON_FILE) != 0)
            model->files.items[n_kept++] = model->files.items[i];
    model->files.count = n_kept;
    return qd_output_seal(w->file, qd_zip_end(w->zip));
}

static qd_status finish(qd_sink *sink) {
    keras_writer *w = sink->state;
    for (size_t i = 0; i < sink->model->tensors.count; i++) {
        const qd_array *array = &sink->model->tensors.items[i].parts[0];
        w->crc ^=
            share_of(w, array->crc, array->offset_bytes - w->weights.offset_bytes + qd_array_bytes(array));
    }
    QD_TRY(qd_output_reopen(w->file));
    QD_TRY(qd_zip_write(w->zip, w->file->fd));
    return qd_output_seal(w->file, qd_zip_end(w->zip));
}

const qd_format qd_format_keras = {
    .name = "keras",
    .summary = "a Keras 3 model file",
    .suffixes = {".keras"},
    .bid = bid,
    .open = open_file,
    .lay_out = lay_out,
    .finish = finish,
    .holds_side_files = true,
    .needs_crcs = true,
};
