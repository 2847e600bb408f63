#include "settings_dialects.h"

#include "arithmetic.h"
#include "computation.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

/* The trainer has no such setting, and ignores one of this name. */
static const char LACKED[] = "";

/* NULL stands for Megatron Core's name. Newer versions of Megatron-LM use some of those too, so it gets both.
 */
static const struct {
    const char *core, *megatron_lm, *nemo_1;
} spellings[] = {
    {"_target_", LACKED, LACKED},
    {"activation_func", LACKED, LACKED},
    {"transformer_layer_spec", "spec", LACKED},
    {"layernorm_epsilon", .megatron_lm = "norm_epsilon"},
    {"layernorm_zero_centered_gamma", .megatron_lm = "apply_layernorm_1p"},
    {"num_moe_experts", .megatron_lm = "num_experts"},
    {"seq_len_interpolation_factor", .megatron_lm = "rotary_seq_len_interpolation_factor"},
    {"add_bias_linear", .nemo_1 = "bias"},
    {"add_qkv_bias", .nemo_1 = "qkv_bias"},
    {"bias_dropout_fusion", .nemo_1 = "bias_dropout_add_fusion"},
    {"seq_length", .nemo_1 = "encoder_seq_length"},
    {"rotary_percent", .nemo_1 = "rotary_percentage"},
    {"rope_scaling", "use_rope_scaling", "scale_positional_embedding"},
    {"rope_scaling_factor", .nemo_1 = "scale_factor"},
    {"low_freq_factor", .megatron_lm = LACKED},
    {"high_freq_factor", .megatron_lm = LACKED},
    {"old_context_len", .megatron_lm = LACKED},
    {"yarn_rotary_scaling_factor", "rotary_scaling_factor", LACKED},
    {"yarn_mscale", "mscale", LACKED},
    {"yarn_mscale_all_dim", "mscale_all_dim", LACKED},
};

const char *qd_target_of(json_object *value) {
    if (json_object_is_type(value, json_type_array)) value = json_object_array_get_idx(value, 0);
    const char *name = json_object_is_type(value, json_type_object) ? qd_json_get_string(value, "_target_")
                                                                    : qd_json_as_string(value);
    return name ? name : "";
}

const char *qd_class_of_settings(const json_object *values) {
    const char *name = qd_target_of(json_object_object_get(values, "_target_")), *dot = strrchr(name, '.');
    return dot ? dot + 1 : name;
}

qd_status qd_put_setting(json_object *values, const char *key, const char *format, ...) {
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    json_object_object_del(values, key);
    return qd_suggest(&(qd_settings){.config = values}, key, "%s", text);
}

qd_status qd_copy_settings(json_object *values, json_object **copy) {
    QD_NEED(*copy = json_object_new_object());
    return qd_add_members(*copy, values, QD_WORDS(NULL));
}

static qd_status put_flag(json_object *values, const char *key, bool truth) {
    return qd_put_setting(values, key, "%s", truth ? "true" : "false");
}

static qd_status put_activation(json_object *values, qd_activation activation, bool is_gated) {
    QD_TRY(qd_put_setting(values, "activation_func", "\"%s\"", qd_activations[activation].hf));
    return put_flag(values, "gated_linear_unit", is_gated);
}

static bool has(const json_object *values, const char *key) {
    return json_object_object_get_ex(values, key, NULL);
}

static bool is_on(const json_object *values, const char *key) {
    return qd_json_get_flag(values, key, false);
}

static qd_status copy_member(json_object *values, const char *from, const char *to) {
    json_object *value;
    if (!json_object_object_get_ex(values, from, &value) || (!value && has(values, to))) return QD_OK;
    json_object_get(value);
    if (json_object_object_add(values, to, value) == 0) return QD_OK;
    json_object_put(value);
    return qd_fail_memory();
}

static const char *spelling_of(size_t row, qd_megatron_trainer trainer) {
    return trainer == QD_MEGATRON_LM ? spellings[row].megatron_lm
           : trainer == QD_NEMO_1    ? spellings[row].nemo_1
                                     : NULL;
}

static qd_status adopt_names(json_object *values, qd_megatron_trainer trainer) {
    for (size_t i = 0; i < QD_COUNT(spellings); i++) {
        const char *own = spelling_of(i, trainer), *core = spellings[i].core;
        if (own == LACKED) json_object_object_del(values, core);
        if (!own || own == LACKED) continue;
        json_object *first = json_object_object_get(values, own),
                    *second = json_object_object_get(values, core);
        if (trainer == QD_MEGATRON_LM && first && second && !json_object_equal(first, second))
            return qd_fail(
                "%s and %s differ, and versions of Megatron-LM heed one or the other; make them equal", own,
                core);
        QD_TRY(copy_member(values, own, core));
    }
    return QD_OK;
}

static qd_status adopt_arguments(json_object *values) {
    if (has(values, "group_query_attention") && !is_on(values, "group_query_attention"))
        QD_TRY(qd_put_setting(values, "num_query_groups", "null"));
    if (has(values, "untie_embeddings_and_output_weights"))
        QD_TRY(put_flag(values, "share_embeddings_and_output_weights",
                        !is_on(values, "untie_embeddings_and_output_weights")));
    if (has(values, "disable_bias_linear"))
        QD_TRY(put_flag(values, "add_bias_linear", !is_on(values, "disable_bias_linear")));
    if (is_on(values, "use_rotary_position_embeddings"))
        QD_TRY(qd_put_setting(values, "position_embedding_type", "\"rope\""));
    /* Forks had a rope base before Megatron-LM had. */
    if (!has(values, "rotary_base")) QD_TRY(copy_member(values, "rope_theta", "rotary_base"));
    if (is_on(values, "swiglu")) return put_activation(values, QD_SILU, true);
    bool is_gated = is_on(values, "gated_linear_unit");
    if (is_on(values, "squared_relu")) return put_activation(values, QD_SQUARED_RELU, is_gated);
    if (is_on(values, "quick_geglu")) return put_activation(values, QD_QUICK_GELU, true);
    QD_TRY(copy_member(values, "bias_gelu_fusion", "bias_activation_fusion"));
    return has(values, "swiglu") ? put_activation(values, QD_GELU, is_gated) : QD_OK;
}

static qd_status adopt_nemo_activation(json_object *values, const char *name) {
    bool is_gated = qd_ends_with(name, "glu");
    if (!has(values, "bias_activation_fusion")) QD_TRY(put_flag(values, "bias_activation_fusion", true));
    if (qd_ends_with(name, "swiglu")) return put_activation(values, QD_SILU, true);
    if (qd_ends_with(name, "reglu")) return put_activation(values, QD_RELU, true);
    if (qd_ends_with(name, "geglu"))
        return put_activation(values, is_on(values, "openai_gelu") ? QD_TANH_GELU : QD_GELU, true);
    QD_TRY(copy_member(values, "activation", "activation_func"));
    return put_flag(values, "gated_linear_unit", is_gated);
}

static qd_status adopt_nemo_1(json_object *values) {
    json_object *custom =
        json_object_get(qd_json_get(values, "mcore_customization_config", json_type_object));
    qd_status status = custom ? qd_add_members(values, custom, QD_WORDS(NULL)) : QD_OK;
    json_object_put(custom);
    QD_TRY(status);
    const char *norm = qd_json_get_string(values, "normalization");
    if (norm && strcasecmp(norm, "rmsnorm") == 0)
        QD_TRY(qd_put_setting(values, "normalization", "\"RMSNorm\""));
    const char *layers = qd_json_get_string(values, "name");
    if (layers && strcmp(layers, "megatron_gemma2") == 0)
        QD_TRY(qd_put_setting(values, "_target_", "\"Gemma2Config\""));
    else if (layers && qd_matches_any(layers, QD_WORDS("*falcon*", "*hyena*")))
        QD_TRY(copy_member(values, "name", "transformer_layer_spec"));
    const char *activation = qd_json_get_string(values, "activation");
    return activation ? adopt_nemo_activation(values, activation) : QD_OK;
}

/* Llama 3.1's classes scale the rope themselves. Megatron Core once took latent attention's original context
 * from max_position_embeddings. */
static qd_status adopt_class(json_object *values) {
    if (!has(values, "original_max_position_embeddings") && is_on(values, "multi_latent_attention"))
        QD_TRY(copy_member(values, "max_position_embeddings", "original_max_position_embeddings"));
    if (!json_object_object_get(values, "scale_factor") || !has(values, "old_context_len")) return QD_OK;
    QD_TRY(copy_member(values, "scale_factor", "rope_scaling_factor"));
    return put_flag(values, "rope_scaling", true);
}

qd_status qd_adopt_settings(json_object *values, qd_megatron_trainer trainer) {
    QD_TRY(adopt_names(values, trainer));
    if (trainer == QD_MEGATRON_LM) return adopt_arguments(values);
    return trainer == QD_NEMO_1 ? adopt_nemo_1(values) : adopt_class(values);
}

static qd_status spell_arguments(json_object *values, qd_activation activation) {
    json_object_object_del(values, "transformer_layer_spec");
    json_object_object_del(values, "gated_linear_unit");
    QD_TRY(put_flag(values, "swiglu", activation == QD_SILU));
    QD_TRY(put_flag(values, "quick_geglu", activation == QD_QUICK_GELU));
    QD_TRY(put_flag(values, "squared_relu", false));
    QD_TRY(put_flag(values, "group_query_attention", !is_on(values, "multi_latent_attention")));
    QD_TRY(put_flag(values, "untie_embeddings_and_output_weights",
                    !is_on(values, "share_embeddings_and_output_weights")));
    QD_TRY(put_flag(values, "add_position_embedding", true));
    QD_TRY(put_flag(values, "use_rotary_position_embeddings", false));
    return copy_member(values, "seq_length", "max_position_embeddings");
}

static qd_status spell_nemo_1(json_object *values, qd_activation activation) {
    static const char *const names[QD_N_ACTIVATIONS] = {
        [QD_SILU] = "fast-swiglu", [QD_GELU] = "geglu", [QD_TANH_GELU] = "geglu", [QD_RELU] = "reglu"};
    QD_TRY(qd_put_setting(
        values, "target",
        "\"nemo.collections.nlp.models.language_modeling.megatron_gpt_model.MegatronGPTModel\""));
    QD_TRY(put_flag(values, "mcore_gpt", true));
    QD_TRY(put_flag(values, "transformer_engine", true));
    if (has(values, "transformer_layer_spec"))
        QD_TRY(qd_put_setting(values, "name", "\"decoder_block_gpt\""));
    if (qd_starts_with(qd_class_of_settings(values), "Gemma"))
        QD_TRY(put_flag(values, "apply_embedding_scaling", true));
    QD_TRY(qd_put_setting(values, "activation", "\"%s\"", names[activation] ? names[activation] : "none"));
    QD_TRY(put_flag(values, "openai_gelu", activation == QD_TANH_GELU));
    QD_TRY(put_flag(values, "bias_activation_fusion", false));
    QD_TRY(qd_put_setting(values, "normalization", "\"rmsnorm\""));
    QD_TRY(qd_put_setting(values, "precision", "%s",
                          is_on(values, "bf16")   ? "\"bf16\""
                          : is_on(values, "fp16") ? "16"
                                                  : "32"));
    QD_TRY(qd_put_setting(values, "micro_batch_size", "1"));
    QD_TRY(qd_put_setting(values, "global_batch_size", "1"));
    QD_TRY(copy_member(values, "padded_vocab_size", "override_vocab_size"));
    return copy_member(values, "seq_length", "max_position_embeddings");
}

static void leave_out(json_object *values, const char *const *keys) {
    for (; *keys; keys++) json_object_object_del(values, *keys);
}

qd_status qd_spell_settings(json_object *values, qd_megatron_trainer trainer) {
    double activation;
    QD_TRY(qd_find_activation("activation_func",
                              qd_target_of(json_object_object_get(values, "activation_func")), &activation));
    if (trainer == QD_MEGATRON_LM) QD_TRY(spell_arguments(values, (qd_activation)activation));
    if (trainer == QD_NEMO_1) QD_TRY(spell_nemo_1(values, (qd_activation)activation));
    for (size_t i = 0; i < QD_COUNT(spellings); i++) {
        const char *own = spelling_of(i, trainer);
        if (own && own != LACKED) QD_TRY(copy_member(values, spellings[i].core, own));
        if (own == LACKED || (own && trainer == QD_NEMO_1)) json_object_object_del(values, spellings[i].core);
    }
    if (trainer == QD_BRIDGE)
        leave_out(values,
                  QD_WORDS("low_freq_factor", "high_freq_factor", "old_context_len", "padded_vocab_size"));
    else
        leave_out(values, QD_WORDS("should_pad_vocab", "autocast_dtype"));
    if (trainer == QD_NEMO_1) leave_out(values, QD_WORDS("params_dtype", "padded_vocab_size"));
    return QD_OK;
}
