/* The state of a model that PEFT has wrapped holds the frozen base and the adapter side by side:
 *
 *   q_proj.base_layer.weight          q_proj.lora_A.default.weight
 *   lm_head.original_module.weight    lm_head.modules_to_save.default.weight
 *
 * The two are parted, so that the base is checked like any model and the adapter merged like any other. */
#include "training.h"

#include <string.h>

static bool is_adapters(const qd_tensor *tensor) {
    return strstr(tensor->name, ".lora_") || strstr(tensor->name, ".modules_to_save.");
}

bool qd_holds_adapter(const qd_model *model) {
    bool has_factors = false, has_base = false;
    for (size_t i = 0; i < model->tensors.count; i++) {
        has_factors |= strstr(model->tensors.items[i].name, ".lora_") != NULL;
        has_base |= strstr(model->tensors.items[i].name, ".base_layer.") != NULL;
    }
    return has_factors && has_base;
}

static qd_status remove_word(qd_arena *arena, const char *word, qd_tensor *tensor) {
    for (const char *at; (at = strstr(tensor->name, word)) != NULL;) {
        if (!tensor->former_name) tensor->former_name = tensor->name;
        QD_NEED(tensor->name = qd_arena_format(arena, "%.*s.%s", (int)(at - tensor->name), tensor->name,
                                               at + strlen(word)));
    }
    return QD_OK;
}

qd_status qd_unwrap_base(qd_model *model) {
    for (qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        if (is_adapters(t)) continue;
        QD_TRY(remove_word(&model->arena, ".base_layer.", t));
        QD_TRY(remove_word(&model->arena, ".original_module.", t));
    }
    return QD_OK;
}

qd_status qd_part_adapter(const qd_recipe *recipe, qd_model *model, qd_model **adapter) {
    bool *is_taken;
    QD_NEW(&model->arena, is_taken, model->tensors.count);
    QD_TRY(qd_model_add_input(model, adapter));
    for (size_t i = 0; i < model->tensors.count; i++) {
        qd_tensor tensor = model->tensors.items[i];
        is_taken[i] = is_adapters(&tensor);
        if (!is_taken[i]) continue;
        if (!qd_recipe_keeps(recipe, &tensor))
            return qd_fail(
                "tensor '%s': a filter leaves it out, and an adapter is merged only whole; keep it",
                tensor.name);
        tensor.tied_to = QD_UNTIED;
        QD_APPEND((*adapter)->tensors, tensor);
    }
    return qd_model_drop(model, is_taken);
}
