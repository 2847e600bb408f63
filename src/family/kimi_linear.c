/* Kimi Linear: DeepSeek's mixture, with latent attention that has no rope. Most layers have a delta net in
 * its place, whose state decays at another rate in each channel. */
#include "latent.h"
#include "recurrent.h"

#include <string.h>

enum { Q_CONV = QD_OWN_ROLE, K_CONV, V_CONV, FORGET_DOWN, FORGET_UP, BETA, GATE_DOWN, GATE_UP };

#define ATTENTION QD_HF_LAYER "self_attn."
#define MIXTURE QD_HF_LAYER "block_sparse_moe."

// clang-format off
static const qd_weight weights[] = {
    {.role = QD_ROLE_Q, .shape = {QD_SSM_INNER, QD_HIDDEN}, .when = QD_IS_RECURRENT},
    {.role = QD_ROLE_K, .shape = {QD_SSM_INNER, QD_HIDDEN}, .when = QD_IS_RECURRENT},
    {.role = QD_ROLE_V, .shape = {QD_SSM_INNER, QD_HIDDEN}, .when = QD_IS_RECURRENT},
    {.role = Q_CONV, .shape = {QD_SSM_INNER, QD_ONE, QD_CONV_KERNEL}, .when = QD_IS_RECURRENT},
    {.role = K_CONV, .shape = {QD_SSM_INNER, QD_ONE, QD_CONV_KERNEL}, .when = QD_IS_RECURRENT},
    {.role = V_CONV, .shape = {QD_SSM_INNER, QD_ONE, QD_CONV_KERNEL}, .when = QD_IS_RECURRENT},
    {.role = FORGET_DOWN, .shape = {QD_SSM_HEAD_DIM, QD_HIDDEN}, .when = QD_IS_RECURRENT},
    {.role = FORGET_UP, .shape = {QD_SSM_INNER, QD_SSM_HEAD_DIM}, .when = QD_IS_RECURRENT},
    {.role = QD_ROLE_SSM_STEP_BIAS, .shape = {QD_SSM_INNER}, .when = QD_IS_RECURRENT},
    {.role = QD_ROLE_SSM_DECAY, .shape = {QD_ONE, QD_ONE, QD_SSM_HEADS, QD_ONE}, .when = QD_IS_RECURRENT},
    {.role = BETA, .shape = {QD_SSM_HEADS, QD_HIDDEN}, .when = QD_IS_RECURRENT},
    {.role = GATE_DOWN, .shape = {QD_SSM_HEAD_DIM, QD_HIDDEN}, .when = QD_IS_RECURRENT},
    {.role = GATE_UP, .shape = {QD_SSM_INNER, QD_SSM_HEAD_DIM}, .when = QD_IS_RECURRENT},
    {.role = QD_ROLE_SSM_NORM, .shape = {QD_SSM_HEAD_DIM}, .when = QD_IS_RECURRENT},
    {.role = QD_ROLE_ATTENTION_OUTPUT, .shape = {QD_HIDDEN, QD_SSM_INNER}, .when = QD_IS_RECURRENT},
    {0},
};

static const qd_tensor_row hf_tensors[] = {
    {.pattern = ATTENTION "q_conv1d", .role = Q_CONV},
    {.pattern = ATTENTION "k_conv1d", .role = K_CONV},
    {.pattern = ATTENTION "v_conv1d", .role = V_CONV},
    {.pattern = ATTENTION "f_a_proj", .role = FORGET_DOWN},
    {.pattern = ATTENTION "f_b_proj", .role = FORGET_UP},
    {.pattern = ATTENTION "dt_bias", .role = QD_ROLE_SSM_STEP_BIAS, .is_bare = true},
    {.pattern = ATTENTION "A_log", .role = QD_ROLE_SSM_DECAY, .is_bare = true},
    {.pattern = ATTENTION "b_proj", .role = BETA},
    {.pattern = ATTENTION "g_a_proj", .role = GATE_DOWN},
    {.pattern = ATTENTION "g_b_proj", .role = GATE_UP},
    {.pattern = ATTENTION "o_norm", .role = QD_ROLE_SSM_NORM},
    {.pattern = MIXTURE "gate", .role = QD_ROLE_ROUTER},
    {.pattern = MIXTURE "gate.e_score_correction_bias", .role = QD_ROLE_CHOICE_BIAS, .is_bare = true},
    {.pattern = MIXTURE "experts.{E}.w1", .role = QD_ROLE_EXPERT_GATE},
    {.pattern = MIXTURE "experts.{E}.w3", .role = QD_ROLE_EXPERT_UP},
    {.pattern = MIXTURE "experts.{E}.w2", .role = QD_ROLE_EXPERT_DOWN},
    {.pattern = MIXTURE "shared_experts.gate_proj", .role = QD_ROLE_SHARED_GATE},
    {.pattern = MIXTURE "shared_experts.up_proj", .role = QD_ROLE_SHARED_UP},
    {.pattern = MIXTURE "shared_experts.down_proj", .role = QD_ROLE_SHARED_DOWN},
    /* transformers saves a dense FFN under the mixture's name, and the release has the usual one. */
    {.pattern = QD_HF_LAYER "mlp.gate_proj", .role = QD_ROLE_GATE},
    {.pattern = QD_HF_LAYER "mlp.up_proj", .role = QD_ROLE_UP},
    {.pattern = QD_HF_LAYER "mlp.down_proj", .role = QD_ROLE_DOWN},
    {.pattern = MIXTURE "gate_proj", .role = QD_ROLE_GATE},
    {.pattern = MIXTURE "up_proj", .role = QD_ROLE_UP},
    {.pattern = MIXTURE "down_proj", .role = QD_ROLE_DOWN},
    /* As transformers holds them in memory. */
    {.pattern = ATTENTION "conv1d", .role = Q_CONV, .with = {K_CONV, V_CONV}},
    {.pattern = ATTENTION "forget_gate.f_a_proj", .role = FORGET_DOWN},
    {.pattern = ATTENTION "forget_gate.f_b_proj", .role = FORGET_UP},
    {.pattern = ATTENTION "forget_gate.dt_bias", .role = QD_ROLE_SSM_STEP_BIAS, .is_bare = true},
    {.pattern = ATTENTION "forget_gate.A_log", .role = QD_ROLE_SSM_DECAY, .is_bare = true},
    {0},
};

static const qd_setting_row hf_settings[] = {
    {.key = "max_position_embeddings", .setting = QD_CONTEXT},
    {.key = "model_max_length", .setting = QD_CONTEXT},
    {.key = "num_experts_per_tok", .setting = QD_N_USED_EXPERTS},
    {.key = "num_experts_per_token", .setting = QD_N_USED_EXPERTS},
    {.key = "num_local_experts", .setting = QD_N_EXPERTS},
    {.key = "num_experts", .setting = QD_N_EXPERTS},
    {.key = "n_shared_experts", .setting = QD_N_SHARED_EXPERTS},
    {.key = "num_shared_experts", .setting = QD_N_SHARED_EXPERTS},
    {.key = "n_group", .setting = QD_N_EXPERT_GROUPS, .is_optional = true},
    {.key = "num_expert_group", .setting = QD_N_EXPERT_GROUPS, .is_optional = true},
    {.key = "linear_conv_kernel_dim", .setting = QD_CONV_KERNEL},
    {.key = "linear_attn_config.short_conv_kernel_size", .setting = QD_CONV_KERNEL},
    {.key = "linear_num_heads", .setting = QD_SSM_HEADS},
    {.key = "linear_attn_config.num_heads", .setting = QD_SSM_HEADS},
    {.key = "linear_head_dim", .setting = QD_SSM_HEAD_DIM},
    {.key = "linear_attn_config.head_dim", .setting = QD_SSM_HEAD_DIM},
    {0},
};

static const qd_tensor_row gguf_tensors[] = {
    {.pattern = QD_GGUF_LAYER "ssm_conv1d_q", .role = Q_CONV, .shape = {QD_ONE, QD_SSM_INNER, QD_ONE, QD_CONV_KERNEL}},
    {.pattern = QD_GGUF_LAYER "ssm_conv1d_k", .role = K_CONV, .shape = {QD_ONE, QD_SSM_INNER, QD_ONE, QD_CONV_KERNEL}},
    {.pattern = QD_GGUF_LAYER "ssm_conv1d_v", .role = V_CONV, .shape = {QD_ONE, QD_SSM_INNER, QD_ONE, QD_CONV_KERNEL}},
    {.pattern = QD_GGUF_LAYER "ssm_f_a", .role = FORGET_DOWN},
    {.pattern = QD_GGUF_LAYER "ssm_f_b", .role = FORGET_UP},
    {.pattern = QD_GGUF_LAYER "ssm_dt.bias", .role = QD_ROLE_SSM_STEP_BIAS, .is_bare = true},
    {.pattern = QD_GGUF_LAYER "ssm_a", .role = QD_ROLE_SSM_DECAY, .form = &qd_negated_exp, .is_bare = true},
    {.pattern = QD_GGUF_LAYER "ssm_beta", .role = BETA},
    {.pattern = QD_GGUF_LAYER "ssm_g_a", .role = GATE_DOWN},
    {.pattern = QD_GGUF_LAYER "ssm_g_b", .role = GATE_UP},
    {.pattern = QD_GGUF_LAYER "ssm_norm", .role = QD_ROLE_SSM_NORM},
    {0},
};

/* llama.cpp takes a layer without key heads for a delta net. It has no use for the two hidden entries. */
static const qd_setting_row gguf_settings[] = {
    {.key = "attention.head_count_kv", .setting = QD_ONE, .when = QD_ATTENDS, .is_per_layer = true},
    {.key = "attention.value_length"},
    {.key = "expert_weights_norm"},
    {.key = "ssm.conv_kernel", .setting = QD_CONV_KERNEL},
    {.key = "kda.head_dim", .setting = QD_SSM_HEAD_DIM},
    {0},
};
// clang-format on

static const qd_dialect hf = {.base = &qd_latent_hf, .tensors = hf_tensors, .settings = hf_settings};
static const qd_dialect gguf = {.base = &qd_latent_gguf, .tensors = gguf_tensors, .settings = gguf_settings};

/* The release's lists count layers from 1. */
static bool is_recurrent(const qd_settings *settings, uint32_t index) {
    const char *type = qd_layer_word(settings, "layer_types", index);
    if (*type) return strcmp(type, "linear_attention") == 0;
    json_object *lists = qd_json_get(settings->config, "linear_attn_config", json_type_object);
    if (json_object_object_get(lists, "kda_layers")) return qd_lists_layer(lists, "kda_layers", index + 1);
    return index == 0 || index % 4 != 0;
}

static void describe_layer(qd_settings *layer, uint32_t index) {
    layer->values[QD_IS_RECURRENT] = is_recurrent(layer, index);
    layer->values[QD_ATTENDS] = !qd_has(layer, QD_IS_RECURRENT);
}

static qd_status derive(qd_settings *settings) {
    settings->values[QD_SSM_INNER] = settings->values[QD_SSM_HEADS] * settings->values[QD_SSM_HEAD_DIM];
    return qd_derive_latent(settings);
}

static const char *recall_type(const qd_settings *settings, const json_object *entries, uint32_t index) {
    (void)settings;
    bool attends = qd_layer_entry(entries, "attention.head_count_kv", index) != 0;
    return attends ? "\"full_attention\"" : "\"linear_attention\"";
}

static qd_status recall(qd_settings *settings, const json_object *entries) {
    QD_TRY(qd_recall_latent(settings, entries));
    return qd_suggest_layers(settings, "layer_types", recall_type, entries);
}

static const char *find_misfit(const qd_settings *settings) {
    if (settings->values[QD_SSM_HEADS] != settings->values[QD_N_HEADS])
        return "a linear_num_heads other than num_attention_heads";
    return qd_has(settings, QD_QUERY_RANK) ? "a q_lora_rank" : qd_find_delta_net_misfit(settings);
}

static const qd_architecture architecture = {
    .name = "kimi-linear",
    .dialect = &gguf,
    .activations = qd_silu,
    .logits_from = QD_HEAD_ONLY,
    .find_misfit = find_misfit,
};

// clang-format off
const qd_family qd_family_kimi_linear = {
    .model_type = "kimi_linear",
    .model_class = "KimiLinearForCausalLM",
    .base_class = "KimiLinearModel",
    .is_released_with_code = true,
    .weights = {weights, qd_latent_weights},
    .values = {QD_SIGMOID_ROUTER, [QD_HAS_NO_ROPE] = true, [QD_NORMALIZES_EXPERTS] = true, [QD_N_EXPERTS] = 256,
               [QD_N_USED_EXPERTS] = 8, [QD_N_SHARED_EXPERTS] = 1, [QD_CONV_KERNEL] = 4, [QD_SSM_HEADS] = 32,
               [QD_SSM_HEAD_DIM] = 128},
    .hf = &hf,
    .defaults = QD_JSON({
        "max_position_embeddings": 1048576, "rms_norm_eps": 1e-5, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128, "v_head_dim": 128, "first_k_dense_replace": 1, "moe_intermediate_size": 1024,
        "routed_scaling_factor": 2.446, "topk_group": 1}),
    .fixed = QD_JSON({"use_sliding_window": false, "rope_interleave": true}),
    .layer_types = QD_WORDS("linear_attention"),
    .derive = derive,
    .describe_layer = describe_layer,
    .gguf = &architecture,
    .recall = recall,
    .demands = QD_JSON({"attention_bias": false, "moe_renormalize": true, "norm_topk_prob": true,
                        "mla_use_nope": true, "moe_router_activation_func": "sigmoid"}),
    .limits = "no q_lora_rank",
};
// clang-format on
