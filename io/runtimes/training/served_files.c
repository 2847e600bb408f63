/* The side files of a served model. Whatever describes other weights must not come along: their index, their
 * quantization, an adapter for them, or the trainer's own state. */
#include "training.h"

#include "file_roles.h"
#include "hf_config.h"

static bool is_served(const qd_side_file *file) {
    static const char *const stale[] = {"*.index.json", "*.index.*.json", "adapter_*", "*.safetensors",
                                        "*.bin",        "*.pt",           "*.pth",     NULL};
    return !qd_is_form_file(file) && !qd_matches_any(file->name, stale) &&
           qd_file_role_of(file->name, &(qd_iteration){0}) == QD_FILE_PLAIN;
}

static bool has_tokenizer(const qd_model *model) {
    static const char *const globs[] = {"token*", "vocab.*", "*.model", "tekken.json", NULL};
    for (size_t i = 0; i < model->files.count; i++)
        if (qd_matches_any(model->files.items[i].name, globs)) return true;
    return false;
}

qd_status qd_take_served_files(qd_model *model, const qd_model *like) {
    /* The files of two tokenizers would not make one. */
    bool keeps_own = !like || !has_tokenizer(like);
    size_t n_kept = 0;
    for (size_t i = 0; keeps_own && i < model->files.count; i++) {
        qd_side_file file = model->files.items[i];
        if (is_served(&file) && qd_is_loaded_file(file.name) &&
            !(like && qd_model_find_file(like, file.name)))
            model->files.items[n_kept++] = file;
    }
    model->files.count = n_kept;
    model->spare_files.count = 0;
    if (!like) return QD_OK;
    for (size_t i = 0; i < like->files.count; i++)
        if (is_served(&like->files.items[i])) QD_APPEND(model->files, like->files.items[i]);
    model->folder = like->folder;
    return qd_set_quantization_config(model, NULL, NULL);
}
