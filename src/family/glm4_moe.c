/* GLM-4.5 to 4.7, and GLM-4.7-Flash, which computes as DeepSeek V3 does. */
#include "latent.h"
#include "megatron.h"

static const qd_setting_row hf_settings[] = {
    {.key = "attention_bias", .setting = QD_HAS_QKV_BIASES},
    {.key = "use_qk_norm", .setting = QD_HAS_QK_NORMS},
    {0},
};

static const qd_tensor_row gguf_tensors[] = {
    {.pattern = QD_GGUF_LAYER "post_attention_norm", .role = QD_ROLE_FFN_NORM},
    {0},
};

static const qd_dialect hf = {.base = &qd_grouped_experts_hf, .settings = hf_settings};
static const qd_dialect gguf = {.base = &qd_grouped_experts_gguf, .tensors = gguf_tensors};
static const qd_architecture glm4moe = {.name = "glm4moe", .dialect = &gguf, .activations = qd_silu};

static const char *recall_mlp_type(const qd_settings *settings, const json_object *entries, uint32_t index) {
    (void)entries;
    return index < settings->values[QD_N_DENSE_LAYERS] ? "\"dense\"" : "\"sparse\"";
}

/* transformers does not read its first_k_dense_replace. */
static qd_status recall_lite(qd_settings *settings, const json_object *entries) {
    QD_TRY(qd_suggest_layers(settings, "mlp_layer_types", recall_mlp_type, entries));
    return qd_recall_latent(settings, entries);
}

static const qd_decoder decoder = {.formula = {.attention = {.never_slides = true}}};

// clang-format off
const qd_family qd_family_glm4_moe = {
    .model_type = "glm4_moe",
    .model_class = "Glm4MoeForCausalLM",
    .base_class = "Glm4MoeModel",
    .hf = &hf,
    .megatron = &qd_standard_megatron,
    .values = {QD_SIGMOID_ROUTER, [QD_TURNS_PART] = true},
    .defaults = QD_JSON({
        "max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5, "first_k_dense_replace": 1, "n_shared_experts": 1,
        "num_experts_per_tok": 8, "routed_scaling_factor": 1.0, "norm_topk_prob": true, "num_mtp_layers": 1}),
    .derive = qd_derive_grouped_experts,
    .decoder = &decoder,
    .gguf = &glm4moe,
};

const qd_family qd_family_glm4_moe_lite = {
    .model_type = "glm4_moe_lite",
    .model_class = "Glm4MoeLiteForCausalLM",
    .base_class = "Glm4MoeLiteModel",
    .weights = {qd_latent_weights},
    .hf = &qd_latent_hf,
    .megatron = &qd_standard_megatron,
    .values = {QD_SIGMOID_ROUTER},
    .defaults = QD_JSON({
        "max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "q_lora_rank": 768, "kv_lora_rank": 512,
        "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "v_head_dim": 256, "first_k_dense_replace": 1,
        "n_shared_experts": 1, "num_experts_per_tok": 4, "routed_scaling_factor": 1.8, "norm_topk_prob": true,
        "num_mtp_layers": 1}),
    .derive = qd_derive_latent,
    .recall = recall_lite,
    .decoder = &qd_latent_decoder,
    .gguf = &qd_architecture_deepseek2,
    .demands = QD_JSON({"attention_bias": false}),
};
// clang-format on
