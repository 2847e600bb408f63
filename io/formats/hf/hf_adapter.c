#include "hf_adapter.h"

#include "file.h"
#include "hf_folder.h"

#include <limits.h>
#include <stdio.h>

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

const qd_side_file *qd_find_adapter(const qd_model *model) {
    if (!qd_model_find_file(model, QD_HF_ADAPTER_CONFIG)) return NULL;
    const qd_side_file *file = qd_model_find_file(model, SAFE_ADAPTER);
    return file ? file : qd_model_find_file(model, BIN_ADAPTER);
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
