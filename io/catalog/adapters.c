/* Which adapters a source is merged with: the one beside its weights, and then those of --lora. */
#include "adapters.h"

#include "gguf.h"
#include "hf_config.h"
#include "hf_folder.h"

#include <sys/stat.h>

qd_status qd_has_adapter_beside(const qd_model *model, bool *is_found) {
    qd_adapter adapter;
    return qd_find_adapter_beside(model, &adapter, is_found);
}

static qd_status find_named(qd_model *model, const char *path, qd_adapter *adapter) {
    struct stat info;
    if (stat(path, &info) != 0) return qd_fail_errno("--lora %s: cannot examine it", path);
    if (S_ISDIR(info.st_mode)) return qd_find_adapter(model, path, adapter);
    qd_model *tensors;
    QD_TRY(qd_source_open_beside(model, path, &tensors));
    return qd_find_adapter_config(model, tensors, adapter);
}

qd_status qd_list_adapters(qd_model *model, const qd_source_options *options, qd_adapters *adapters) {
    *adapters = (qd_adapters){0};
    if (!options->merges_adapter_beside && !options->like && options->adapters.count == 0) return QD_OK;
    qd_adapter *items, beside;
    bool is_beside;
    QD_TRY(qd_find_adapter_beside(model, &beside, &is_beside));
    QD_NEW(&model->arena, items, options->adapters.count + 1);
    bool is_named = false;
    for (size_t i = 0; i < options->adapters.count; i++) {
        QD_TRY(find_named(model, options->adapters.items[i], &items[i + 1]));
        if (is_beside && !is_named) QD_TRY(qd_is_same_adapter(&beside, &items[i + 1], &is_named));
    }
    if (is_beside) qd_drop_adapter_files(model);
    size_t n_beside = is_beside && !is_named;
    if (n_beside) items[0] = beside;
    *adapters = (qd_adapters){.items = items + 1 - n_beside, .count = options->adapters.count + n_beside};
    return QD_OK;
}

/* A scheme would otherwise keep the groups of the weights that stay as they are, and loaders fuse those with
 * the others. Returns whether any weight is quantized. */
static bool forget_packings(qd_model *model) {
    bool is_quantized = false;
    for (qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        is_quantized |= t->packing || !qd_scheme_of(t->scheme)->is_plain;
        t->packing = NULL;
    }
    return is_quantized;
}

qd_status qd_merge_adapters(qd_model *model, qd_adapters adapters, const qd_recipe *recipe) {
    if (adapters.count == 0) return QD_OK;
    QD_TRY(qd_source_unpack(model, (qd_wishes){.all = QD_JOIN}));
    if (forget_packings(model) && !qd_recipe_converts(recipe))
        QD_TRY(qd_model_note(
            model,
            "the base is quantized, and its merged weights are floats; add a --scheme to quantize them"));
    /* So that nothing takes it for a GGUF again. */
    if (qd_is_from_gguf(model) && qd_model_find_file(model, QD_HF_CONFIG))
        model->source_format = qd_format_hf.name;
    for (size_t i = 0; i < adapters.count; i++) QD_TRY(qd_merge_adapter(model, &adapters.items[i]));
    return QD_OK;
}
