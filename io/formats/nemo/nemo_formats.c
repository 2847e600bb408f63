/* The two formats that hold the tree of nemo.h. A .nemo archive is a tar of it, under gzip up to NeMo 1.6. As
 * a folder it is NeMo 2, an unpacked .nemo, or Megatron-LM's rank folders. */
#include "nemo.h"

#include "arithmetic.h"
#include "distributed.h"
#include "file.h"
#include "gzip.h"
#include "gzip_tar.h"
#include "hf_folder.h"
#include "tar.h"
#include "torch.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

static bool is_gzip(const unsigned char *head, size_t n_bytes) {
    return n_bytes >= 3 && memcmp(head, "\x1F\x8B\x08", 3) == 0;
}

/* Any gzip file gets a bid, so that one which is damaged at its start, or holds no tar, is told so. */
static int bid_for_archive(const qd_probe *probe) {
    return qd_is_tar(probe->head, probe->n_head_bytes) ? 32
           : is_gzip(probe->head, probe->n_head_bytes) ? 15
                                                       : 0;
}

static qd_status open_tree(qd_model *model, qd_reader *reader, const char *path, qd_range *range,
                           qd_tree *tree) {
    unsigned char head[QD_PROBE_BYTES], inflated[QD_TAR_BLOCK_BYTES];
    QD_TRY(qd_add_file_range(model, path, range));
    size_t n_bytes = qd_min(sizeof head, range->size_bytes);
    QD_TRY(qd_range_read(reader, *range, 0, n_bytes, head));
    if (qd_is_tar(head, n_bytes)) return qd_tree_open_tar(model, reader, *range, tree);
    if (qd_gzip_peek(head, n_bytes, inflated, sizeof inflated) == sizeof inflated &&
        !qd_is_tar(inflated, sizeof inflated))
        return qd_fail("%s: a gzip file that holds no tar, or is damaged at its start; if it is not a .nemo, "
                       "run gunzip on it first",
                       path);
    return qd_tree_open_gzip_tar(model, reader, *range, range, tree);
}

/* A tar that was cut between two members lists without complaint. */
static qd_status check_end(const qd_tree *tree, qd_range range) {
    static const char zeros[QD_TAR_BLOCK_BYTES];
    char block[QD_TAR_BLOCK_BYTES];
    uint64_t at = 0;
    for (size_t i = 0; i < tree->members.count; i++)
        at = qd_max(at, tree->members.items[i].range.offset_bytes + tree->members.items[i].range.size_bytes);
    for (at = qd_round_up(at, sizeof block); qd_within(at, sizeof block, range.size_bytes);
         at += sizeof block) {
        QD_TRY(qd_range_read(tree->reader, range, at, sizeof block, block));
        if (memcmp(block, zeros, sizeof block) == 0) return QD_OK;
    }
    return qd_fail("%s: truncated: the tar has no end mark; copy or download it again", tree->label);
}

static qd_status open_archive(const char *path, qd_model *model) {
    qd_reader reader = {0};
    qd_tree tree = {0};
    qd_range range;
    qd_status status = open_tree(model, &reader, path, &range, &tree);
    if (status == QD_OK) status = check_end(&tree, range);
    if (status == QD_OK) status = qd_nemo_read(&tree);
    qd_tree_close(&tree);
    qd_reader_close(&reader);
    return status;
}

static qd_status lay_out_archive(qd_sink *sink) {
    return qd_nemo_lay_out(sink, true);
}

const qd_format qd_format_nemo = {
    .name = "nemo",
    .origin = QD_FROM_PARALLEL_RANKS,
    .summary = "a NeMo archive; gzip ones are read, plain ones written",
    .suffixes = {".nemo"},
    .bid = bid_for_archive,
    .open = open_archive,
    .merge_ranks = qd_nemo_merge_ranks,
    .lay_out = lay_out_archive,
    .finish = qd_nemo_finish,
    .form_files = QD_NEMO_RANK_FORM "*" QD_TORCH_TREE_ENDING,
    .form_summary = "the rank files' objects that are not tensors",
    .holds_tied_names = true,
    .holds_side_files = true,
    .needs_crcs = true,
};

static bool has_file(const char *root, DIR *folder, const char *name) {
    struct stat info;
    return qd_is_found(fstatat(dirfd(folder), name, &info, 0), root) && S_ISREG(info.st_mode);
}

static bool holds_weights(const char *root, DIR *folder, const char *name) {
    char path[PATH_MAX];
    if (strcmp(name, QD_NEMO_WEIGHTS) == 0 || strcmp(name, QD_MEGATRON_TRACKER) == 0)
        return has_file(root, folder, name);
    if (strcmp(name, "weights") == 0 || strcmp(name, "model_weights") == 0) {
        snprintf(path, sizeof path, "%s/%s", root, name);
        return qd_distributed_kind_at(path) != QD_NOT_DISTRIBUTED;
    }
    for (const char *const *file = qd_rank_file_names; *file; file++) {
        snprintf(path, sizeof path, "%s/%s", name, *file);
        if (qd_is_rank_file(path) && has_file(root, folder, path)) return true;
    }
    return false;
}

/* Below a Hugging Face folder's bid, since a repository that has both is usually fetched for that one. */
static int bid_for_folder(const qd_probe *probe) {
    DIR *folder = probe->is_folder ? qd_open_folder(probe->path) : NULL;
    if (!folder) return 0;
    bool is_found = false;
    for (const struct dirent *entry; !is_found && (entry = qd_next_entry(folder, probe->path));)
        is_found = holds_weights(probe->path, folder, entry->d_name);
    closedir(folder);
    return is_found ? 36 : 0;
}

static qd_status open_folder(const char *path, qd_model *model) {
    qd_reader reader = {0};
    qd_tree tree = {0};
    qd_status status = qd_tree_open_folder(model, &reader, path, &tree);
    if (status == QD_OK) status = qd_nemo_read(&tree);
    qd_tree_close(&tree);
    qd_reader_close(&reader);
    return status;
}

static qd_status lay_out_folder(qd_sink *sink) {
    return qd_nemo_lay_out(sink, false);
}

static qd_entry_role classify_in_weights_folder(const char *name) {
    static const char *const distributed[] = {
        "*/.metadata", "*/__*.metadata", "*.distcp",     "*/common.pt",       "*/metadata.json",
        "*/.zarray",   "*/.zattrs",      "*/shard_*.pt", "*/run_config.yaml", NULL};
    const char *base = strrchr(name, '/') + 1;
    bool is_zarr_chunk = base != strchr(name, '/') + 1 && !base[strspn(base, "0123456789.")];
    bool is_own =
        is_zarr_chunk || qd_matches_any(name, distributed) || qd_matches_any(base, qd_rank_file_names);
    return is_own ? QD_ENTRY_WEIGHTS : QD_ENTRY_WEIGHTS_FOLDER;
}

/* Of Megatron-LM's iterations, only the one that is being written is replaced. The old model's settings and
 * tokenizer must not stay beside the new ones, nor Megatron-Bridge's own tracker, which it reads first. */
qd_entry_role qd_nemo_classify_entry(const char *name, const char *main_name) {
    static const char *const folders[] = {"model_weights",  "weights",        "context",
                                          "mp_rank_[0-9]*", "tp_rank_[0-9]*", NULL};
    static const char *const weights[] = {QD_NEMO_WEIGHTS, QD_MEGATRON_TRACKER, "latest_train_state.pt",
                                          NULL};
    static const char *const settings[] = {QD_NEMO_CONFIG, QD_NEMO_2_CONFIG, QD_BRIDGE_CONFIG, NULL};
    if (qd_matches_any(name, settings)) return QD_ENTRY_COMPANION;
    if (qd_starts_with(name, "context/")) return QD_ENTRY_FOREIGN;
    if (strchr(name, '/')) return classify_in_weights_folder(name);
    if (qd_matches_any(name, weights)) return QD_ENTRY_WEIGHTS;
    if (qd_matches_any(name, folders) || (qd_starts_with(main_name, name) && main_name[strlen(name)] == '/'))
        return QD_ENTRY_WEIGHTS_FOLDER;
    qd_entry_role role = qd_format_hf.classify_entry(name, "model.safetensors");
    return role == QD_ENTRY_COMPANION || role == QD_ENTRY_DEPENDENT ? role : QD_ENTRY_FOREIGN;
}

const qd_format qd_format_nemo_folder = {
    .name = "nemo-dir",
    .origin = QD_FROM_PARALLEL_RANKS,
    .summary = "a NeMo 2 folder, an unpacked .nemo, or Megatron-LM's rank folders",
    .bid = bid_for_folder,
    .open = open_folder,
    .merge_ranks = qd_nemo_merge_ranks,
    .lay_out = lay_out_folder,
    .finish = qd_nemo_finish,
    .classify_entry = qd_nemo_classify_entry,
    .holds_tied_names = true,
    .holds_side_files = true,
    .needs_crcs = true,
};
