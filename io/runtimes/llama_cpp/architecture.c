#include "architecture.h"

#include "arithmetic.h"
#include "hf_config.h"
#include "settings.h"

#include <inttypes.h>
#include <string.h>

enum { MAX_SIZE = 1 << 24, MAX_HEAD = 1 << 14 };

/* `otherwise` is 0 for a setting that must be there. */
static qd_status read_size(const qd_llm *llm, const char *key, uint64_t otherwise, uint64_t *size) {
    double number = qd_setting(llm->config, key, (double)otherwise);
    if (!(number >= 1 && number <= MAX_SIZE && number == floor(number)))
        return qd_fail("%s is missing, or not a count from 1 to %d; mend it", key, MAX_SIZE);
    *size = (uint64_t)number;
    return QD_OK;
}

static qd_status read_experts(qd_llm *llm) {
    uint64_t *sizes = llm->sizes, n_experts = 0;
    qd_json_get_count(llm->config, "num_local_experts", &n_experts);
    QD_TRY(read_size(llm, "num_experts", n_experts, &sizes[QD_EXPERTS]));
    QD_TRY(read_size(llm, "moe_intermediate_size", sizes[QD_FFN], &sizes[QD_EXPERT_FFN]));
    if (llm->sets & QD_HAS_SHARED_EXPERT)
        QD_TRY(read_size(llm, "shared_expert_intermediate_size", 0, &sizes[QD_SHARED_FFN]));
    if (qd_json_length(qd_json_get(llm->config, "mlp_only_layers", json_type_array)) > 0 ||
        qd_setting(llm->config, "decoder_sparse_step", 1) != 1)
        return qd_fail("llama.cpp needs experts in every layer, which mlp_only_layers or decoder_sparse_step "
                       "rules out; " QD_SERVE_AS_HF);
    bool normalizes = false;
    QD_TRY(qd_read_flag(llm->config, "norm_topk_prob", &normalizes));
    if (normalizes == llm->architecture->normalizes_experts) return QD_OK;
    return qd_fail(
        "llama.cpp runs %s only with norm_topk_prob %s, so it would compute another model; " QD_SERVE_AS_HF,
        llm->architecture->name, llm->architecture->normalizes_experts ? "true" : "false");
}

static qd_status read_sizes(qd_llm *llm) {
    uint64_t *sizes = llm->sizes;
    QD_TRY(read_size(llm, "num_hidden_layers", 0, &llm->n_layers));
    QD_TRY(read_size(llm, "num_attention_heads", 0, &llm->n_heads));
    QD_TRY(read_size(llm, "num_key_value_heads", llm->n_heads, &llm->n_key_heads));
    QD_TRY(read_size(llm, "max_position_embeddings", 0, &llm->context));
    QD_TRY(read_size(llm, "hidden_size", 0, &sizes[QD_HIDDEN]));
    QD_TRY(read_size(llm, "vocab_size", 0, &sizes[QD_VOCABULARY]));
    QD_TRY(read_size(llm, "intermediate_size", 0, &sizes[QD_FFN]));
    QD_TRY(read_size(llm, "head_dim", sizes[QD_HIDDEN] / llm->n_heads, &sizes[QD_HEAD]));
    if (sizes[QD_HEAD] % 2 != 0 || sizes[QD_HEAD] > MAX_HEAD)
        return qd_fail("head_dim must be even, and at most %d; mend it", MAX_HEAD);
    sizes[QD_ONE] = 1;
    sizes[QD_QUERIES] = llm->n_heads * sizes[QD_HEAD];
    sizes[QD_KEYS] = llm->n_key_heads * sizes[QD_HEAD];
    return QD_OK;
}

/* transformers ignores a bias that the config does not ask for, and llama.cpp would add it. */
static qd_status read_sets(qd_llm *llm) {
    static const struct {
        const char *key;
        unsigned sets;
    } switches[] = {{.key = "attention_bias", .sets = QD_HAS_QKV_BIASES | QD_HAS_OUTPUT_BIAS},
                    {.key = "qkv_bias", .sets = QD_HAS_QKV_BIASES},
                    {.key = "mlp_bias", .sets = QD_HAS_FFN_BIASES}};
    llm->sets = llm->family->needed_sets | QD_HAS_HEAD;
    for (size_t i = 0; i < QD_COUNT(switches); i++) {
        unsigned sets = switches[i].sets & llm->family->optional_sets;
        bool is_on = false;
        if (sets) QD_TRY(qd_read_flag(llm->config, switches[i].key, &is_on));
        if (is_on) llm->sets |= sets;
    }
    return qd_read_flag(llm->config, "tie_word_embeddings", &llm->is_tied);
}

/* What its architecture cannot follow, or NULL. */
static const char *find_misfit(const qd_llm *llm) {
    if (llm->architecture->needs_square_queries && llm->sizes[QD_QUERIES] != llm->sizes[QD_HIDDEN])
        return "a head_dim other than hidden_size / num_attention_heads";
    return llm->architecture->takes_rope_factors ? NULL : qd_rope_reason_for_factors(&llm->rope);
}

static qd_status read_config(qd_llm *llm) {
    QD_TRY(qd_find_family(llm->config, &llm->family));
    QD_TRY(read_sizes(llm));
    QD_TRY(read_sets(llm));
    QD_TRY(qd_rope_read(&llm->rope, llm->config, llm->context));
    llm->architecture = llm->family->architecture;
    if (llm->family->fallback && find_misfit(llm)) llm->architecture = llm->family->fallback;
    return llm->sets & QD_HAS_EXPERTS ? read_experts(llm) : QD_OK;
}

qd_status qd_llm_read(qd_llm *llm, const qd_model *model) {
    QD_TRY(qd_load_json_file(model, QD_HF_CONFIG, &llm->config));
    if (!llm->config)
        return qd_fail("it has no " QD_HF_CONFIG
                       ", and GGUF needs the model's settings; give the Hugging Face folder, or a GGUF file");
    QD_TRY_IN(read_config(llm), QD_HF_CONFIG);
    return QD_OK;
}

/* NULL if the config names none. Only its ending counts, since FSDP puts its own name in front. */
static const char *class_of(const qd_llm *llm) {
    json_object *classes = qd_json_get(llm->config, "architectures", json_type_array);
    return classes ? qd_json_as_string(json_object_array_get_idx(classes, 0)) : NULL;
}

bool qd_llm_is_base_model(const qd_llm *llm) {
    return class_of(llm) && qd_ends_with(class_of(llm), llm->family->base_class);
}

static qd_status check_class(const qd_llm *llm) {
    static const char *const loaders[] = {"AutoModel", "AutoModelForCausalLM"};
    json_object *own_code = qd_json_get(llm->config, "auto_map", json_type_object);
    for (size_t i = 0; i < QD_COUNT(loaders); i++)
        if (qd_json_get_string(own_code, loaders[i]))
            return qd_fail("auto_map names the model's own code, %s, and llama.cpp would compute a plain %s; "
                           "remove auto_map if that is the same, or " QD_SERVE_AS_HF,
                           qd_json_get_string(own_code, loaders[i]), llm->family->model_type);
    if (!class_of(llm) || qd_ends_with(class_of(llm), "ForCausalLM") || qd_llm_is_base_model(llm))
        return QD_OK;
    return qd_fail(
        "architectures names %s, and the file would compute only a %s or its next token; name that "
        "class if it is enough, or " QD_SERVE_AS_HF,
        class_of(llm), llm->family->base_class);
}

static qd_status check(const qd_llm *llm) {
    QD_TRY(check_class(llm));
    const char *activation = qd_json_get_string(llm->config, "hidden_act");
    if (activation && strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0)
        return qd_fail("hidden_act is '%s', and llama.cpp would compute silu; " QD_SERVE_AS_HF, activation);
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

static qd_status find_sliding_layer(const qd_llm *llm, bool *is_found) {
    json_object *types = qd_json_get(llm->config, "layer_types", json_type_array);
    double border = qd_setting(llm->config, "max_window_layers", 0);
    *is_found = !types && !(llm->family->slides_first_layers ? border <= 0 : border >= (double)llm->n_layers);
    for (size_t i = 0; i < qd_json_length(types); i++) {
        const char *type = qd_json_as_string(json_object_array_get_idx(types, i));
        bool slides = type && strcmp(type, "sliding_attention") == 0;
        if (!slides &&
            !(type && qd_matches_any(type, (const char *const[]){"full_attention", "attention", NULL})))
            return qd_fail(
                "layer_types has '%s', and llama.cpp would compute full attention; " QD_SERVE_AS_HF,
                type ? type : "");
        *is_found |= slides;
    }
    return QD_OK;
}

/* A sliding window changes nothing until a text outgrows it, and dynamic scaling nothing within the context.
 */
static qd_status limit_context(const qd_llm *llm, qd_model *model, uint64_t *context) {
    bool uses_window = false, has_sliding_layer;
    QD_TRY(qd_read_flag(llm->config, "use_sliding_window", &uses_window));
    QD_TRY(find_sliding_layer(llm, &has_sliding_layer));
    *context = llm->context;
    const char *lacking = llm->rope.type == QD_ROPE_DYNAMIC ? "dynamic rope scaling" : NULL;
    if (uses_window && has_sliding_layer &&
        !(qd_setting(llm->config, "sliding_window", INFINITY) >= (double)llm->context)) {
        QD_TRY(read_size(llm, "sliding_window", 0, context));
        lacking = "sliding window";
    }
    if (!lacking) return QD_OK;
    return qd_model_note(model,
                         "llama.cpp has no %s for %s, so the file's context ends at %" PRIu64 " tokens",
                         lacking, llm->architecture->name, *context);
}

/* The family and the size. A folder's name would not reach an archive, and _name_or_path is often a private
 * path or the model that this one was tuned from. llama.cpp also changes its tokenizer for some names. */
static void put_name(const qd_llm *llm, const qd_model *model, qd_text *entries) {
    double count = 0;
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++)
        if (t->alias) count += (double)qd_tensor_elements(t);
    char name[64];
    snprintf(name, sizeof name, count < 1e9 ? "%s-%.0fM" : "%s-%.1fB", llm->family->model_type,
             count < 1e9 ? fmax(1, count / 1e6) : count / 1e9);
    qd_gguf_put_text(entries, "general.name", name);
}

static qd_status describe(const qd_llm *llm, qd_model *model, qd_text *entries) {
    const char *name = llm->architecture->name;
    const uint64_t *sizes = llm->sizes;
    uint64_t context, n_used = 0;
    double epsilon = 0;
    bool is_causal = true;
    QD_TRY(limit_context(llm, model, &context));
    QD_TRY(qd_read_positive(llm->config, "rms_norm_eps", &epsilon));
    QD_TRY(qd_read_flag(llm->config, "is_causal", &is_causal));
    if (sizes[QD_EXPERTS]) QD_TRY(read_size(llm, "num_experts_per_tok", 0, &n_used));
    if (n_used > sizes[QD_EXPERTS])
        return qd_fail("num_experts_per_tok is more than there are experts; mend it");
    const struct {
        const char *setting;
        uint64_t value;
    } counts[] = {
        {"block_count", llm->n_layers},
        {"context_length", context},
        {"embedding_length", sizes[QD_HIDDEN]},
        {"feed_forward_length", sizes[QD_FFN]},
        {"vocab_size", sizes[QD_VOCABULARY]},
        {"attention.head_count", llm->n_heads},
        {"attention.head_count_kv", llm->n_key_heads},
        {"attention.key_length", sizes[QD_HEAD]},
        {"attention.value_length", sizes[QD_HEAD]},
        {"rope.dimension_count", sizes[QD_HEAD]},
        {"expert_count", sizes[QD_EXPERTS]},
        {"expert_used_count", n_used},
        {"expert_feed_forward_length", sizes[QD_EXPERT_FFN]},
        {"expert_shared_feed_forward_length", sizes[QD_SHARED_FFN]},
    };
    qd_gguf_put_text(entries, "general.architecture", name);
    qd_gguf_put_text(entries, "general.type", "model");
    put_name(llm, model, entries);
    for (size_t i = 0; i < QD_COUNT(counts); i++)
        if (counts[i].value)
            qd_gguf_put_count(entries, qd_key_for(name, counts[i].setting).text, (uint32_t)counts[i].value);
    qd_gguf_put_float(entries, qd_key_for(name, "attention.layer_norm_rms_epsilon").text, (float)epsilon);
    if (!is_causal) qd_gguf_put(entries, qd_key_for(name, "attention.causal").text, QD_GGUF_BOOL, &is_causal);
    return qd_rope_describe(&llm->rope, name, model, entries);
}

qd_status qd_llm_describe(const qd_llm *llm, qd_model *model, qd_text *entries) {
    QD_TRY_IN(describe(llm, model, entries), QD_HF_CONFIG);
    return QD_OK;
}
