/* The entry of a folder is the file that its loaders would start from: the one that the config names, or else
 * the first in their order of preference. If that is an index, its shards are read and checked against it.
 * The names that were found go into a form file, from which a sink can rebuild the folder. */
#include "hf_folder.h"

#include "arithmetic.h"
#include "checksum.h"
#include "file.h"
#include "hf_config.h"
#include "json_text.h"
#include "names.h"
#include "safetensors.h"
#include "side_files.h"
#include "torch.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_INDEX_BYTES (1024 * QD_MIB)
#define SHARD_GLOB "*-[0-9]*-of-[0-9]*"

enum { USUAL_INDEX = 1, N_USUAL_NAMES = 2, UNUSUAL_NAME_PENALTY = 2, STRAY_NAME_PENALTY = 10 };

/* Loaders prefer safetensors where a folder has both. */
const qd_hf_kind qd_hf_safetensors = {
    .format = "hf",
    .shard_format = &qd_format_safetensors,
    .entry_globs = {"model.safetensors", "model.safetensors.index.json",
                    "diffusion_pytorch_model.safetensors.index.json", "diffusion_pytorch_model.safetensors",
                    "*.safetensors.index*.json", "*.safetensors"},
    .bid = 40,
};

const qd_hf_kind qd_hf_bin = {
    .format = "hf-bin",
    .shard_format = &qd_format_torch,
    .entry_globs = {"pytorch_model.bin", "pytorch_model.bin.index.json",
                    "diffusion_pytorch_model.bin.index.json", "diffusion_pytorch_model.bin",
                    "*.bin.index*.json", "*pytorch_model*.bin", "adapter_model.bin"},
    .bid = 39,
};

const qd_hf_kind *qd_hf_kind_of(const qd_model *model) {
    return strcmp(model->format, qd_hf_bin.format) == 0 ? &qd_hf_bin : &qd_hf_safetensors;
}

const char *qd_hf_shard_form(qd_model *model, size_t shard, size_t n_shards) {
    return n_shards == 1 ? QD_TORCH_FORM : qd_arena_format(&model->arena, QD_HF_SHARD_FORM "%zu", shard + 1);
}

typedef struct {
    char name[NAME_MAX + 1], rival[NAME_MAX + 1];
    size_t preference;
} folder_entry;

static size_t preference_for(const qd_hf_kind *kind, const char *name) {
    for (size_t i = 0; i < QD_COUNT(kind->entry_globs) && kind->entry_globs[i]; i++)
        if (fnmatch(kind->entry_globs[i], name, FNM_PERIOD) == 0) return i;
    return SIZE_MAX;
}

json_object *qd_hf_peek_config(const char *folder) {
    char path[PATH_MAX];
    struct stat info;
    snprintf(path, sizeof path, "%s/" QD_HF_CONFIG, folder);
    if (!qd_is_found(stat(path, &info), path) || !S_ISREG(info.st_mode)) return NULL;
    qd_model beside = {.path = folder};
    json_object *config = NULL;
    if (qd_add_side_file(&beside, QD_HF_CONFIG, path) == QD_OK)
        qd_load_json_file(&beside, QD_HF_CONFIG, &config);
    qd_model_free(&beside);
    return config;
}

/* A config that cannot be read names nothing here. Whatever needs its settings says what is wrong with it. */
static bool find_named_entry(const char *folder, folder_entry *entry) {
    json_object *config = qd_hf_peek_config(folder);
    const char *name = qd_json_get_string(config, QD_HF_WEIGHTS_KEY);
    if (name) snprintf(entry->name, sizeof entry->name, "%s", name + (qd_starts_with(name, "./") ? 2 : 0));
    json_object_put(config);
    return name != NULL;
}

static bool find_entry(const qd_hf_kind *kind, const char *path, folder_entry *best) {
    *best = (folder_entry){.preference = SIZE_MAX};
    if (find_named_entry(path, best)) {
        best->preference = 0;
        return qd_ends_with(best->name, ".bin") == (kind == &qd_hf_bin);
    }
    struct dirent **entries;
    int n_entries = scandir(path, &entries, NULL, alphasort);
    if (n_entries < 0) qd_set_errno_message("%s: cannot list it", path);
    for (int i = 0; i < n_entries; i++) {
        const char *name = entries[i]->d_name;
        size_t preference = preference_for(kind, name);
        if (preference < best->preference) {
            *best = (folder_entry){.preference = preference};
            snprintf(best->name, sizeof best->name, "%s", name);
        } else if (preference == best->preference) {
            snprintf(best->rival, sizeof best->rival, "%s", name);
        }
        free(entries[i]);
    }
    if (n_entries >= 0) free(entries);
    return best->name[0] != '\0';
}

int qd_hf_bid(const qd_hf_kind *kind, const qd_probe *probe) {
    folder_entry entry;
    if (!probe->is_folder || !find_entry(kind, probe->path, &entry)) return 0;
    if (entry.preference < N_USUAL_NAMES) return kind->bid;
    /* An adapter, or a file such as ema.safetensors, is the model only where no other format finds one. */
    static const char *const models[] = {"model[.-]*", "pytorch_model*", "diffusion_pytorch_model*", NULL};
    bool is_model = qd_matches_any(entry.name, models);
    return kind->bid - (is_model ? UNUSUAL_NAME_PENALTY : STRAY_NAME_PENALTY);
}

typedef struct {
    qd_model *model;
    const qd_hf_kind *kind;
    const char *folder, *index_name;
    json_object *index;
    QD_LIST(const char *) shards;
    qd_text text, metadata_lines;
    qd_names names;
    qd_mention unlisted, shadowed;
} folder_reader;

static qd_status read_shard(folder_reader *reader, uint32_t shard) {
    qd_model *model = reader->model;
    const char *path = qd_arena_format(&model->arena, "%s/%s", reader->folder, reader->shards.items[shard]);
    QD_NEED(path);
    if (reader->index && access(path, F_OK) != 0 && errno == ENOENT)
        return qd_fail("%s: this shard is missing, though %s lists it; copy or download it", path,
                       reader->index_name);
    const qd_format *format;
    QD_TRY(qd_take_bids(path, (const qd_format *const[]){&qd_format_safetensors, &qd_format_torch, NULL},
                        &format));
    const char *expected = reader->kind->shard_format->name;
    if (!format)
        return qd_fail("%s: not a checkpoint in the %s format, or truncated or damaged at its start; copy or "
                       "download it again, or convert that file itself",
                       path, expected);
    if (format != reader->kind->shard_format)
        return qd_fail("%s: it is in the %s format, not %s; convert that file itself", path, format->name,
                       expected);
    size_t first = model->tensors.count;
    if (reader->kind == &qd_hf_bin) {
        const char *form = qd_hf_shard_form(model, shard, reader->shards.count);
        QD_NEED(form);
        QD_TRY(qd_torch_read_file(model, path, form));
    } else {
        QD_TRY(qd_safetensors_read(path, model, &reader->metadata_lines));
    }
    for (size_t i = first; i < model->tensors.count; i++) model->tensors.items[i].shard = shard;
    return QD_OK;
}

static int compare_strings(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static qd_status list_shards(folder_reader *reader, json_object *weight_map) {
    if (!weight_map || json_object_object_length(weight_map) == 0)
        return qd_fail("it has no weight_map; " QD_DAMAGED);
    json_object_object_foreach(weight_map, name, value) {
        const char *shard = qd_json_as_string(value);
        if (shard && qd_starts_with(shard, "./")) shard += 2;
        if (!shard || !qd_is_inner_path(shard))
            return qd_fail(
                "tensor '%s': its shard '%s' is not a path inside the folder; do not trust this index", name,
                shard ? shard : json_object_to_json_string(value));
        QD_APPEND(reader->shards, shard);
    }
    const char **shards = reader->shards.items;
    size_t n_unique = 0;
    QD_NEED(shards);
    qsort(shards, reader->shards.count, sizeof *shards, compare_strings);
    for (size_t i = 0; i < reader->shards.count; i++)
        if (i == 0 || strcmp(shards[i], shards[n_unique - 1]) != 0) shards[n_unique++] = shards[i];
    reader->shards.count = n_unique;
    return QD_OK;
}

static bool is_in_shard(const folder_reader *reader, const qd_tensor *tensor, const char *shard) {
    return strcmp(reader->shards.items[tensor->shard], shard + (qd_starts_with(shard, "./") ? 2 : 0)) == 0;
}

/* Where two shards hold one name, the index decides. A tensor that it does not list is kept, as loaders do.
 */
static qd_status drop_shadowed(folder_reader *reader, json_object *weight_map) {
    qd_model *model = reader->model;
    bool *is_shadowed;
    QD_NEW(&model->arena, is_shadowed, model->tensors.count);
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        const char *shard = qd_json_get_string(weight_map, tensor->name);
        if (!shard) qd_mention_add(&reader->unlisted, tensor->name);
        is_shadowed[i] = shard && !is_in_shard(reader, tensor, shard);
        if (is_shadowed[i]) qd_mention_add(&reader->shadowed, tensor->name);
    }
    QD_TRY(qd_model_replace(model, is_shadowed));
    model->replaced.count = 0; /* nothing reads them */
    return QD_OK;
}

static qd_status reconcile(folder_reader *reader, json_object *weight_map) {
    qd_model *model = reader->model;
    QD_TRY(drop_shadowed(reader, weight_map));
    QD_TRY(qd_names_index(model, &reader->names));
    json_object_object_foreach(weight_map, name, shard) {
        /* An extra state is listed whether or not it is a tensor. */
        bool may_be_object = reader->kind == &qd_hf_bin && qd_ends_with(name, "_extra_state");
        if (!qd_names_find(&reader->names, name) && !may_be_object)
            return qd_fail(
                "tensor '%s': it is not in %s, so the index is stale; copy or download the folder again",
                name, json_object_get_string(shard));
    }
    QD_TRY(qd_mention_note(&reader->shadowed, model,
                           "in several shards, and taken from the one that the index names"));
    return qd_mention_note(&reader->unlisted, model, "kept, though the index does not list them");
}

static qd_status read_sharded(folder_reader *reader) {
    qd_model *model = reader->model;
    const char *path = qd_arena_format(&model->arena, "%s/%s", reader->folder, reader->index_name);
    QD_NEED(path);
    QD_TRY(qd_add_side_file(model, QD_HF_INDEX_FILE, path));
    const qd_side_file *index = &model->files.items[model->files.count - 1];
    if (index->size_bytes > MAX_INDEX_BYTES)
        return qd_fail("%s: it passes the limit of 1 GiB; " QD_DAMAGED, path);
    QD_TRY(qd_side_file_load(index, &reader->text));
    QD_TRY(qd_check_not_placeholder(reader->text.data, reader->text.length, path));
    if (qd_json_parse(reader->text.data, reader->text.length, &reader->index) != QD_OK)
        return qd_fail("%s: %s; " QD_DAMAGED, path, qd_message());
    json_object *weight_map = qd_json_get(reader->index, "weight_map", json_type_object);
    QD_TRY_IN(list_shards(reader, weight_map), "%s", path);
    for (uint32_t shard = 0; shard < reader->shards.count; shard++) QD_TRY(read_shard(reader, shard));
    QD_TRY_IN(reconcile(reader, weight_map), "%s", path);
    return QD_OK;
}

uint64_t qd_hf_fingerprint(const qd_model *model) {
    uint64_t sum = 0;
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        uint64_t entry[] = {qd_checksum_of(tensor->name, strlen(tensor->name)), tensor->shard,
                            qd_tensor_bytes(tensor)};
        sum += qd_checksum_of(entry, sizeof entry);
    }
    return sum >> 1; /* JSON's integers are signed */
}

static qd_status add_form(folder_reader *reader) {
    qd_text *form = &reader->text;
    form->length = 0;
    qd_text_add(form, "{\"shards\":[");
    for (size_t i = 0; i < reader->shards.count; i++) {
        if (i) qd_text_add(form, ",");
        qd_json_add_string(form, reader->shards.items[i]);
    }
    qd_text_add(form, "]");
    qd_json_add_member(form, "index", reader->index_name);
    qd_text_format(form, ",\"fingerprint\":%" PRIu64 "}\n", qd_hf_fingerprint(reader->model));
    QD_TRY(qd_add_side_text(reader->model, QD_HF_FORM_FILE, form));
    if (reader->kind == &qd_hf_bin) return QD_OK;
    qd_safetensors_read_mark(reader->model, &reader->metadata_lines);
    return qd_add_side_text(reader->model, QD_SAFETENSORS_METADATA_FILE, &reader->metadata_lines);
}

qd_status qd_hf_original_name(const qd_model *model, qd_hf_name *name) {
    json_object *form;
    QD_TRY(qd_load_json_file(model, QD_HF_FORM_FILE, &form));
    json_object *shards = qd_json_get(form, "shards", json_type_array);
    const char *text = qd_json_get_string(form, "index");
    if (!text && qd_json_length(shards)) text = qd_json_as_string(json_object_array_get_idx(shards, 0));
    if (!text || !qd_hf_parse_name(text, name)) *name = (qd_hf_name){0};
    json_object_put(form);
    return QD_OK;
}

static qd_status read_folder(folder_reader *reader, const folder_entry *entry) {
    if (!qd_is_inner_path(entry->name))
        return qd_fail("%s/" QD_HF_CONFIG ": its " QD_HF_WEIGHTS_KEY
                       ", '%s', is not a path inside the folder; do not trust this config",
                       reader->folder, entry->name);
    if (qd_ends_with(entry->name, ".json")) {
        reader->index_name = entry->name;
    } else if (fnmatch(SHARD_GLOB, entry->name, 0) == 0) {
        return qd_fail("%s: it has shards such as %s, but their index is missing; copy or download "
                       "%s",
                       reader->folder, entry->name, reader->kind->entry_globs[USUAL_INDEX]);
    }
    if (entry->rival[0])
        return qd_fail("%s: either %s or %s could be the model; give the file itself, or move the other away",
                       reader->folder, entry->name, entry->rival);
    if (reader->index_name) {
        QD_TRY(read_sharded(reader));
    } else {
        QD_APPEND(reader->shards, entry->name);
        QD_TRY(read_shard(reader, 0));
        QD_TRY_IN(qd_names_check_unique(reader->model), "%s/%s", reader->folder, entry->name);
    }
    QD_TRY(add_form(reader));
    return qd_add_folder_side_files(reader->model, reader->folder);
}

qd_status qd_hf_open(const char *path, qd_model *model) {
    folder_entry entry;
    const qd_hf_kind *kind = qd_hf_kind_of(model);
    if (!find_entry(kind, path, &entry))
        return qd_fail("%s: its weights have just disappeared; run again", path);
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/') length--;
    folder_reader reader = {
        .model = model, .kind = kind, .folder = qd_arena_copy(&model->arena, path, length)};
    QD_NEED(reader.folder);
    qd_status status = read_folder(&reader, &entry);
    json_object_put(reader.index);
    free(reader.shards.items);
    qd_text_free(&reader.text);
    qd_text_free(&reader.metadata_lines);
    qd_names_free(&reader.names);
    return status;
}
