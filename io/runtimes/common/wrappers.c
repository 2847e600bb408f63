#include "wrappers.h"

#include "arithmetic.h"
#include "hf_config.h"
#include "json_text.h"

#include <string.h>

typedef struct {
    const char *text, *regex, *origin;
    bool is_ambiguous; /* an adapter, or a model with code of its own, may rightly have this name */
} wrapper;

static const wrapper wrappers[] = {
    {.text = "_orig_mod.", .regex = "_orig_mod", .origin = "torch.compile"},
    {.text = "_checkpoint_wrapped_module.",
     .regex = "_checkpoint_wrapped_module",
     .origin = "activation checkpointing"},
    {.text = "_fsdp_wrapped_module.", .regex = "_fsdp_wrapped_module", .origin = "FSDP"},
    {.text = "_orig_module.", .regex = "_orig_module", .origin = "XLA's FSDP"},
    {.text = "_forward_module.", .regex = "_forward_module", .origin = "Lightning"},
    {.text = "module.",
     .regex = "module",
     .origin = "DistributedDataParallel or DeepSpeed",
     .is_ambiguous = true},
    {.text = "base_model.model.", .regex = "base_model\\.model", .origin = "PEFT", .is_ambiguous = true},
    {.text = "base_layer.", .regex = "base_layer", .origin = "PEFT", .is_ambiguous = true},
};

/* These model types have an attribute named `module`, or may. */
static const char *const types_with_module[] = {"levit", "timm_wrapper", NULL};

/* The first wrapper among the name's components, and where it starts; or NULL. */
static const wrapper *find_wrapper(const char *name, bool counts_ambiguous, const char **start) {
    for (*start = name; **start; ++*start) {
        if (*start != name && (*start)[-1] != '.') continue;
        for (const wrapper *w = wrappers; w < wrappers + QD_COUNT(wrappers); w++)
            if ((counts_ambiguous || !w->is_ambiguous) && qd_starts_with(*start, w->text)) return w;
    }
    return NULL;
}

static bool has_lora(const qd_model *model) {
    for (size_t i = 0; i < model->tensors.count; i++)
        if (strstr(model->tensors.items[i].name, ".lora_")) return true;
    return false;
}

static qd_status refuse(const qd_model *model, bool counts_ambiguous) {
    for (size_t i = 0; i < model->tensors.count; i++) {
        const char *name = model->tensors.items[i].name, *start;
        const wrapper *w = find_wrapper(name, counts_ambiguous, &start);
        if (!w) continue;
        qd_set_message("tensor '%s': its name has '%s' from %s, so no loader would find it", name, w->text,
                       w->origin);
        if (counts_ambiguous && has_lora(model))
            return qd_fail("%s; convert the base with --lora and the adapter's folder, or save the result of "
                           "PEFT's merge_and_unload",
                           qd_message());
        return qd_fail("%s; add --rename '\\b%s\\.='", qd_message(), w->regex);
    }
    return QD_OK;
}

qd_status qd_refuse_wrappers(const qd_model *model) {
    return refuse(model, true);
}

qd_status qd_refuse_wrappers_in_folder(const qd_model *model) {
    /* Only a suspect name makes the config worth parsing, which a plain copy otherwise does not need. */
    if (refuse(model, true) == QD_OK) return QD_OK;
    json_object *config;
    QD_TRY(qd_load_json_file(model, QD_HF_CONFIG, &config));
    const char *type = qd_json_get_string(config, "model_type");
    bool is_loaded_by_name = type || qd_json_get_string(config, "_class_name");
    bool has_own_names = qd_json_get(config, "auto_map", json_type_object) ||
                         qd_model_find_file(model, "adapter_config.json") ||
                         (type && qd_matches_any(type, types_with_module));
    json_object_put(config);
    return is_loaded_by_name ? refuse(model, !has_own_names) : QD_OK;
}

qd_status qd_refuse_unmerged_adapter(const qd_model *model) {
    return has_lora(model) ? refuse(model, true) : QD_OK;
}

bool qd_has_wrappers(const qd_model *model, const qd_recipe *recipe) {
    const char *start;
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++)
        if (find_wrapper(t->name, true, &start) && qd_recipe_keeps(recipe, t)) return true;
    return false;
}

qd_status qd_remove_wrappers(qd_model *model, bool removes_ambiguous) {
    for (qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        const char *start;
        for (const wrapper *w; (w = find_wrapper(t->name, removes_ambiguous, &start)) != NULL;) {
            if (!t->former_name) t->former_name = t->name;
            QD_NEED(t->name = qd_arena_format(&model->arena, "%.*s%s", (int)(start - t->name), t->name,
                                              start + strlen(w->text)));
        }
    }
    return QD_OK;
}
