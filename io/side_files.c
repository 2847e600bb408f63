#include "side_files.h"

#include "arithmetic.h"
#include "file.h"
#include "names.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_DEPTH = 16, MAX_POINTER_BYTES = 256 };
#define MAX_SIDE_FILE_BYTES (256 * QD_MIB)

static const char *const weight_copies[] = {"model*.safetensors*",
                                            "pytorch_model*.bin*",
                                            "diffusion_pytorch_model*",
                                            "consolidated*",
                                            "tf_model*.h5*",
                                            "flax_model*.msgpack*",
                                            "rust_model.ot",
                                            "openvino_model*",
                                            "*.onnx",
                                            "*.onnx_data",
                                            "*.tflite",
                                            "*.gguf",
                                            "*.mlmodel",
                                            "*.mlpackage",
                                            "*.qd",
                                            NULL};

typedef struct {
    qd_model *model;
    const char *root;
    const char **used; /* sorted paths of the files that are read already */
    size_t n_used;
    qd_mention copies, too_large, unreadable, placeholders;
} folder_walk;

static int compare_strings(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static qd_status check_content(folder_walk *walk, const char *name) {
    const qd_side_file *file = &walk->model->files.items[walk->model->files.count - 1];
    if (file->size_bytes > MAX_POINTER_BYTES) return QD_OK;
    qd_text content = {0};
    qd_status status = qd_side_file_load(file, &content);
    if (status == QD_OK && qd_starts_with(content.data, QD_LFS_POINTER))
        qd_mention_add(&walk->placeholders, name);
    qd_text_free(&content);
    return status;
}

static qd_status walk_folder(folder_walk *walk, const char *path, size_t depth);

static qd_status add_entry(folder_walk *walk, const char *folder, const char *base, size_t depth) {
    const char *path = qd_arena_format(&walk->model->arena, "%s/%s", folder, base);
    QD_NEED(path);
    const char *name = path + strlen(walk->root) + 1;
    if (bsearch(&path, walk->used, walk->n_used, sizeof path, compare_strings)) return QD_OK;
    struct stat link, info;
    bool exists = qd_is_found(lstat(path, &link), path) && qd_is_found(stat(path, &info), path),
         is_folder = exists && S_ISDIR(info.st_mode);
    if (is_folder && (base[0] == '.' || qd_ends_with(base, ".qdist-partial"))) return QD_OK;
    /* sentence-transformers keeps further modules, with weights of their own, in numbered folders. */
    bool is_in_module = depth > 0 && name[strspn(name, "0123456789")] == '_' && name[0] != '_';
    if (!is_in_module && qd_matches_any(base, weight_copies)) {
        qd_mention_add(&walk->copies, name);
    } else if (is_folder && !S_ISLNK(link.st_mode)) {
        return walk_folder(walk, path, depth + 1);
    } else if (!exists || !S_ISREG(info.st_mode)) {
        qd_mention_add(&walk->unreadable, name);
    } else if ((uint64_t)info.st_size > MAX_SIDE_FILE_BYTES) {
        qd_mention_add(&walk->too_large, name);
    } else {
        QD_TRY(qd_add_side_file(walk->model, name, path));
        return check_content(walk, name);
    }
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

qd_status qd_add_folder_side_files(qd_model *model, const char *folder) {
    folder_walk walk = {.model = model, .root = folder, .n_used = model->stores.count};
    QD_NEW(&model->arena, walk.used, walk.n_used);
    for (size_t i = 0; i < walk.n_used; i++) walk.used[i] = model->stores.items[i]->path;
    qsort(walk.used, walk.n_used, sizeof *walk.used, compare_strings);
    QD_TRY(walk_folder(&walk, folder, 0));
    QD_TRY(qd_mention_note(&walk.copies, model, "left out, as other copies of the weights"));
    QD_TRY(qd_mention_note(&walk.too_large, model, "left out, as side files over 256 MiB"));
    QD_TRY(qd_mention_note(&walk.unreadable, model,
                           "left out, as broken links, linked folders or special files"));
    return qd_mention_note(&walk.placeholders, model,
                           "only Git LFS placeholders; `git lfs pull` fetches them");
}
