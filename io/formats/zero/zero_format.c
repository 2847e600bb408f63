/* DeepSpeed's checkpoints as a source: which step a folder stands for, and what travels with it. */
#include "zero.h"

#include "arithmetic.h"
#include "file.h"
#include "hf_config.h"
#include "hf_folder.h"
#include "names.h"
#include "side_files.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A Hugging Face folder's bids lie between the last two. */
enum { BID_FOR_TAG = 4, BID_FOR_STEP = 20, BID_OVER_PLACEHOLDERS = 48 };

static const char *const tag_files[] = {"latest", "latest_universal", NULL};

typedef struct {
    char tag[NAME_MAX + 1]; /* empty if the folder is the step's own */
    char rival[NAME_MAX + 1];
    const char *tag_file; /* that names it, or NULL */
    bool is_found;
} step;

static bool is_step(const char *folder, const char *tag) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, tag) < PATH_MAX &&
           qd_zero_list(path, &(qd_zero_listing){0});
}

static bool has_file(const char *folder, const char *name, char path[PATH_MAX]) {
    struct stat info;
    return snprintf(path, PATH_MAX, "%s/%s", folder, name) < PATH_MAX &&
           qd_is_found(stat(path, &info), path) && S_ISREG(info.st_mode);
}

/* It is no input: a trainer may move on to its next step while this one is converted. */
static bool read_tag(const char *folder, const char *name, char tag[NAME_MAX + 1]) {
    char path[PATH_MAX];
    FILE *file = has_file(folder, name, path) ? fopen(path, "re") : NULL;
    if (!file) return false;
    size_t length = fread(tag, 1, NAME_MAX, file);
    fclose(file);
    while (length > 0 && strchr(" \t\r\n/", tag[length - 1])) length--;
    tag[length] = '\0';
    return qd_is_inner_path(tag);
}

static void find_untagged(const char *folder, step *found) {
    DIR *entries = qd_open_folder(folder);
    if (!entries) return;
    for (const struct dirent *entry; (entry = qd_next_entry(entries, folder));) {
        if (!qd_starts_with(entry->d_name, "global_step") || !is_step(folder, entry->d_name)) continue;
        snprintf(found->is_found ? found->rival : found->tag, sizeof found->tag, "%s", entry->d_name);
        found->is_found = true;
    }
    closedir(entries);
}

/* `latest` may name a step that was removed after ds_to_universal.py had converted it. */
static step find_step(const char *folder) {
    step found = {.is_found = is_step(folder, ".")};
    for (const char *const *name = tag_files; *name && !found.is_found; name++) {
        step tagged = {.tag_file = *name};
        if (!read_tag(folder, *name, tagged.tag)) continue;
        tagged.is_found = is_step(folder, tagged.tag);
        if (tagged.is_found || !found.tag_file) found = tagged;
    }
    if (!found.is_found && !found.tag_file) find_untagged(folder, &found);
    return found;
}

/* Under ZeRO-3, a trainer that does not gather the weights saves them empty, or saves none. */
static bool has_placeholders(const qd_probe *probe) {
    int for_safetensors = qd_format_hf.bid(probe), for_bin = qd_format_hf_bin.bid(probe);
    if (for_safetensors + for_bin == 0) return false;
    qd_model model = {.path = probe->path,
                      .format = for_safetensors >= for_bin ? qd_format_hf.name : qd_format_hf_bin.name};
    bool is_open = qd_hf_open(probe->path, &model) == QD_OK, has_some = is_open && model.tensors.count == 0;
    for (size_t i = 0; is_open && i < model.tensors.count; i++)
        has_some |= qd_is_zero_placeholder(&model.tensors.items[i]);
    qd_model_free(&model);
    return has_some;
}

static int bid(const qd_probe *probe) {
    if (!probe->is_folder) return 0;
    step found = find_step(probe->path);
    if (!found.is_found) return found.tag_file ? BID_FOR_TAG : 0;
    return has_placeholders(probe) ? BID_OVER_PLACEHOLDERS : BID_FOR_STEP;
}

/* Other steps, the moments and DeepSpeed's scripts describe nothing that is written. */
static bool is_own(const char *path, const char *name) {
    static const char *const globs[] = {
        "*_model_states.pt", "*_optim_states.pt", "zero", "offloaded_tensors", "latest",
        "latest_universal",  "zero_to_*.py",      NULL};
    return qd_matches_any(name, globs) || is_step(path, ".");
}

/* The step's own folder has the config of the folder above, if that is the one that it was saved into. */
static qd_status find_side_folder(qd_model *model, const char **folder) {
    char path[PATH_MAX], real[PATH_MAX];
    if (has_file(*folder, QD_HF_CONFIG, path) || !realpath(*folder, real)) return QD_OK;
    char *slash = strrchr(real, '/');
    *slash = '\0';
    if (!has_file(real, QD_HF_CONFIG, path)) return QD_OK;
    bool is_tagged = false;
    for (const char *const *name = tag_files; *name; name++) is_tagged |= has_file(real, *name, path);
    if (is_tagged) QD_NEED(*folder = qd_arena_string(&model->arena, real));
    return QD_OK;
}

static qd_status add_side_files(qd_model *model, const char *folder, const step *found) {
    if (!found->tag[0]) QD_TRY(find_side_folder(model, &folder));
    QD_TRY(qd_add_side_files_beside(model, folder, is_own));
    /* Placeholders must not come back beside the weights, even from an archive. */
    qd_mention others = {0};
    for (size_t i = 0; i < model->spare_files.count; i++)
        qd_mention_add(&others, model->spare_files.items[i]);
    model->spare_files.count = 0;
    return qd_mention_note(&others, model, "left out, as other weights or hidden folders");
}

static qd_status open_folder(const char *path, qd_model *model) {
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/') length--;
    QD_NEED(path = qd_arena_copy(&model->arena, path, length));
    step found = find_step(path);
    if (!found.is_found)
        return qd_fail(
            "%s/%s: it names '%s', which is missing or has no files of DeepSpeed's; give a step's folder",
            path, found.tag_file ? found.tag_file : *tag_files, found.tag);
    if (found.rival[0])
        return qd_fail(
            "%s: it has several steps, such as %s and %s, and no file `latest`; give a step's folder", path,
            found.tag, found.rival);
    qd_zero zero = {.model = model, .folder = path};
    if (found.tag[0]) QD_NEED(zero.folder = qd_arena_format(&model->arena, "%s/%s", path, found.tag));
    qd_zero_list(zero.folder, &zero.listing);
    qd_status status = qd_zero_read(&zero);
    qd_zero_close(&zero);
    QD_TRY(status);
    QD_TRY(qd_model_note(model,
                         "read the weights of %s; the optimizer's state is left behind, even by an archive",
                         zero.folder));
    return add_side_files(model, path, &found);
}

const qd_format qd_format_deepspeed = {
    .name = "deepspeed",
    .origin = QD_FROM_TRAINER,
    .summary = "a ZeRO or universal checkpoint of DeepSpeed",
    .bid = bid,
    .open = open_folder,
};
