/* params.json leaves much to the code that reads it. Meta's has `multiple_of` and Mistral's `hidden_dim`; the
 * tensors tell the sizes. A key that is not known here may change the computation, so it is refused. */
#include "params.h"

#include "arithmetic.h"
#include "file.h"
#include "hf_config.h"
#include "meta.h"
#include "meta_dialects.h"

#include <inttypes.h>
#include <math.h>

enum { LLAMA3_TOKENS = 128256, LLAMA3_BOS = 128000 };

static const struct {
    const char *key, *hf_key;
    qd_setting_id setting;
} numbers[] = {
    {"dim", "hidden_size", QD_HIDDEN},
    {"n_layers", "num_hidden_layers", QD_N_LAYERS},
    {"n_heads", "num_attention_heads", QD_N_HEADS},
    {"n_kv_heads", "num_key_value_heads", QD_N_KEY_HEADS},
    {"head_dim", "head_dim", QD_HEAD_DIM},
    {"norm_eps", "rms_norm_eps", QD_NORM_EPSILON},
};

static bool is_mistral(const json_object *params) {
    return json_object_object_get(params, "hidden_dim") && !json_object_object_get(params, "multiple_of");
}

static double window_of(const json_object *params) {
    return qd_setting(params, "sliding_window", qd_setting(params, "_sliding_window", 0));
}

/* Only Mistral's first model, which has a window, goes by 10000. */
static double theta_of(const json_object *params) {
    return qd_setting(params, "rope_theta", is_mistral(params) && window_of(params) == 0 ? 1e6 : 1e4);
}

static bool scales_rope(const json_object *params) {
    return qd_json_get_flag(params, "use_scaled_rope", false);
}

static qd_status check_keys(const json_object *params) {
    const char *const *known =
        QD_WORDS("dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "norm_eps", "hidden_dim",
                 "multiple_of", "ffn_dim_multiplier", "vocab_size", "rope_theta", "use_scaled_rope",
                 "sliding_window", "_sliding_window", "moe", "tied_embeddings", "max_seq_len",
                 "max_position_embeddings", "max_batch_size");
    json_object_object_foreach(params, key, value) {
        bool is_off =
            !value || (json_object_is_type(value, json_type_boolean) && !json_object_get_boolean(value));
        if (!is_off && !qd_matches_any(key, known))
            return qd_fail("qdist cannot put its %s into a config; " QD_NAME_LIKE, key);
    }
    if (json_object_object_get(params, "use_scaled_rope") &&
        !qd_json_get(params, "use_scaled_rope", json_type_boolean))
        return qd_fail("its use_scaled_rope is not true or false; mend it");
    double window = window_of(params), theta = theta_of(params);
    if (!(theta > 0 && theta < 1e30)) return qd_fail("its rope_theta is not a number above 0; mend it");
    if (window == 0 || (window > 0 && window < 1e9 && is_mistral(params))) return QD_OK;
    return qd_fail("qdist cannot put its sliding_window into a config; " QD_NAME_LIKE);
}

/* 0 if the model has no weight of these roles. */
static uint64_t count_rows(const qd_model *model, qd_role role, qd_role other) {
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        qd_identity identity = qd_parse_name(&qd_meta_names, tensor->name);
        if (tensor->n_dims == 2 && (qd_is_weight_of(identity, role) || qd_is_weight_of(identity, other)))
            return tensor->shape[0];
    }
    return 0;
}

/* Those of the released models. */
static double usual_context(const json_object *params, uint64_t n_tokens) {
    if (is_mistral(params)) return 32768;
    if (scales_rope(params)) return 131072;
    if (n_tokens >= LLAMA3_TOKENS) return 8192;
    return theta_of(params) > 1e4 ? 16384 : 4096;
}

static qd_status suggest_context(const qd_settings *s, qd_model *model, const json_object *params,
                                 uint64_t n_tokens) {
    double context =
        qd_json_get_number(params, "max_position_embeddings", qd_json_get_number(params, "max_seq_len", 0));
    if (!(context >= 1 && context < 1e9)) {
        context = usual_context(params, n_tokens);
        QD_TRY(
            qd_model_note(model, QD_META_PARAMS " gives no context length, so the config has %.0f", context));
    }
    return qd_suggest(s, "max_position_embeddings", "%.0f", context);
}

/* The factor is 8 for Llama 3.1 and 3.3, and 32 for 3.2. Only the former come in these widths. */
static qd_status suggest_rope(const qd_settings *s, const json_object *params) {
    QD_TRY(qd_suggest(s, "rope_theta", "%s", qd_float_figure(theta_of(params)).text));
    if (!scales_rope(params)) return QD_OK;
    double width = qd_setting(params, "dim", 0);
    if (width != 4096 && width != 8192 && width != 16384)
        return qd_fail("its use_scaled_rope does not give the factor, which is 8 for Llama 3.1 and 32 for "
                       "3.2; " QD_NAME_LIKE);
    return qd_suggest(s, "rope_scaling",
                      "{\"rope_type\": \"llama3\", \"factor\": 8.0, \"low_freq_factor\": 1.0, "
                      "\"high_freq_factor\": 4.0, \"original_max_position_embeddings\": 8192}");
}

static qd_status suggest_kind(const qd_settings *s, const json_object *params) {
    const json_object *moe = qd_json_get(params, "moe", json_type_object);
    QD_TRY(qd_suggest(s, "architectures", "[\"%sForCausalLM\"]",
                      moe                  ? "Mixtral"
                      : is_mistral(params) ? "Mistral"
                                           : "Llama"));
    QD_TRY(qd_suggest(s, "model_type", "\"%s\"", moe ? "mixtral" : is_mistral(params) ? "mistral" : "llama"));
    QD_TRY(qd_suggest(s, "hidden_act", "\"silu\""));
    if (window_of(params) > 0) QD_TRY(qd_suggest(s, "sliding_window", "%.0f", window_of(params)));
    if (is_mistral(params)) QD_TRY(qd_suggest(s, "sliding_window", "null"));
    if (!moe) return QD_OK;
    double n_experts = 0, n_used = 0;
    QD_TRY(qd_read_count(moe, "num_experts", &n_experts));
    QD_TRY(qd_read_count(moe, "num_experts_per_tok", &n_used));
    QD_TRY(qd_suggest(s, "num_local_experts", "%.0f", n_experts));
    return qd_suggest(s, "num_experts_per_tok", "%.0f", n_used);
}

static qd_status suggest_all(const qd_settings *s, qd_model *model, const json_object *params,
                             uint64_t n_tokens) {
    QD_TRY(check_keys(params));
    QD_TRY(suggest_kind(s, params));
    for (size_t i = 0; i < QD_COUNT(numbers); i++) {
        json_object *value = json_object_object_get(params, numbers[i].key);
        if (value) QD_TRY(qd_suggest(s, numbers[i].hf_key, "%s", json_object_to_json_string(value)));
    }
    /* The defaults of transformers are others. */
    QD_TRY(qd_suggest(s, "num_key_value_heads", "%s",
                      json_object_to_json_string(json_object_object_get(params, "n_heads"))));
    QD_TRY(qd_suggest(s, "rms_norm_eps", "1e-05"));
    QD_TRY(
        qd_suggest(s, "intermediate_size", "%" PRIu64, count_rows(model, QD_ROLE_GATE, QD_ROLE_EXPERT_GATE)));
    QD_TRY(qd_suggest(s, "vocab_size", "%" PRIu64, n_tokens));
    QD_TRY(qd_suggest(s, "tie_word_embeddings", "%s",
                      qd_json_get_flag(params, "tied_embeddings", false) ? "true" : "false"));
    QD_TRY(suggest_rope(s, params));
    QD_TRY(suggest_context(s, model, params, n_tokens));
    /* The ends of a text, of a message and of a turn. */
    QD_TRY(qd_suggest(s, "eos_token_id", "%s", n_tokens == LLAMA3_TOKENS ? "[128001, 128008, 128009]" : "2"));
    return qd_suggest(s, "bos_token_id", "%d", n_tokens == LLAMA3_TOKENS ? LLAMA3_BOS : 1);
}

static qd_status add_config(qd_model *model, const json_object *params, json_object *config, qd_text *text) {
    uint64_t n_tokens = count_rows(model, QD_ROLE_EMBEDDING, QD_ROLE_EMBEDDING);
    QD_TRY_IN(suggest_all(&(qd_settings){.config = config}, model, params, n_tokens), QD_META_PARAMS);
    qd_json_add_file(text, config);
    QD_TRY(qd_add_side_text(model, QD_HF_CONFIG, text));
    return qd_add_meta_tokenizer(model, config, n_tokens);
}

qd_status qd_add_meta_config(qd_model *model, const json_object *params) {
    json_object *config = json_object_new_object();
    QD_NEED(config);
    qd_text text = {0};
    qd_status status = add_config(model, params, config, &text);
    qd_text_free(&text);
    json_object_put(config);
    return status;
}

static qd_status check_number(const char *key, double value, double configured) {
    if (fabs(value - configured) <= 1e-6 * fabs(configured)) return QD_OK;
    return qd_fail("its %s is %g in " QD_META_PARAMS
                   ", and config.json makes it %g; use the config of this model",
                   key, value, configured);
}

/* Most files lack it, and others have it under one of these names. */
static qd_status check_factor(const json_object *params, double configured) {
    double factor =
        qd_setting(params, "rope_scaling_factor", qd_setting(params, "rope_scale_factor", configured));
    const json_object *yarn = qd_json_get(params, "yarn", json_type_object);
    return check_number("rope's factor", qd_setting(yarn, "factor", factor), configured);
}

qd_status qd_check_meta_params(const json_object *params, const qd_settings *settings) {
    for (size_t i = 0; i < QD_COUNT(numbers); i++) {
        double configured = settings->values[numbers[i].setting];
        QD_TRY(check_number(numbers[i].key, qd_setting(params, numbers[i].key, configured), configured));
    }
    double n_used = settings->values[QD_N_USED_EXPERTS];
    const json_object *moe = qd_json_get(params, "moe", json_type_object);
    QD_TRY(check_number("num_experts_per_tok", qd_setting(moe, "num_experts_per_tok", n_used), n_used));
    /* Mistral's code has changed its default. */
    double theta =
        is_mistral(params) ? qd_setting(params, "rope_theta", settings->rope.theta) : theta_of(params);
    QD_TRY(check_number("rope_theta", theta, settings->rope.theta));
    if (is_mistral(params) && !qd_json_get(params, "sliding_window", json_type_array))
        QD_TRY(check_number("sliding_window", window_of(params),
                            qd_setting(settings->config, "sliding_window", 0)));
    qd_rope_type type = scales_rope(params)                             ? QD_ROPE_LLAMA3
                        : qd_json_get(params, "yarn", json_type_object) ? QD_ROPE_YARN
                                                                        : QD_ROPE_DEFAULT;
    if (type == settings->rope.type)
        return type == QD_ROPE_DEFAULT ? QD_OK : check_factor(params, settings->rope.factor);
    return qd_fail("its rope is of the type %s by " QD_META_PARAMS
                   ", and config.json makes it %s; use the config of this model",
                   qd_rope_names[type], qd_rope_names[settings->rope.type]);
}
