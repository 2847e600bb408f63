/* The walk through a checkpoint's folder. */
#include "side_files.h"

#include "file.h"
#include "file_roles.h"
#include "names.h"

#include <dirent.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { MAX_DEPTH = 16, MAX_POINTER_BYTES = 256 };

typedef struct {
    qd_model *model;
    const char *root;
    bool (*is_own)(const char *path, const char *name); /* or NULL */
    bool takes_spares;
    bool is_in_link; /* a link to a folder is not followed from within another, so that walks end soon */
    char real_root[PATH_MAX];
    qd_iteration iteration;
    const char **used; /* sorted paths of the files that are read already */
    size_t n_used;
    qd_mention secrets, tools, outside, unreadable, placeholders;
} folder_walk;

static int compare_strings(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* Only the smallest are opened yet: the output may not take a log, which may then go on growing. */
static qd_status add_file(folder_walk *walk, const char *name, const char *path, uint64_t size_bytes) {
    qd_model *model = walk->model;
    qd_store found = {.kind = QD_STORE_FILE,
                      .path = path,
                      .size_bytes = size_bytes,
                      .is_incidental = !qd_is_loaded_file(name)},
             *store;
    QD_TRY(qd_model_add_store(model, found, &store));
    QD_TRY_IN(
        qd_model_add_file(model, (qd_side_file){.name = name, .size_bytes = size_bytes, .store = store}),
        "%s", model->path);
    const qd_side_file *file = &model->files.items[model->files.count - 1];
    if (file->size_bytes > MAX_POINTER_BYTES) return QD_OK;
    qd_text content = {0};
    qd_status status = qd_side_file_load(file, &content);
    if (status == QD_OK && qd_starts_with(content.data, QD_LFS_POINTER))
        qd_mention_add(&walk->placeholders, name);
    qd_text_free(&content);
    return status;
}

/* What follows the folder and its slash in `path`, or NULL if it lies elsewhere. */
static const char *name_within(const char *folder, const char *path) {
    size_t length = strlen(folder);
    return qd_starts_with(path, folder) && path[length] == '/' ? path + length + 1 : NULL;
}

/* In the Hugging Face cache, each file under REPOSITORY/snapshots is a link into REPOSITORY/blobs. */
static bool is_cached_blob(const char *real_root, const char *target) {
    /* Such links are also copied to other folders, and older downloads made them there. */
    if (fnmatch("*/models--*/blobs/*", target, 0) == 0) return true;
    for (const char *at = real_root; (at = strstr(at, "/snapshots/")); at++) {
        char blobs[PATH_MAX], real_blobs[PATH_MAX];
        snprintf(blobs, sizeof blobs, "%.*s/blobs", (int)(at - real_root), real_root);
        if (qd_is_found(realpath(blobs, real_blobs) ? 0 : -1, blobs) && qd_ends_with(real_blobs, "/blobs") &&
            name_within(real_blobs, target))
            return true;
    }
    return false;
}

/* Gives the mention for a link that is not followed, or else NULL and the role of what it leads to. */
static qd_mention *judge_link(folder_walk *walk, const char *path, const char *name, qd_file_role *role) {
    char target[PATH_MAX + 1];
    bool is_folder = qd_ends_with(name, "/");
    if (!qd_is_found(realpath(path, target) ? 0 : -1, path)) return &walk->unreadable;
    if (is_folder) memcpy(target + strlen(target), "/", sizeof "/");
    const char *inner = name_within(walk->real_root, target);
    if (!inner && is_folder) return &walk->outside;
    if (!inner && qd_is_link_to_secret(path)) return &walk->secrets;
    if (!inner)
        return qd_is_loaded_file(name) || is_cached_blob(walk->real_root, target) ? NULL : &walk->outside;
    if (is_folder && (walk->is_in_link || qd_starts_with(name, inner))) return &walk->unreadable;
    /* git-annex and DVC keep a repository's files in their own folders, and link to them. */
    if (!is_folder &&
        qd_matches_any(inner, (const char *const[]){".git/annex/objects/*", ".dvc/cache/*", NULL}))
        return NULL;
    qd_file_role target_role = qd_file_role_of(inner, &walk->iteration);
    if (target_role >= QD_FILE_TOOL && target_role > *role) *role = target_role;
    if (is_folder && *role < QD_FILE_HIDDEN) *role = QD_FILE_HIDDEN;
    return NULL;
}

static qd_status walk_folder(folder_walk *walk, const char *path, size_t depth);

static qd_status add_entry(folder_walk *walk, const char *folder, const char *base, size_t depth) {
    qd_model *model = walk->model;
    const char *path = qd_arena_format(&model->arena, "%s/%s", folder, base);
    QD_NEED(path);
    if (bsearch(&path, walk->used, walk->n_used, sizeof path, compare_strings)) return QD_OK;
    if (depth == 0 && walk->is_own && walk->is_own(path, base)) return QD_OK;
    struct stat link, info;
    bool exists = qd_is_found(lstat(path, &link), path) && qd_is_found(stat(path, &info), path),
         is_folder = exists && S_ISDIR(info.st_mode);
    if (is_folder && qd_ends_with(base, ".qdist-partial")) return QD_OK;
    const char *name = path + strlen(walk->root) + 1;
    if (is_folder) QD_NEED(name = qd_arena_format(&model->arena, "%s/", name));

    qd_file_role role = qd_file_role_of(name, &walk->iteration);
    qd_mention *left_out = NULL;
    if (!exists || !(is_folder || S_ISREG(info.st_mode)))
        left_out = &walk->unreadable;
    else if (S_ISLNK(link.st_mode))
        left_out = judge_link(walk, path, name, &role);
    if (role >= QD_FILE_TOOL) left_out = role == QD_FILE_SECRET ? &walk->secrets : &walk->tools;
    if (left_out) {
        qd_mention_add(left_out, name);
        return QD_OK;
    }
    if (role >= QD_FILE_OTHER_WEIGHTS && !walk->takes_spares) {
        QD_APPEND(model->spare_files, name);
        return QD_OK;
    }
    if (!is_folder) return add_file(walk, name, path, (uint64_t)info.st_size);
    bool was_in_link = walk->is_in_link;
    walk->is_in_link |= S_ISLNK(link.st_mode);
    QD_TRY(walk_folder(walk, path, depth + 1));
    walk->is_in_link = was_in_link;
    return QD_OK;
}

static qd_status walk_folder(folder_walk *walk, const char *path, size_t depth) {
    if (depth > MAX_DEPTH)
        return qd_fail("%s: folders pass the limit of %d deep; move it away", path, MAX_DEPTH);
    struct dirent **entries;
    int n_entries = scandir(path, &entries, NULL, alphasort);
    if (n_entries < 0) return qd_fail_errno("%s: cannot list it", path);
    qd_status status = QD_OK;
    for (int i = 0; i < n_entries; i++) {
        if (status == QD_OK && qd_is_inner_path(entries[i]->d_name))
            status = add_entry(walk, path, entries[i]->d_name, depth);
        free(entries[i]);
    }
    free(entries);
    return status;
}

static qd_status start_walk(folder_walk *walk) {
    qd_model *model = walk->model;
    if (!realpath(walk->root, walk->real_root)) return qd_fail_errno("%s: cannot examine it", walk->root);
    walk->n_used = model->stores.count;
    QD_NEW(&model->arena, walk->used, walk->n_used);
    for (size_t i = 0; i < walk->n_used; i++) walk->used[i] = model->stores.items[i]->path;
    qsort(walk->used, walk->n_used, sizeof *walk->used, compare_strings);
    return qd_find_iteration(model, &walk->iteration);
}

static qd_status add_notes(const folder_walk *walk) {
    qd_model *model = walk->model;
    QD_TRY(qd_mention_note(&walk->secrets, model, qd_why_left_out(QD_FILE_SECRET)));
    QD_TRY(qd_mention_note(&walk->tools, model, qd_why_left_out(QD_FILE_TOOL)));
    QD_TRY(qd_mention_note(&walk->outside, model, "left out, as links that lead out of the folder"));
    QD_TRY(
        qd_mention_note(&walk->unreadable, model, "left out, as broken or looping links, or special files"));
    return qd_mention_note(&walk->placeholders, model,
                           "only Git LFS placeholders; `git lfs pull` fetches them");
}

qd_status qd_add_folder_side_files(qd_model *model, const char *folder) {
    return qd_add_side_files_beside(model, folder, NULL);
}

qd_status qd_add_side_files_beside(qd_model *model, const char *folder,
                                   bool (*is_own)(const char *path, const char *name)) {
    QD_NEED(model->folder = qd_arena_string(&model->arena, folder));
    folder_walk walk = {.model = model, .root = model->folder, .is_own = is_own};
    QD_TRY(start_walk(&walk));
    QD_TRY(walk_folder(&walk, folder, 0));
    return add_notes(&walk);
}

qd_status qd_add_spare_files(qd_model *model) {
    if (model->spare_files.count == 0) return QD_OK;
    folder_walk walk = {.model = model, .root = model->folder, .takes_spares = true};
    QD_TRY(start_walk(&walk));
    for (size_t i = 0; i < model->spare_files.count; i++) {
        const char *name = model->spare_files.items[i];
        QD_NEED(name = qd_arena_copy(&model->arena, name, strlen(name) - qd_ends_with(name, "/")));
        QD_TRY(add_entry(&walk, walk.root, name, 0));
    }
    model->spare_files.count = 0;
    return add_notes(&walk);
}
