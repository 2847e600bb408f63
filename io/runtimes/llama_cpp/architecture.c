/* A family's file states what its architecture computes. This compares that with the model's settings, and
 * refuses, or shortens the context, where the two would differ.
 *
 * GGUF has keys for a linear rope and for YaRN's usual ramp. Any other ramp becomes a tensor of divisors. */
#include "architecture.h"

#include "arithmetic.h"
#include "hf_config.h"
#include "reader.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

qd_key qd_key_for(const char *architecture, const char *setting) {
    qd_key key;
    snprintf(key.text, sizeof key.text, "%s.%s", architecture, setting);
    return key;
}

static bool slides_alike(const qd_settings *settings, uint32_t period) {
    if (settings->values[QD_WINDOW] >= settings->values[QD_CONTEXT]) return true;
    for (uint64_t layer = 0; layer < qd_count_of(settings, QD_N_LAYERS); layer++)
        if (qd_layer_slides(settings, layer) != ((layer + 1) % period != 0)) return false;
    return true;
}

/* What its architecture cannot follow, or NULL. */
static const char *find_misfit(const qd_llm *llm) {
    const qd_architecture *architecture = llm->architecture;
    const qd_settings *settings = &llm->settings;
    if (architecture->needs_square_queries && settings->values[QD_QUERIES] != settings->values[QD_HIDDEN])
        return "a head_dim other than hidden_size / num_attention_heads";
    if (!architecture->takes_rope_factors && qd_rope_unusual_ramp(&settings->rope))
        return qd_rope_unusual_ramp(&settings->rope);
    if (architecture->window_period && !slides_alike(settings, architecture->window_period))
        return "layer_types other than the family's usual ones";
    if (architecture->window_period && !qd_json_get_flag(llm->config, "is_causal", true))
        return "is_causal false";
    return architecture->find_misfit ? architecture->find_misfit(settings) : NULL;
}

static qd_status refuse_model_type(const json_object *config) {
    const char *type = qd_json_get_string(config, "model_type");
    qd_set_message("its model_type is '%s', and qdist writes GGUF for", type ? type : "");
    for (const qd_family *const *family = qd_families; *family; family++)
        qd_set_message("%s %s%s", qd_message(), (*family)->model_type, family[1] ? "," : "");
    return qd_fail("%s; make a float GGUF with llama.cpp's convert_hf_to_gguf.py, and give qdist that",
                   qd_message());
}

qd_status qd_llm_read(qd_llm *llm, const qd_model *model) {
    QD_TRY(qd_load_json_file(model, QD_HF_CONFIG, &llm->config));
    if (!llm->config)
        return qd_fail("it has no " QD_HF_CONFIG
                       ", and GGUF needs the model's settings; give the Hugging Face folder, or a GGUF file");
    const qd_family *family = qd_family_of(llm->config);
    QD_TRY_IN(family ? qd_read_settings(&llm->settings, family, llm->config) : refuse_model_type(llm->config),
              QD_HF_CONFIG);
    llm->architecture = family->gguf;
    if (family->gguf_fallback && find_misfit(llm)) llm->architecture = family->gguf_fallback;
    return QD_OK;
}

static qd_status check_experts(const qd_llm *llm) {
    if (qd_has_dense_layers(&llm->settings))
        return qd_fail("llama.cpp needs experts in every layer, which mlp_only_layers or decoder_sparse_step "
                       "rules out; " QD_SERVE_AS_HF);
    bool normalizes = false;
    QD_TRY(qd_read_flag(llm->config, "norm_topk_prob", &normalizes));
    if (normalizes != llm->architecture->normalizes_experts)
        return qd_fail("llama.cpp runs %s only with norm_topk_prob %s, so it would compute another "
                       "model; " QD_SERVE_AS_HF,
                       llm->architecture->name, llm->architecture->normalizes_experts ? "true" : "false");
    if (llm->settings.values[QD_N_USED_EXPERTS] > llm->settings.values[QD_N_EXPERTS])
        return qd_fail("num_experts_per_tok is more than there are experts; mend it");
    return QD_OK;
}

static qd_status check_class(const qd_settings *settings) {
    static const char *const loaders[] = {"AutoModel", "AutoModelForCausalLM"};
    json_object *own_code = qd_json_get(settings->config, "auto_map", json_type_object);
    for (size_t i = 0; i < QD_COUNT(loaders); i++)
        if (qd_json_get_string(own_code, loaders[i]))
            return qd_fail("auto_map names the model's own code, %s, and llama.cpp would compute a plain %s; "
                           "remove auto_map if that is the same, or " QD_SERVE_AS_HF,
                           qd_json_get_string(own_code, loaders[i]), settings->family->model_type);
    const char *name = qd_class_of(settings);
    if (!name || qd_ends_with(name, "ForCausalLM") || qd_is_base_model(settings)) return QD_OK;
    return qd_fail(
        "architectures names %s, and the file would compute only a %s or its next token; name that "
        "class if it is enough, or " QD_SERVE_AS_HF,
        name, settings->family->base_class);
}

static qd_status check_activation(const qd_llm *llm) {
    const char *key = llm->settings.family->activation_key;
    if (!key) key = "hidden_act";
    const char *activation = qd_json_get_string(llm->config, key);
    if (!activation || qd_matches_any(activation, llm->architecture->activations)) return QD_OK;
    return qd_fail("%s is '%s', and llama.cpp would compute %s; " QD_SERVE_AS_HF, key, activation,
                   llm->architecture->activations[0]);
}

static qd_status check(const qd_llm *llm) {
    if (llm->settings.rope.is_partial)
        return qd_fail(
            "partial_rotary_factor is not 1, which llama.cpp cannot run for this family; " QD_SERVE_AS_HF);
    if (llm->settings.groups & QD_HAS_EXPERTS) QD_TRY(check_experts(llm));
    QD_TRY(check_class(&llm->settings));
    QD_TRY(check_activation(llm));
    json_object *overrides = qd_json_get(llm->config, "per_layer_config", json_type_object);
    if (overrides && json_object_object_length(overrides) > 0)
        return qd_fail(
            "per_layer_config makes the layers differ, which llama.cpp would ignore; " QD_SERVE_AS_HF);
    if (!find_misfit(llm)) return QD_OK;
    return qd_fail("llama.cpp's %s cannot follow %s; " QD_SERVE_AS_HF, llm->architecture->name,
                   find_misfit(llm));
}

qd_status qd_llm_check(const qd_llm *llm) {
    QD_TRY_IN(check(llm), QD_HF_CONFIG);
    return QD_OK;
}

qd_status qd_llm_add_rope_factors(const qd_llm *llm, qd_model *model) {
    if (!llm->architecture->takes_rope_factors || !qd_rope_unusual_ramp(&llm->settings.rope)) return QD_OK;
    uint64_t n_pairs = qd_count_of(&llm->settings, QD_HEAD_DIM) / 2;
    float *divisors;
    QD_NEW(&model->arena, divisors, n_pairs);
    qd_rope_divisors(&llm->settings.rope, n_pairs, divisors);
    qd_identity identity = {.role = QD_ROLE_ROPE_FACTORS, .parameter = QD_PARAMETER_WEIGHT, .is_known = true};
    qd_range range;
    qd_tensor *tensor;
    QD_TRY(qd_add_memory_range(model, QD_HF_CONFIG, divisors, n_pairs * sizeof *divisors, &range));
    QD_TRY(qd_model_add_tensor(model, qd_spell(llm->architecture->dialect, identity).text, QD_F32, &n_pairs,
                               1, &tensor));
    tensor->parts->store = range.store;
    tensor->identity = identity;
    tensor->alias = tensor->name;
    return QD_OK;
}

/* A sliding window changes nothing until a text outgrows it, and dynamic scaling nothing within the context.
 */
static qd_status limit_context(const qd_llm *llm, qd_model *model, double *context) {
    uint64_t window;
    QD_TRY(qd_find_window(&llm->settings, &window));
    const char *lacking = llm->settings.rope.type == QD_ROPE_DYNAMIC ? "dynamic rope scaling" : NULL;
    if (window && !llm->architecture->window_period) {
        *context = (double)window;
        lacking = "sliding window";
    }
    if (!lacking) return QD_OK;
    return qd_model_note(model, "llama.cpp has no %s for %s, so the file's context ends at %.0f tokens",
                         lacking, llm->architecture->name, *context);
}

/* The family and the size. A folder's name would not reach an archive, and _name_or_path is often a private
 * path or the model that this one was tuned from. llama.cpp also changes its tokenizer for some names. */
static void put_name(const qd_family *family, const qd_model *model, qd_text *entries) {
    double count = 0;
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++)
        if (t->alias) count += (double)qd_tensor_elements(t);
    char name[64];
    snprintf(name, sizeof name, count < 1e9 ? "%s-%.0fM" : "%s-%.1fB", family->model_type,
             count < 1e9 ? fmax(1, count / 1e6) : count / 1e9);
    qd_gguf_put_text(entries, "general.name", name);
}

static void put_settings(const char *architecture, const qd_dialect *dialect, const double *values,
                         qd_text *entries) {
    if (dialect->base) put_settings(architecture, dialect->base, values, entries);
    for (const qd_setting_row *row = dialect->settings; row && row->key; row++) {
        if (values[row->setting] == 0) continue;
        qd_key key = qd_key_for(architecture, row->key);
        if (row->setting < QD_FIRST_REAL_SETTING)
            qd_gguf_put_count(entries, key.text, (uint32_t)values[row->setting]);
        else
            qd_gguf_put_float(entries, key.text, (float)values[row->setting]);
    }
}

static qd_status describe_rope(const qd_rope *rope, const char *architecture, qd_model *model,
                               qd_text *entries) {
    bool is_yarn = rope->type == QD_ROPE_YARN && !qd_rope_unusual_ramp(rope);
    qd_gguf_put_float(entries, qd_key_for(architecture, "rope.freq_base").text, (float)rope->theta);
    if (is_yarn || rope->type == QD_ROPE_LINEAR) {
        qd_gguf_put_text(entries, qd_key_for(architecture, "rope.scaling.type").text,
                         qd_rope_names[rope->type]);
        qd_gguf_put_float(entries, qd_key_for(architecture, "rope.scaling.factor").text, (float)rope->factor);
    }
    /* llama.cpp multiplies this by YaRN's usual one. */
    double extra = rope->attention_factor / (is_yarn ? qd_yarn_scale(rope->factor, 1) : 1);
    if (extra != 1)
        qd_gguf_put_float(entries, qd_key_for(architecture, "rope.scaling.attn_factor").text, (float)extra);
    if (is_yarn)
        qd_gguf_put_count(entries, qd_key_for(architecture, "rope.scaling.original_context_length").text,
                          (uint32_t)fmin(rope->original_context, INT32_MAX));
    if (!rope->hides_theta) return QD_OK;
    return qd_model_note(
        model,
        "rope_scaling replaces rope_parameters, as in transformers, so rope_theta is %g; to keep "
        "the other, move the scaling into rope_parameters",
        rope->theta);
}

static qd_status describe(const qd_llm *llm, qd_model *model, qd_text *entries) {
    const char *name = llm->architecture->name;
    qd_settings settings = llm->settings;
    bool is_causal = true;
    QD_TRY(limit_context(llm, model, &settings.values[QD_CONTEXT]));
    QD_TRY(qd_read_flag(llm->config, "is_causal", &is_causal));
    qd_gguf_put_text(entries, "general.architecture", name);
    qd_gguf_put_text(entries, "general.type", "model");
    put_name(settings.family, model, entries);
    put_settings(name, llm->architecture->dialect, settings.values, entries);
    if (!is_causal) qd_gguf_put(entries, qd_key_for(name, "attention.causal").text, QD_GGUF_BOOL, &is_causal);
    return describe_rope(&settings.rope, name, model, entries);
}

qd_status qd_llm_describe(const qd_llm *llm, qd_model *model, qd_text *entries) {
    QD_TRY_IN(describe(llm, model, entries), QD_HF_CONFIG);
    return QD_OK;
}
