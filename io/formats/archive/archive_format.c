/* The .qd archive as a format. archive_index.h has its layout. */
#include "archive_index.h"

#include "arithmetic.h"
#include "checksum.h"
#include "format.h"
#include "h5.h"
#include "manifest.h"
#include "method.h"
#include "stacks.h"

#include <string.h>
#include <sys/stat.h>

typedef struct {
    qd_output_file *file;
    const char *recipe_json;
    uint64_t weights_end_bytes, manifest_bytes, size_bytes;
} archive_layout;

/* Appends what follows weights.h5. With no file it only measures. */
typedef struct {
    const qd_output_file *file;
    uint64_t flushed_bytes;
    qd_text buffer;
    qd_text last_sums;    /* those that follow the slices' */
    qd_checksum checksum; /* of the current member */
    qd_member checksums;
} tail_writer;

static uint64_t position(const tail_writer *w) {
    return w->flushed_bytes + w->buffer.length;
}

static qd_status flush(tail_writer *w) {
    QD_TRY(qd_text_status(&w->buffer));
    if (w->file) QD_TRY(qd_output_write(w->file, w->buffer.data, w->buffer.length, w->flushed_bytes));
    w->flushed_bytes += w->buffer.length;
    w->buffer.length = 0;
    return QD_OK;
}

static qd_status append(void *context, const void *bytes, size_t n_bytes) {
    tail_writer *w = context;
    qd_checksum_add(&w->checksum, bytes, n_bytes);
    qd_text_append(&w->buffer, bytes, n_bytes);
    return w->buffer.length >= QD_MIB ? flush(w) : QD_OK;
}

static qd_status skip(tail_writer *w, uint64_t n_bytes) {
    QD_TRY(flush(w));
    w->flushed_bytes += n_bytes;
    return QD_OK;
}

static void pad_to_block(tail_writer *w) {
    qd_text_repeat(&w->buffer, '\0', qd_round_up(position(w), QD_TAR_BLOCK_BYTES) - position(w));
}

static void start_member(tail_writer *w, const char *name, uint64_t size_bytes) {
    pad_to_block(w);
    qd_tar_add_header(&w->buffer, name, size_bytes, 0);
    qd_checksum_start(&w->checksum);
}

/* Leaves room for checksums.bin, which covers everything else and so is written last. */
static qd_status write_members(qd_sink *sink, tail_writer *w, qd_checksums_tail *tail) {
    qd_model *model = sink->model;
    archive_layout *layout = sink->state;
    start_member(w, QD_MANIFEST_MEMBER, layout->manifest_bytes);
    uint64_t manifest_start = position(w);
    QD_TRY(qd_manifest_write(model, layout->recipe_json, append, w));
    layout->manifest_bytes = position(w) - manifest_start;
    tail->manifest = qd_checksum_value(&w->checksum);

    w->checksums.size_bytes = qd_archive_checksums_bytes(model);
    start_member(w, QD_CHECKSUMS_MEMBER, w->checksums.size_bytes);
    w->checksums.offset_bytes = position(w);
    QD_TRY(skip(w, w->checksums.size_bytes));

    for (size_t i = 0; i < model->files.count; i++) {
        const qd_side_file *file = &model->files.items[i];
        const char *name = qd_arena_format(&model->arena, QD_FILES_FOLDER "%s", file->name);
        QD_NEED(name);
        start_member(w, name, file->size_bytes);
        QD_TRY(w->file ? qd_side_file_stream(file, append, w) : skip(w, file->size_bytes));
        qd_text_append(&w->last_sums, &(uint64_t){qd_checksum_value(&w->checksum)}, sizeof(uint64_t));
    }
    pad_to_block(w);
    qd_text_repeat(&w->buffer, '\0', QD_TAR_END_BYTES);
    return flush(w);
}

static qd_status write_checksums(const qd_model *model, tail_writer *w, qd_checksums_tail tail) {
    QD_TRY(qd_archive_frame_checksum(model, w->file->fd, &w->file->store, w->checksums, &tail.frame));
    w->flushed_bytes = w->checksums.offset_bytes;
    qd_checksum_start(&w->checksum);
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++)
        if (t->tied_to == QD_UNTIED)
            QD_TRY(append(w, t->checksums, qd_tensor_slices(t) * sizeof *t->checksums));
    qd_text_append(&w->last_sums, &tail, sizeof tail - sizeof tail.self);
    QD_TRY(qd_text_status(&w->last_sums));
    QD_TRY(append(w, w->last_sums.data, w->last_sums.length));
    QD_TRY(append(w, &(uint64_t){qd_checksum_value(&w->checksum)}, sizeof tail.self));
    return flush(w);
}

/* HDF5's end of file is the archive's, and it opens no file that is shorter. So weights.h5 is extracted with
 * a hole in place of the other members. */
static qd_status write_tail(qd_sink *sink, tail_writer *w) {
    archive_layout *layout = sink->state;
    uint64_t weights_bytes = layout->weights_end_bytes - QD_USER_BLOCK_BYTES;
    qd_tar_add_sparse_header(&w->buffer, QD_WEIGHTS_MEMBER, weights_bytes,
                             layout->size_bytes - QD_USER_BLOCK_BYTES, QD_USER_BLOCK_BYTES);
    QD_TRY(skip(w, weights_bytes));
    qd_checksums_tail tail = {0};
    QD_TRY(write_members(sink, w, &tail));
    layout->size_bytes = position(w);
    return w->file ? write_checksums(sink->model, w, tail) : QD_OK;
}

static qd_status run_tail_writer(qd_sink *sink, const qd_output_file *file) {
    tail_writer w = {.file = file};
    qd_status status = write_tail(sink, &w);
    qd_text_free(&w.buffer);
    qd_text_free(&w.last_sums);
    return status;
}

/* The method follows from the plan, which the command's own recipe cannot know. */
static const char *complete_recipe(const qd_sink *sink) {
    const char *recipe = sink->recipe_json, *method = qd_method_name(qd_method_of(sink->model));
    if (!method) return recipe;
    int length = (int)strlen(recipe) - 1;
    return qd_arena_format(&sink->model->arena, "%.*s%s\"" QD_METHOD_KEY "\":\"%s\"}", length, recipe,
                           length > 1 ? "," : "", method);
}

static qd_status lay_out(qd_sink *sink) {
    archive_layout *layout;
    QD_NEW(&sink->model->arena, layout, 1);
    sink->state = layout;
    QD_NEED(layout->recipe_json = complete_recipe(sink));
    sink->model->format_version = QD_ARCHIVE_VERSION;
    QD_TRY(qd_output_create(sink->output, NULL, QD_STORE_HDF5, &layout->file));
    qd_h5_layout options = {.user_block_bytes = QD_USER_BLOCK_BYTES,
                            .describes_schemes = true,
                            .stripe_bytes = qd_output_stripe_bytes(sink->output)};
    bool stacks = sink->model->tensors.count > QD_MAX_UNSTACKED_TENSORS;
    QD_TRY((stacks ? qd_lay_out_stacks : qd_h5_lay_out)(sink->model, layout->file, options,
                                                        &layout->weights_end_bytes));

    layout->size_bytes = layout->weights_end_bytes;
    QD_TRY(run_tail_writer(sink, NULL));
    return qd_output_seal(layout->file, layout->size_bytes);
}

static qd_status finish(qd_sink *sink) {
    const archive_layout *layout = sink->state;
    qd_output_file *file = layout->file;
    QD_TRY(qd_output_reopen(file));
    QD_TRY_IN(qd_h5_claim_tail(file->fd, layout->size_bytes - layout->weights_end_bytes),
              "%s: cannot write it", file->store.label);
    QD_TRY(run_tail_writer(sink, file));
    return qd_output_seal(file, layout->size_bytes);
}

static int bid(const qd_probe *probe) {
    return qd_is_archive(probe->head, probe->n_head_bytes) ? 100 : 0;
}

const qd_format qd_format_archive = {
    .name = "qd",
    .summary = "qdist's archive: a tar that is also an HDF5 file",
    .suffixes = {".qd"},
    .bid = bid,
    .open = qd_archive_open,
    .check_frame = qd_archive_check_frame,
    .lay_out = lay_out,
    .finish = finish,
    .holds_any_scheme = true,
    .holds_tied_names = true,
    .holds_checksums = true,
    .holds_side_files = true,
    .holds_any_form = true,
};
