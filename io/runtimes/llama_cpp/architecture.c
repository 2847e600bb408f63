/* A family's file states what its architecture computes. This compares that with the model's settings, and
 * refuses where the two would differ. */
#include "architecture.h"

#include "hf_config.h"

#include <string.h>

static bool slides_alike(const qd_settings *settings, const qd_architecture *architecture) {
    if (architecture->windows == QD_LISTED_WINDOWS) return true;
    if (architecture->windows == QD_PERIODIC_WINDOWS)
        return qd_has_period(settings, QD_SLIDES, qd_count_of(settings, QD_WINDOW_PERIOD));
    return settings->values[QD_WINDOW] >= settings->values[QD_CONTEXT] ||
           qd_has_period(settings, QD_SLIDES, architecture->window_period);
}

/* What its architecture cannot follow, or NULL. */
static const char *find_misfit(const qd_llm *llm) {
    const qd_architecture *architecture = llm->architecture;
    const qd_settings *settings = &llm->settings;
    if (architecture->needs_square_queries && settings->values[QD_QUERIES] != settings->values[QD_HIDDEN])
        return "a head_dim other than hidden_size / num_attention_heads";
    if (qd_llm_find_rope_misfit(llm)) return qd_llm_find_rope_misfit(llm);
    if (architecture->window_period && !slides_alike(settings, architecture))
        return "layer_types other than the family's usual ones";
    if (architecture->window_period && !qd_json_get_flag(llm->config, "is_causal", true))
        return "is_causal false";
    return architecture->find_misfit ? architecture->find_misfit(settings) : NULL;
}

static qd_status refuse_model_type(const json_object *config) {
    const json_object *inner =
        qd_is_wrapper(config) ? qd_json_get(config, "text_config", json_type_object) : config;
    const char *type = qd_json_get_string(inner, "model_type");
    return qd_fail(
        "its model_type is '%s', which is not among those that `qdist families` lists for GGUF; if "
        "llama.cpp runs it, make a float GGUF with convert_hf_to_gguf.py, and give qdist that",
        type ? type : "");
}

qd_status qd_llm_read(qd_llm *llm, const qd_model *model) {
    QD_TRY(qd_load_json_file(model, QD_HF_CONFIG, &llm->config));
    if (!llm->config)
        return qd_fail("it has no " QD_HF_CONFIG ", and GGUF needs the model's settings; give the Hugging "
                       "Face folder, name one with --like, or give a GGUF file");
    const qd_family *family = qd_family_of(llm->config);
    QD_TRY_IN(family ? qd_read_settings(&llm->settings, family, llm->config) : refuse_model_type(llm->config),
              QD_HF_CONFIG);
    llm->architecture = family->gguf;
    if (family->gguf_fallback && find_misfit(llm)) llm->architecture = family->gguf_fallback;
    return QD_OK;
}

static qd_status check_experts(const qd_llm *llm) {
    for (uint32_t i = 0; i < qd_count_of(&llm->settings, QD_N_LAYERS); i++) {
        qd_settings layer = qd_settings_of_layer(&llm->settings, i);
        if (!llm->architecture->has_dense_layers_anywhere && qd_has(&layer, QD_IS_DENSE) &&
            i >= layer.values[QD_N_DENSE_LAYERS])
            return qd_fail("llama.cpp needs experts in layer %u, which mlp_only_layers, mlp_layer_types or "
                           "decoder_sparse_step rules out; " QD_SERVE_AS_HF,
                           i);
    }
    if (llm->settings.values[QD_N_USED_EXPERTS] > llm->settings.values[QD_N_EXPERTS])
        return qd_fail("num_experts_per_tok is more than there are experts; mend it");
    return QD_OK;
}

static qd_status check_class(const qd_settings *settings) {
    if (qd_own_code_of(settings))
        return qd_fail("auto_map names the model's own code, %s, and llama.cpp would compute a plain %s; "
                       "remove auto_map if that is the same, or " QD_SERVE_AS_HF,
                       qd_own_code_of(settings), settings->family->model_type);
    const char *name = qd_class_of(settings);
    const char *const *others = settings->family->other_classes;
    if (qd_has_usual_class(settings) || (others && qd_matches_any(name, others))) return QD_OK;
    return qd_fail("architectures names %s, and the file would compute only a %s; name that class if it is "
                   "enough, or " QD_SERVE_AS_HF,
                   name, settings->family->model_class);
}

static qd_status check_demand(void *context, const qd_json_member *demand) {
    const qd_llm *llm = context;
    if (qd_meets_demand(llm->config, demand)) return QD_OK;
    return qd_fail("llama.cpp runs %s only with %s %.*s, so it would compute another model; " QD_SERVE_AS_HF,
                   llm->architecture->name, demand->key, (int)demand->length, demand->text);
}

static qd_status check_activation(const qd_llm *llm) {
    const char *key = llm->settings.family->activation_key;
    if (!key) key = "hidden_act";
    const char *activation = qd_json_get_string(llm->config, key);
    if (!activation || !llm->architecture->activations ||
        qd_matches_any(activation, llm->architecture->activations))
        return QD_OK;
    return qd_fail("%s is '%s', and llama.cpp would compute %s; " QD_SERVE_AS_HF, key, activation,
                   llm->architecture->activations[0]);
}

static qd_status check(const qd_llm *llm) {
    const qd_settings *settings = &llm->settings;
    const char *demands = settings->family->demands;
    if (qd_has_stray_rotary_factor(settings))
        return qd_fail(
            "partial_rotary_factor is not 1, which llama.cpp cannot run for this family; " QD_SERVE_AS_HF);
    if (demands) QD_TRY(qd_json_each_member(demands, strlen(demands), check_demand, (void *)llm));
    if (qd_has(settings, QD_HAS_EXPERTS)) QD_TRY(check_experts(llm));
    QD_TRY(check_class(&llm->settings));
    QD_TRY(check_activation(llm));
    if (qd_has_layer_overrides(settings))
        return qd_fail(
            "per_layer_config makes the layers differ, which llama.cpp would ignore; " QD_SERVE_AS_HF);
    QD_TRY(qd_llm_check_betas(llm));
    if (!find_misfit(llm)) return QD_OK;
    return qd_fail("llama.cpp's %s cannot follow %s; " QD_SERVE_AS_HF, llm->architecture->name,
                   find_misfit(llm));
}

qd_status qd_llm_check(const qd_llm *llm) {
    QD_TRY_IN(check(llm), QD_HF_CONFIG);
    return QD_OK;
}
