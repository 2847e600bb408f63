#include "hf_adapter.h"

#include "file.h"
#include "hf_folder.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#define SAFE_ADAPTER QD_HF_ADAPTER_STEM ".safetensors"
#define BIN_ADAPTER QD_HF_ADAPTER_STEM ".bin"

bool qd_has_adapter_tensors(const qd_model *model) {
    /* In memory, the adapter's name follows the letter. */
    static const char *const globs[] = {"base_model.*.lora_[AB].weight", "base_model.*.lora_embedding_[AB]",
                                        NULL};
    for (size_t i = 0; i < model->tensors.count; i++)
        if (qd_matches_any(model->tensors.items[i].name, globs)) return true;
    return false;
}

static const qd_side_file *find_adapter(const qd_model *model) {
    if (!qd_model_find_file(model, QD_HF_ADAPTER_CONFIG)) return NULL;
    const qd_side_file *file = qd_model_find_file(model, SAFE_ADAPTER);
    return file ? file : qd_model_find_file(model, BIN_ADAPTER);
}

/* PEFT finds no `weight` in a packed module, and cannot compute with FP8 ones. */
static bool takes_adapter(const qd_recipe *recipe) {
    const char *activations = recipe->format_options.activations;
    return activations && strcmp(activations, "int8") == 0 && !qd_recipe_uses(recipe, &qd_scheme_int4) &&
           !qd_recipe_uses(recipe, &qd_scheme_fp8);
}

qd_status qd_check_adapter(const qd_model *source, const qd_recipe *recipe, const qd_format *format) {
    const qd_side_file *adapter = find_adapter(source);
    if (!adapter || format->holds_any_form) return QD_OK;
    qd_hf_name name;
    QD_TRY(qd_hf_original_name(source, &name));
    /* Then that file is only the same adapter in its other form. */
    if (strcmp(name.stem, QD_HF_ADAPTER_STEM) == 0) return QD_OK;
    bool is_folder = format->classify_entry == qd_hf_classify_entry;
    if (is_folder && (format == qd_format_named(format->name) || takes_adapter(recipe))) return QD_OK;
    return qd_fail(
        "transformers applies the adapter beside its weights, %s, and %s%s%s; merge it with PEFT's "
        "merge_and_unload, or, for the weights without it, %smove " QD_HF_ADAPTER_CONFIG " away",
        adapter->name, is_folder ? "cannot apply it to a folder quantized like this" : "the ",
        is_folder ? "" : format->name, is_folder ? "" : " format would drop it",
        source->format_version ? "restore the archive and " : "");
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

qd_status qd_check_older_adapter(const qd_model *model, const char *folder, const char *weights_name) {
    if (qd_starts_with(weights_name, QD_HF_ADAPTER_STEM ".")) return QD_OK;
    QD_TRY(refuse_if_it_stays(model, folder, QD_HF_ADAPTER_CONFIG));
    if (!qd_model_find_file(model, QD_HF_ADAPTER_CONFIG)) return QD_OK;
    /* PEFT prefers safetensors. */
    QD_TRY(refuse_if_it_stays(model, folder, SAFE_ADAPTER));
    return qd_model_find_file(model, SAFE_ADAPTER) ? QD_OK : refuse_if_it_stays(model, folder, BIN_ADAPTER);
}
