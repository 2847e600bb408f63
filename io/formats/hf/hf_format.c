/* Hugging Face folders as formats, and the writing of one. The source's shards keep their names if the
 * tensors are still in their order, and its index is copied if it is still true. Otherwise the tensors are
 * cut into new shards, under the names that the model's library looks for. */
#include "hf_folder.h"

#include "file.h"
#include "hf_config.h"
#include "json_text.h"
#include "names.h"
#include "safetensors.h"
#include "torch.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_SHARD_BYTES ((uint64_t)5 * 1000 * 1000 * 1000)

#define SHARD_TREES QD_HF_SHARD_FORM "*" QD_TORCH_TREE_ENDING

typedef struct {
    qd_sink *sink;
    qd_model *model;
    const qd_hf_kind *kind;
    qd_safetensors_metadata metadata;
    qd_text text;
    json_object *form;
    qd_names names;
    QD_LIST(const char *) shards;
    const char *index_name;
    bool keeps_shards, keeps_index;
} folder_writer;

/* Such as gptq_model-4bit-128g, which only AutoGPTQ looks for. */
static bool is_stale_gptq_name(const qd_model *model, const qd_hf_name *name) {
    bool is_stale = strcasestr(name->stem, "gptq") && !qd_model_find_file(model, "quantize_config.json");
    for (size_t i = 0; is_stale && i < model->tensors.count; i++)
        is_stale = !qd_ends_with(model->tensors.items[i].name, ".qweight");
    return is_stale;
}

static qd_status adopt_original_shards(folder_writer *w) {
    const qd_side_file *file = qd_model_find_file(w->model, QD_HF_FORM_FILE);
    if (!file || strcmp(w->model->source_format, w->kind->format) != 0) return QD_OK;
    QD_TRY(qd_side_file_load(file, &w->text));
    QD_TRY_IN(qd_json_parse(w->text.data, w->text.length, &w->form), "%s", file->name);
    json_object *shards = qd_json_get(w->form, "shards", json_type_array);
    size_t n_shards = shards ? json_object_array_length(shards) : 0, n_seen = 0;
    for (size_t i = 0; i < w->model->tensors.count; i++) {
        uint32_t shard = w->model->tensors.items[i].shard;
        if (shard + (size_t)1 < n_seen) return QD_OK;
        n_seen = shard + (size_t)1;
    }
    if (w->sink->shard_bytes || n_seen > n_shards || n_shards == 0) return QD_OK;
    qd_hf_name original;
    uint64_t fingerprint;
    bool is_unchanged =
        qd_json_get_count(w->form, "fingerprint", &fingerprint) && fingerprint == qd_hf_fingerprint(w->model);
    QD_TRY(qd_hf_original_name(w->model, &original));
    if (!is_unchanged && is_stale_gptq_name(w->model, &original)) return QD_OK;
    for (size_t i = 0; i < n_shards; i++) {
        const char *name = qd_json_as_string(json_object_array_get_idx(shards, i));
        if (!name) return qd_fail("%s: a shard has no name; " QD_DAMAGED, file->name);
        QD_APPEND(w->shards, name);
    }
    w->keeps_shards = true;
    w->keeps_index = is_unchanged;
    w->index_name = qd_json_get_string(w->form, "index");
    return QD_OK;
}

/* Whether the tensors are named as in a saved LoRA adapter, whatever file holds them now. */
static bool has_adapter_tensors(const qd_model *model) {
    /* In memory, the adapter's name follows the letter. */
    static const char *const globs[] = {"base_model.*.lora_[AB].weight", "base_model.*.lora_embedding_[AB]",
                                        NULL};
    for (size_t i = 0; i < model->tensors.count; i++)
        if (qd_matches_any(model->tensors.items[i].name, globs)) return true;
    return false;
}

/* Each library looks for its own stem, such as adapter_model or diffusion_pytorch_model. */
static qd_status choose_name(const folder_writer *w, qd_hf_name *name) {
    bool is_bin = w->kind == &qd_hf_bin, was_named;
    QD_TRY(qd_hf_original_name(w->model, name));
    /* The file that the config names is no more. */
    QD_TRY(qd_cut_config_member(w->model, QD_HF_WEIGHTS_KEY, &was_named));
    if (was_named || is_stale_gptq_name(w->model, name)) *name = (qd_hf_name){.stem = "model"};
    if (name->stem[0] && name->is_bin == is_bin) return QD_OK;
    const char *path = qd_output_input(w->sink->output)->path, *slash = path ? strrchr(path, '/') : NULL;
    if (!name->stem[0] && path && qd_hf_parse_name(slash ? slash + 1 : path, name)) name->variant[0] = '\0';
    if (has_adapter_tensors(w->model)) *name = (qd_hf_name){.stem = QD_HF_ADAPTER_STEM};
    qd_hf_translate_name(name, is_bin);
    return QD_OK;
}

static qd_status cut_shards(folder_writer *w) {
    qd_model *model = w->model;
    qd_hf_name name;
    QD_TRY(choose_name(w, &name));
    bool is_adapter = strcmp(name.stem, QD_HF_ADAPTER_STEM) == 0;
    uint64_t limit = w->sink->shard_bytes ? w->sink->shard_bytes
                     : is_adapter         ? UINT64_MAX
                                          : DEFAULT_SHARD_BYTES,
             filled = 0;
    uint32_t last = 0;
    for (size_t i = 0; i < model->tensors.count; i++) {
        uint64_t n_bytes = qd_tensor_bytes(&model->tensors.items[i]);
        if (filled > 0 && n_bytes > 0 && filled + n_bytes > limit) {
            last++;
            filled = 0;
        }
        filled += n_bytes;
        size_t owner = model->tensors.items[i].tied_to;
        model->tensors.items[i].shard = owner == QD_UNTIED ? last : model->tensors.items[owner].shard;
    }
    if (is_adapter && last)
        return qd_fail_usage("PEFT loads an adapter from one file only; drop --shard-size");
    for (uint32_t i = 0; i <= last; i++) {
        const char *shard = qd_hf_shard_name(&model->arena, &name, i, last + 1);
        QD_NEED(shard);
        QD_APPEND(w->shards, shard);
    }
    if (last) QD_NEED(w->index_name = qd_hf_index_name(&model->arena, &name));
    return QD_OK;
}

static qd_status lay_out_safetensors(folder_writer *w, size_t shard, qd_tensor **tensors, size_t n_tensors) {
    const char *metadata = qd_safetensors_metadata_of(&w->metadata, w->keeps_shards ? shard : 0);
    /* Older transformers refuse a shard whose metadata does not name the framework. */
    if (!*metadata && !w->keeps_shards) metadata = qd_safetensors_metadata_of(&w->metadata, SIZE_MAX);
    return qd_safetensors_lay_out(w->sink, w->shards.items[shard], tensors, n_tensors, metadata);
}

static qd_status lay_out_torch(folder_writer *w, size_t shard, qd_tensor **tensors, size_t n_tensors,
                               qd_torch_file *file) {
    const char *form = NULL;
    if (w->keeps_shards) QD_NEED(form = qd_hf_shard_form(w->model, shard, w->shards.count));
    return qd_torch_create_file(w->model, w->sink->output, w->shards.items[shard], tensors, n_tensors, form,
                                file);
}

static int compare_shards(const void *left, const void *right) {
    const qd_tensor *a = *(qd_tensor *const *)left, *b = *(qd_tensor *const *)right;
    if (a->shard != b->shard) return a->shard < b->shard ? -1 : 1;
    return (a > b) - (a < b);
}

static qd_status lay_out_shards(folder_writer *w) {
    qd_model *model = w->model;
    qd_tensor **tensors;
    qd_torch_file *torch_files; /* the last stays empty */
    QD_NEW(&model->arena, tensors, model->tensors.count);
    QD_NEW(&model->arena, torch_files, w->shards.count + 1);
    w->sink->state = torch_files;
    for (size_t i = 0; i < model->tensors.count; i++) tensors[i] = &model->tensors.items[i];
    qsort(tensors, model->tensors.count, sizeof *tensors, compare_shards);
    for (size_t shard = 0, next = 0; shard < w->shards.count; shard++) {
        size_t first = next;
        while (next < model->tensors.count && tensors[next]->shard == shard) next++;
        if (next == first && model->tensors.count > 0) continue;
        QD_TRY(w->kind == &qd_hf_bin ? lay_out_torch(w, shard, tensors + first, next - first, torch_files++)
                                     : lay_out_safetensors(w, shard, tensors + first, next - first));
    }
    return QD_OK;
}

static qd_status note_unused_trees(qd_model *model) {
    for (size_t i = 0; i < model->files.count; i++)
        if (fnmatch(SHARD_TREES, model->files.items[i].name, 0) == 0)
            return qd_model_note(model, "left out, as their shards are gone: objects that are not tensors");
    return QD_OK;
}

static qd_status write_index(folder_writer *w) {
    const qd_side_file *original = qd_model_find_file(w->model, QD_HF_INDEX_FILE);
    if (w->keeps_index && original) return qd_output_copy(w->sink->output, w->index_name, original);
    QD_TRY(qd_names_index(w->model, &w->names));
    uint64_t total_bytes = 0;
    for (size_t i = 0; i < w->names.count; i++) total_bytes += qd_tensor_bytes(w->names.sorted[i]);
    qd_text *index = &w->text;
    index->length = 0;
    qd_text_format(index, "{\n  \"metadata\": {\n    \"total_size\": %" PRIu64 "\n  },\n  \"weight_map\": {",
                   total_bytes);
    for (size_t i = 0; i < w->names.count; i++) {
        qd_text_add(index, i ? ",\n    " : "\n    ");
        qd_json_add_string(index, w->names.sorted[i]->name);
        qd_text_add(index, ": ");
        qd_json_add_string(index, w->shards.items[w->names.sorted[i]->shard]);
    }
    qd_text_add(index, "\n  }\n}\n");
    QD_TRY(qd_text_status(index));
    return qd_output_copy(w->sink->output, w->index_name,
                          &(qd_side_file){.size_bytes = index->length, .bytes = index->data});
}

/* With new names, a side file could have one of them, or one that loaders prefer. */
static qd_status copy_side_files(folder_writer *w) {
    qd_model *model = w->model;
    const char *main_name = w->index_name ? w->index_name : w->shards.items[0];
    qd_mention rivals = {0};
    for (size_t i = 0; i < model->files.count; i++) {
        const qd_side_file *file = &model->files.items[i];
        if (!w->keeps_shards && qd_hf_classify_entry(file->name, main_name) == QD_ENTRY_WEIGHTS)
            qd_mention_add(&rivals, file->name);
        else if (!qd_is_form_file(file))
            QD_TRY(qd_output_copy(w->sink->output, file->name, file));
    }
    return qd_mention_note(&rivals, model, "left out, as loaders would take them for the new weights");
}

/* Floats have only masks and positions beside them. */
static bool has_codes(const qd_model *model) {
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++)
        if (t->n_dims == 2 && !qd_dtype_is_wide_float(t->dtype) && t->dtype != QD_I64 && t->dtype != QD_BOOL)
            return true;
    return false;
}

/* A source without a config leaves the folder's own in place, and loaders go by that. */
static qd_status check_older_config(const qd_model *model, const char *folder, const char *weights_name) {
    if (qd_model_find_file(model, QD_HF_CONFIG) || qd_starts_with(weights_name, QD_HF_ADAPTER_STEM "."))
        return QD_OK;
    json_object *config = qd_hf_peek_config(folder);
    const char *named = qd_json_get_string(config, QD_HF_WEIGHTS_KEY);
    const char *key = NULL;
    if (named && strcmp(named + (qd_starts_with(named, "./") ? 2 : 0), weights_name) != 0)
        key = QD_HF_WEIGHTS_KEY;
    if (qd_json_get(config, "quantization_config", json_type_object) && !has_codes(model))
        key = "quantization_config";
    json_object_put(config);
    if (!key) return QD_OK;
    return qd_fail("%s/" QD_HF_CONFIG
                   ": it would stay, and its %s does not describe the new weights; take that "
                   "out of it, or choose another output",
                   folder, key);
}

/* Fails if the folder has this file, and the model brings none to replace it. */
static qd_status refuse_if_it_stays(const qd_model *model, const char *folder, const char *name) {
    if (qd_model_find_file(model, name)) return QD_OK;
    char path[PATH_MAX];
    mode_t mode;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    QD_TRY(qd_examine(path, &mode));
    if (!mode) return QD_OK;
    return qd_fail(
        "%s: transformers would apply this older adapter to the new weights, and even --force does "
        "not remove it; move it away, or choose another output",
        path);
}

static qd_status check_older_adapter(const qd_model *model, const char *folder, const char *weights_name) {
    if (qd_starts_with(weights_name, QD_HF_ADAPTER_STEM ".")) return QD_OK;
    QD_TRY(refuse_if_it_stays(model, folder, QD_HF_ADAPTER_CONFIG));
    if (!qd_model_find_file(model, QD_HF_ADAPTER_CONFIG)) return QD_OK;
    /* PEFT prefers safetensors. */
    QD_TRY(refuse_if_it_stays(model, folder, QD_HF_SAFE_ADAPTER));
    return qd_model_find_file(model, QD_HF_SAFE_ADAPTER)
               ? QD_OK
               : refuse_if_it_stays(model, folder, QD_HF_BIN_ADAPTER);
}

static qd_status check_older_files(const folder_writer *w) {
    if (qd_output_is_comparing(w->sink->output)) return QD_OK;
    const char *folder = qd_output_path(w->sink->output);
    const char *weights_name = w->index_name ? w->index_name : w->shards.items[0];
    QD_TRY(check_older_adapter(w->model, folder, weights_name));
    return check_older_config(w->model, folder, weights_name);
}

static qd_status write_folder(folder_writer *w) {
    qd_model *model = w->model;
    QD_TRY(qd_safetensors_metadata_load(model, &w->metadata));
    QD_TRY(adopt_original_shards(w));
    if (!w->keeps_shards) QD_TRY(cut_shards(w));
    QD_TRY(check_older_files(w));
    QD_TRY(copy_side_files(w));
    QD_TRY(lay_out_shards(w));
    if (w->kind == &qd_hf_bin) QD_TRY(note_unused_trees(w->model));
    return w->index_name ? write_index(w) : QD_OK;
}

static qd_status lay_out(qd_sink *sink) {
    folder_writer w = {.sink = sink, .model = sink->model, .kind = qd_hf_kind_of(sink->model)};
    qd_status status = write_folder(&w);
    qd_safetensors_metadata_free(&w.metadata);
    qd_text_free(&w.text);
    json_object_put(w.form);
    qd_names_free(&w.names);
    free(w.shards.items);
    return status;
}

static qd_status finish_torch_files(qd_sink *sink) {
    for (const qd_torch_file *file = sink->state; file->zip; file++) QD_TRY(qd_torch_finish_file(file));
    return QD_OK;
}

/* Weights under another stem, such as an adapter's, are a checkpoint of their own and stay. The files that
 * speak of a vocabulary's tokens go with it. */
qd_entry_role qd_hf_classify_entry(const char *name, const char *main_name) {
    static const char *const vocabularies[] = {"tokenizer.json",
                                               "tokenizer.model",
                                               "spiece.model",
                                               "sentencepiece.bpe.model",
                                               "vocab.json",
                                               "vocab.txt",
                                               NULL};
    static const char *const dependents[] = {"tokenizer_config.json",
                                             "special_tokens_map.json",
                                             "added_tokens.json",
                                             "merges.txt",
                                             "chat_template.jinja",
                                             "generation_config.json",
                                             NULL};
    qd_hf_name entry, main;
    if (!qd_hf_parse_name(main_name, &main))
        return strcmp(name, main_name) == 0 ? QD_ENTRY_WEIGHTS : QD_ENTRY_FOREIGN;
    if (qd_hf_parse_name(name, &entry) && qd_hf_are_rivals(entry, main)) return QD_ENTRY_WEIGHTS;
    if (!qd_hf_are_rivals(main, (qd_hf_name){.stem = "model"})) return QD_ENTRY_FOREIGN;
    if (qd_is_quantization_file(name)) return QD_ENTRY_WEIGHTS;
    if (qd_matches_any(name, vocabularies)) return QD_ENTRY_COMPANION;
    return qd_matches_any(name, dependents) ? QD_ENTRY_DEPENDENT : QD_ENTRY_FOREIGN;
}

static int bid_for_safetensors(const qd_probe *probe) {
    return qd_hf_bid(&qd_hf_safetensors, probe);
}

static int bid_for_bin(const qd_probe *probe) {
    return qd_hf_bid(&qd_hf_bin, probe);
}

const qd_format qd_format_hf = {
    .name = "hf",
    .summary = "a Hugging Face folder, of floats or compressed-tensors",
    .bid = bid_for_safetensors,
    .open = qd_hf_open,
    .lay_out = lay_out,
    .classify_entry = qd_hf_classify_entry,
    .holds_side_files = true,
    .is_sharded = true,
};

const qd_format qd_format_hf_bin = {
    .name = "hf-bin",
    .summary = "the same with torch files: pytorch_model.bin or its shards",
    .bid = bid_for_bin,
    .open = qd_hf_open,
    .lay_out = lay_out,
    .finish = finish_torch_files,
    .form_files = SHARD_TREES,
    .form_summary = "the shards' objects that are not tensors",
    .classify_entry = qd_hf_classify_entry,
    .holds_tied_names = true,
    .holds_side_files = true,
    .is_sharded = true,
    .needs_crcs = true,
};
