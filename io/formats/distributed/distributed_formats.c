/* A distributed checkpoint in a folder of its own, as the formats `dcp` and `zarr`. */
#include "dcp.h"
#include "file.h"
#include "file_roles.h"
#include "zarr.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

/* One .distcp file is a run of torch zips, and would otherwise be read as the last of them. */
static int bid_dcp(const qd_probe *probe) {
    if (probe->is_folder) return qd_distributed_kind_at(probe->path) == QD_DISTRIBUTED_DCP ? 36 : 0;
    bool is_pickle = probe->n_head_bytes > 0 && probe->head[0] == 0x80;
    bool is_index = is_pickle && memmem(probe->head, probe->n_head_bytes, "state_dict_metadata", 19) &&
                    qd_ends_with(probe->path, QD_DCP_INDEX);
    return is_index || qd_ends_with(probe->path, QD_DCP_DATA_ENDING) ? 128 : 0;
}

static int bid_zarr(const qd_probe *probe) {
    return probe->is_folder && qd_distributed_kind_at(probe->path) == QD_DISTRIBUTED_ZARR ? 32 : 0;
}

static qd_status open_folder(const char *path, qd_model *model) {
    if (qd_distributed_kind_at(path) == QD_NOT_DISTRIBUTED)
        return qd_fail("%s: it is one part of a distributed checkpoint; give the folder that holds it", path);
    qd_reader reader = {0};
    qd_tree tree = {0};
    qd_status status = qd_tree_open_folder(model, &reader, path, &tree);
    if (status == QD_OK) status = qd_distributed_read(&tree, "");
    if (status == QD_OK) status = qd_tree_keep_unused(&tree);
    qd_tree_close(&tree);
    qd_reader_close(&reader);
    return status;
}

/* The weights leave Megatron-LM's iteration folder, so the files beside them do too, and the tracker would
 * point to nothing. */
static qd_status add_side_files(const qd_model *model, qd_tree_writer *tree) {
    qd_iteration iteration;
    QD_TRY(qd_find_iteration(model, &iteration));
    for (size_t i = 0; i < model->files.count; i++) {
        const qd_side_file *file = &model->files.items[i];
        if (qd_is_form_file(file) || strcmp(file->name, QD_MEGATRON_TRACKER) == 0) continue;
        if (qd_starts_with(file->name, iteration.name)) {
            QD_TRY(qd_tree_add_file(tree, file->name + strlen(iteration.name), file));
            continue;
        }
        char closer[PATH_MAX];
        snprintf(closer, sizeof closer, "%s%s", iteration.name, file->name);
        if (!qd_model_find_file(model, closer)) QD_TRY(qd_tree_add_file(tree, file->name, file));
    }
    return QD_OK;
}

static qd_status lay_out_folder(qd_sink *sink, qd_distributed_kind kind) {
    const qd_model *model = sink->model;
    const char *path = qd_output_path(sink->output);
    qd_distributed_kind older =
        qd_output_is_comparing(sink->output) ? QD_NOT_DISTRIBUTED : qd_distributed_kind_at(path);
    /* A zarr tensor's folder may have any name, so it cannot be told from the user's own. */
    if (older == QD_DISTRIBUTED_ZARR || (older == QD_DISTRIBUTED_DCP && kind != older))
        return qd_fail(
            "%s: it holds a distributed checkpoint, which would mix with the new one: even --force "
            "replaces only a DCP by a DCP; remove it, or choose another output",
            path);
    qd_tree_writer *tree;
    QD_TRY(qd_tree_writer_start(sink, false, &tree));
    QD_TRY(add_side_files(model, tree));
    qd_distributed_writer *writer;
    QD_TRY(qd_distributed_lay_out(sink, tree, "", kind, &writer));
    sink->state = writer;
    return qd_tree_writer_end(tree);
}

static qd_status lay_out_dcp(qd_sink *sink) {
    return lay_out_folder(sink, QD_DISTRIBUTED_DCP);
}

static qd_status lay_out_zarr(qd_sink *sink) {
    for (size_t i = 0; i < sink->model->tensors.count; i++)
        if (!strchr(sink->model->tensors.items[i].name, '/'))
            return lay_out_folder(sink, QD_DISTRIBUTED_ZARR);
    return qd_fail(
        "a zarr checkpoint is recognised by a tensor with no '/' in its name, and there is none; use "
        "--rename '/=.', or another format");
}

static qd_status finish_dcp(qd_sink *sink) {
    return qd_distributed_finish(sink->state);
}

static qd_entry_role classify_dcp_entry(const char *name, const char *main_name) {
    (void)main_name;
    static const char *const own[] = {QD_DCP_INDEX, "__*" QD_DCP_INDEX, "__*" QD_DCP_DATA_ENDING, NULL};
    static const char *const megatrons[] = {"common.pt", "metadata.json", NULL};
    if (qd_matches_any(name, megatrons)) return QD_ENTRY_COMPANION;
    return qd_matches_any(name, own) ? QD_ENTRY_WEIGHTS : QD_ENTRY_FOREIGN;
}

static qd_entry_role classify_zarr_entry(const char *name, const char *main_name) {
    (void)name, (void)main_name;
    return QD_ENTRY_FOREIGN;
}

const qd_format qd_format_dcp = {
    .name = "dcp",
    .origin = QD_FROM_PARALLEL_RANKS,
    .summary = "a torch distributed checkpoint, or Megatron's torch_dist",
    .bid = bid_dcp,
    .open = open_folder,
    .lay_out = lay_out_dcp,
    .finish = finish_dcp,
    .form_files = QD_DCP_FORM "state/*",
    .form_summary = "the distributed checkpoint's state that is not tensors (byte entries, common.pt)",
    .classify_entry = classify_dcp_entry,
    .holds_side_files = true,
    .is_sharded = true,
    .needs_crcs = true,
};

const qd_format qd_format_zarr = {
    .name = "zarr",
    .origin = QD_FROM_PARALLEL_RANKS,
    .summary = "Megatron's zarr checkpoint",
    .bid = bid_zarr,
    .open = open_folder,
    .lay_out = lay_out_zarr,
    .form_files = QD_ZARR_FORM "state/*",
    .form_summary = "the zarr checkpoint's state that is not tensors (shard_*.pt, common.pt, attributes)",
    .classify_entry = classify_zarr_entry,
    .holds_side_files = true,
};
