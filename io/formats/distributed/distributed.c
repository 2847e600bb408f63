/* What DCP and zarr checkpoints share: how they are told apart, Megatron's files beside the tensors, and how
 * tensors are cut into chunks. */
#include "distributed.h"

#include "arithmetic.h"
#include "dcp.h"
#include "file.h"
#include "zarr.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

/* A form file under "state/" is worth a note when a sink leaves it out. */
static const struct {
    const char *name, *form;
} megatron_files[] = {{"common.pt", "state/common.pt"}, {"metadata.json", "metadata.json"}};

static const char *form_prefix(qd_distributed_kind kind) {
    return kind == QD_DISTRIBUTED_DCP ? QD_DCP_FORM : QD_ZARR_FORM;
}

static bool is_dcp_file(const char *name) {
    static const char *const globs[] = {QD_DCP_INDEX, "__*" QD_DCP_INDEX, "*" QD_DCP_DATA_ENDING, NULL};
    return !strchr(name, '/') && qd_matches_any(name, globs);
}

qd_distributed_kind qd_distributed_kind_in(const qd_tree *tree, const char *prefix) {
    qd_distributed_kind kind = QD_NOT_DISTRIBUTED;
    qd_tree_span span = qd_tree_under(tree, prefix);
    for (const qd_tree_member *member = span.first; member != span.end; member++) {
        const char *name = member->name + strlen(prefix);
        if (is_dcp_file(name)) return QD_DISTRIBUTED_DCP;
        if (qd_ends_with(name, "/" QD_ZARR_ARRAY)) kind = QD_DISTRIBUTED_ZARR;
    }
    return kind;
}

static bool holds_file(const char *label, DIR *folder, const char *name, const char *ending) {
    char path[NAME_MAX + sizeof "/" QD_ZARR_ARRAY];
    snprintf(path, sizeof path, "%s%s", name, ending);
    struct stat info;
    return qd_is_found(fstatat(dirfd(folder), path, &info, 0), label) && S_ISREG(info.st_mode);
}

qd_distributed_kind qd_distributed_kind_at(const char *folder) {
    qd_distributed_kind kind = QD_NOT_DISTRIBUTED;
    DIR *listing = qd_open_folder(folder);
    if (!listing) return kind;
    for (const struct dirent *entry;
         kind != QD_DISTRIBUTED_DCP && (entry = qd_next_entry(listing, folder));) {
        const char *name = entry->d_name;
        if (is_dcp_file(name) && holds_file(folder, listing, name, "")) {
            kind = QD_DISTRIBUTED_DCP;
        } else if (kind == QD_NOT_DISTRIBUTED && name[0] != '.' &&
                   holds_file(folder, listing, name, "/" QD_ZARR_ARRAY)) {
            kind = QD_DISTRIBUTED_ZARR;
        }
    }
    closedir(listing);
    return kind;
}

qd_status qd_distributed_read(qd_tree *tree, const char *prefix) {
    qd_distributed_kind kind = qd_distributed_kind_in(tree, prefix);
    if (kind == QD_NOT_DISTRIBUTED)
        return qd_fail("%s/%s: it has neither " QD_DCP_INDEX " nor a tensor's " QD_ZARR_ARRAY
                       ", so the checkpoint is incomplete; copy it again, with its hidden files",
                       tree->label, prefix);
    QD_TRY(kind == QD_DISTRIBUTED_DCP ? qd_dcp_read(tree, prefix) : qd_zarr_read(tree, prefix));
    for (size_t i = 0; i < QD_COUNT(megatron_files); i++) {
        qd_tree_member *member = qd_tree_find(tree, prefix, megatron_files[i].name);
        const char *form =
            qd_arena_format(&tree->model->arena, "%s%s", form_prefix(kind), megatron_files[i].form);
        QD_NEED(form);
        if (member) QD_TRY(qd_tree_keep(tree, member, form));
    }
    return QD_OK;
}

qd_distributed_kind qd_distributed_kind_of(const qd_model *model) {
    for (size_t i = 0; i < model->files.count; i++) {
        if (qd_starts_with(model->files.items[i].name, QD_DCP_FORM)) return QD_DISTRIBUTED_DCP;
        if (qd_starts_with(model->files.items[i].name, QD_ZARR_FORM)) return QD_DISTRIBUTED_ZARR;
    }
    return QD_NOT_DISTRIBUTED;
}

static qd_status add_megatron_files(qd_model *model, qd_tree_writer *tree, const char *prefix,
                                    qd_distributed_kind kind) {
    for (size_t i = 0; i < QD_COUNT(megatron_files); i++) {
        const char *form = qd_arena_format(&model->arena, "%s%s", form_prefix(kind), megatron_files[i].form);
        const char *name = qd_arena_format(&model->arena, "%s%s", prefix, megatron_files[i].name);
        QD_NEED(form && name);
        const qd_side_file *file = qd_model_find_file(model, form);
        if (file) QD_TRY(qd_tree_add_file(tree, name, file));
    }
    return QD_OK;
}

qd_status qd_distributed_lay_out(qd_sink *sink, qd_tree_writer *tree, const char *prefix,
                                 qd_distributed_kind kind, qd_distributed_writer **writer) {
    qd_model *model = sink->model;
    QD_NEW(&model->arena, *writer, 1);
    QD_TRY(add_megatron_files(model, tree, prefix, kind));
    QD_TRY(kind == QD_DISTRIBUTED_DCP ? qd_dcp_lay_out(sink, tree, prefix, *writer)
                                      : qd_zarr_lay_out(model, tree, prefix));
    size_t n_kept = 0;
    for (size_t i = 0; i < model->files.count; i++)
        if (!qd_starts_with(model->files.items[i].name, form_prefix(kind)))
            model->files.items[n_kept++] = model->files.items[i];
    model->files.count = n_kept;
    return QD_OK;
}

/* The pieces of a tensor travel with each run of its slices, so they stay few. */
enum { MIN_CHUNK_BYTES = 32 << 20, MAX_CHUNKS = 128, MIN_HALVED_BYTES = 1 << 20, MIN_SHARE_BYTES = 8 << 20 };

static uint64_t slice_reach(const qd_tensor *tensor) {
    return (tensor->slice.n_rows - 1) * tensor->view.n_cols + tensor->slice.n_cols;
}

/* Steps along the first axis. */
static uint64_t choose_chunk_steps(const qd_tensor *tensor) {
    const qd_array *array = tensor->parts;
    uint64_t n_steps = array->shape[0], step_elements = qd_tensor_elements(tensor) / n_steps;
    uint64_t least_elements = qd_max(MIN_CHUNK_BYTES / qd_dtype_bytes(array->dtype, 1), slice_reach(tensor));
    uint64_t n_chunks = n_steps / qd_ceil_div(least_elements, step_elements);
    return qd_ceil_div(n_steps, qd_min(qd_max(n_chunks, 1), MAX_CHUNKS));
}

/* Megatron's ranks take a power of two of equal shares, and ask for a gate's rows apart from the others. Two
 * pieces suit any slice. */
static uint64_t count_shares(const qd_tensor *tensor) {
    uint64_t n_bytes = qd_array_bytes(tensor->parts), n_shares = 2;
    if (tensor->n_dims != 2 || tensor->shape[0] % 2 != 0 || n_bytes < MIN_HALVED_BYTES) return 0;
    while (n_shares < MAX_CHUNKS && tensor->shape[0] % (2 * n_shares) == 0 &&
           n_bytes / (2 * n_shares) >= MIN_SHARE_BYTES &&
           qd_tensor_elements(tensor) / (2 * n_shares) >= slice_reach(tensor))
        n_shares *= 2;
    return n_shares;
}

qd_status qd_cut_into_chunks(qd_model *model, qd_tensor *tensor) {
    qd_array *array = tensor->parts, whole = *array;
    uint64_t n_shares = tensor->alias ? count_shares(tensor) : 0;
    bool is_cut = n_shares || (qd_array_bytes(array) > MIN_CHUNK_BYTES && qd_dtype_bits(array->dtype) >= 8);
    uint64_t chunk_steps = n_shares ? whole.shape[0] / n_shares : is_cut ? choose_chunk_steps(tensor) : 0;
    array->n_pieces = is_cut ? (uint32_t)qd_ceil_div(whole.shape[0], chunk_steps) : 1;
    QD_NEW(&model->arena, array->pieces, array->n_pieces);
    for (size_t i = 0; i < array->n_pieces; i++) {
        array->pieces[i] = whole;
        if (!is_cut) break;
        uint64_t *shape = qd_arena_copy(&model->arena, whole.shape, whole.n_dims * sizeof *shape);
        QD_NEED(shape);
        shape[0] = qd_min(chunk_steps, whole.shape[0] - i * chunk_steps);
        array->pieces[i].shape = shape;
    }
    return QD_OK;
}
