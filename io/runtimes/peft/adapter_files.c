/* An adapter's files: in a folder of its own, beside a model's weights, or inside an archive. */
#include "merger.h"

#include "file.h"
#include "hf_folder.h"
#include "names.h"
#include "reader.h"
#include "safetensors.h"
#include "side_files.h"
#include "torch.h"

#include <string.h>

/* PEFT too prefers the first. */
static const qd_side_file *find_weights(const qd_model *model) {
    const qd_side_file *file = qd_model_find_file(model, QD_HF_SAFE_ADAPTER);
    return file ? file : qd_model_find_file(model, QD_HF_BIN_ADAPTER);
}

qd_status qd_find_adapter_beside(const qd_model *model, qd_adapter *adapter, bool *is_found) {
    const qd_side_file *config = qd_model_find_file(model, QD_HF_ADAPTER_CONFIG),
                       *weights = find_weights(model);
    *is_found = false;
    if (!config || !weights) return QD_OK;
    qd_hf_name name;
    QD_TRY(qd_hf_original_name(model, &name));
    /* Otherwise the model is itself the adapter, and that file its other form. */
    *is_found = strcmp(name.stem, QD_HF_ADAPTER_STEM) != 0;
    *adapter = (qd_adapter){.path = model->path, .config = *config, .weights = *weights};
    return QD_OK;
}

static void drop_files(qd_model *model, const char *const *globs) {
    size_t n_kept = 0;
    for (size_t i = 0; i < model->files.count; i++)
        if (!qd_matches_any(model->files.items[i].name, globs))
            model->files.items[n_kept++] = model->files.items[i];
    model->files.count = n_kept;
}

void qd_drop_adapter_files(qd_model *model) {
    drop_files(model, QD_WORDS(QD_HF_ADAPTER_CONFIG, QD_HF_SAFE_ADAPTER, QD_HF_BIN_ADAPTER));
}

static qd_status list_folder(qd_model *model, const char *path, const qd_model **folder) {
    qd_model *files;
    QD_TRY(qd_model_add_input(model, &files));
    QD_NEED(files->path = qd_arena_string(&files->arena, path));
    QD_TRY(qd_add_folder_side_files(files, files->path));
    *folder = files;
    return qd_model_share_stores(model, files);
}

/* LLaVA's and LongLoRA's loaders add these, and PEFT's does not. */
static qd_status refuse_trained_apart(const qd_adapter *adapter) {
    const qd_model *folder = adapter->folder;
    for (size_t i = 0; i < folder->files.count + folder->spare_files.count; i++) {
        const char *name = i < folder->files.count ? folder->files.items[i].name
                                                   : folder->spare_files.items[i - folder->files.count];
        if (qd_matches_any(
                name, QD_WORDS("non_lora_trainables.bin", "non_lora_state_dict.bin", "trainable_params.bin")))
            return qd_fail("--lora %s: its %s has weights that were trained beside the adapter; merge it "
                           "with that trainer's script, or move the file away to do without them",
                           adapter->path, name);
    }
    return QD_OK;
}

static qd_status take_config(qd_adapter *adapter) {
    const qd_side_file *config = qd_model_find_file(adapter->folder, QD_HF_ADAPTER_CONFIG);
    if (!config)
        return qd_fail("--lora %s: it comes without " QD_HF_ADAPTER_CONFIG
                       "; give the folder that PEFT's save_pretrained wrote",
                       adapter->path);
    adapter->config = *config;
    return refuse_trained_apart(adapter);
}

qd_status qd_find_adapter(qd_model *model, const char *folder, qd_adapter *adapter) {
    *adapter = (qd_adapter){.path = folder};
    QD_TRY(list_folder(model, folder, &adapter->folder));
    QD_TRY(take_config(adapter));
    const qd_side_file *weights = find_weights(adapter->folder);
    if (!weights)
        return qd_fail("--lora %s: it has neither " QD_HF_SAFE_ADAPTER " nor " QD_HF_BIN_ADAPTER
                       "; copy or download the whole adapter",
                       folder);
    adapter->weights = *weights;
    return QD_OK;
}

qd_status qd_find_adapter_config(qd_model *model, qd_model *tensors, qd_adapter *adapter) {
    bool is_beside = false;
    if (tensors->format_version) QD_TRY(qd_find_adapter_beside(tensors, adapter, &is_beside));
    if (is_beside) {
        adapter->folder = tensors;
        return QD_OK;
    }
    *adapter = (qd_adapter){.path = tensors->path, .folder = tensors, .tensors = tensors};
    if (tensors->format_version) return take_config(adapter);
    const char *path = tensors->path, *slash = strrchr(path, '/');
    const char *folder = slash ? qd_arena_copy(&model->arena, path, (size_t)(slash - path) + 1) : ".";
    QD_NEED(folder);
    QD_TRY(list_folder(model, folder, &adapter->folder));
    return take_config(adapter);
}

static qd_status read_weights(const qd_side_file *file, qd_model *tensors) {
    qd_range range = {
        .store = file->store, .offset_bytes = file->offset_bytes, .size_bytes = file->size_bytes};
    if (!file->store) QD_TRY(qd_add_memory_range(tensors, file->name, file->bytes, file->size_bytes, &range));
    /* An archive's checksum is of the whole file. */
    if (file->checksum) QD_TRY(qd_side_file_stream(file, NULL, NULL));
    qd_reader reader = {0};
    qd_text text = {0};
    char start[256];
    size_t n_bytes = file->size_bytes < sizeof start ? file->size_bytes : sizeof start;
    qd_status status = qd_range_read(&reader, range, 0, n_bytes, start);
    if (status == QD_OK) status = qd_check_not_placeholder(start, n_bytes, file->name);
    if (status == QD_OK)
        status = qd_ends_with(file->name, ".bin") ? qd_torch_read(&reader, tensors, range, "", NULL)
                                                  : qd_safetensors_read_range(range, tensors, &text);
    qd_text_free(&text);
    qd_reader_close(&reader);
    QD_TRY(status);
    return qd_names_check_unique(tensors);
}

qd_status qd_open_adapter(qd_model *model, qd_adapter *adapter) {
    if (adapter->tensors) return QD_OK;
    QD_TRY(qd_model_add_input(model, &adapter->tensors));
    QD_TRY(read_weights(&adapter->weights, adapter->tensors));
    return qd_model_share_stores(model, adapter->tensors);
}

#define VOCABULARIES                                                                                         \
    "tokenizer.json", "tokenizer*.model*", "vocab.*", "spiece.model", "sentencepiece*.model", "tekken.json", \
        "*.tiktoken", "tiktoken.model"
#define TEMPLATES "chat_template.*", "additional_chat_templates/*"
#define OTHER_TOKENIZER_FILES                                                                                \
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"

static bool has_file(const qd_model *model, const char *const *globs) {
    for (size_t i = 0; i < model->files.count; i++)
        if (qd_matches_any(model->files.items[i].name, globs)) return true;
    return false;
}

/* The files of two tokenizers would not make one. A processor's chat_template.json is no tokenizer's. */
qd_status qd_take_adapter_tokenizer(qd_model *model, const qd_adapter *adapter) {
    const qd_model *folder = adapter->folder;
    if (!folder) return QD_OK;
    if (has_file(folder, QD_WORDS(VOCABULARIES)))
        drop_files(model, QD_WORDS(VOCABULARIES, OTHER_TOKENIZER_FILES, "chat_template.jinja"));
    if (has_file(folder, QD_WORDS(TEMPLATES))) drop_files(model, QD_WORDS(TEMPLATES));
    qd_mention taken = {0};
    for (const qd_side_file *f = folder->files.items; f < folder->files.items + folder->files.count; f++) {
        if (!qd_matches_any(f->name, QD_WORDS(VOCABULARIES, OTHER_TOKENIZER_FILES, TEMPLATES))) continue;
        const qd_side_file *older = qd_model_find_file(model, f->name);
        if (older)
            model->files.items[older - model->files.items] = *f;
        else
            QD_TRY(qd_model_add_file(model, *f));
        qd_mention_add(&taken, f->name);
    }
    return qd_mention_note(&taken, model, "taken from the adapter, which was trained with them");
}
