/* The tree that nemo.h describes, as a folder: NeMo 2, an unpacked .nemo, or Megatron-LM's rank folders. */
#include "nemo.h"

#include "distributed.h"
#include "file.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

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
static int bid(const qd_probe *probe) {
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

static qd_status lay_out(qd_sink *sink) {
    return qd_nemo_lay_out(sink, false);
}

static qd_entry_role classify_in_weights_folder(const char *name) {
    static const char *const distributed[] = {"*/.metadata", "*/__*.metadata",  "*.distcp",
                                              "*/common.pt", "*/metadata.json", "*/.zarray",
                                              "*/.zattrs",   "*/shard_*.pt",    NULL};
    const char *base = strrchr(name, '/') + 1;
    bool is_zarr_chunk = base != strchr(name, '/') + 1 && !base[strspn(base, "0123456789.")];
    bool is_own =
        is_zarr_chunk || qd_matches_any(name, distributed) || qd_matches_any(base, qd_rank_file_names);
    return is_own ? QD_ENTRY_WEIGHTS : QD_ENTRY_WEIGHTS_FOLDER;
}

/* Of Megatron-LM's iterations, only the one that is being written is replaced. */
static qd_entry_role classify_entry(const char *name, const char *main_name) {
    static const char *const folders[] = {"model_weights", "weights", "mp_rank_[0-9]*", "tp_rank_[0-9]*",
                                          NULL};
    if (strchr(name, '/')) return classify_in_weights_folder(name);
    if (strcmp(name, QD_NEMO_WEIGHTS) == 0 || strcmp(name, QD_MEGATRON_TRACKER) == 0) return QD_ENTRY_WEIGHTS;
    if (qd_matches_any(name, folders) || (qd_starts_with(main_name, name) && main_name[strlen(name)] == '/'))
        return QD_ENTRY_WEIGHTS_FOLDER;
    return strcmp(name, QD_NEMO_CONFIG) == 0 ? QD_ENTRY_COMPANION : QD_ENTRY_FOREIGN;
}

const qd_format qd_format_nemo_folder = {
    .name = "nemo-dir",
    .summary = "a NeMo 2 folder, an unpacked .nemo, or Megatron-LM's rank folders",
    .bid = bid,
    .open = open_folder,
    .merge_ranks = qd_nemo_merge_ranks,
    .lay_out = lay_out,
    .finish = qd_nemo_finish,
    .classify_entry = classify_entry,
    .holds_tied_names = true,
    .holds_side_files = true,
    .needs_crcs = true,
};
