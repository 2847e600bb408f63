/* Qwen2 and Qwen2.5, and their mixture with a shared expert. */
#include "family.h"

static const qd_architecture qwen2 = {
    .name = "qwen2",
    .dialect = &qd_standard_gguf,
    .activations = qd_silu,
    .needs_square_queries = true,
};

static const qd_architecture qwen2moe = {
    .name = "qwen2moe",
    .dialect = &qd_standard_gguf,
    .activations = qd_silu,
    .needs_square_queries = true,
    .logits_from = QD_HEAD_ONLY,
};

// clang-format off
const qd_family qd_family_qwen2 = {
    .model_type = "qwen2",
    .base_class = "Qwen2Model",
    .groups = QD_HAS_BASICS | QD_HAS_DENSE_FFN | QD_HAS_QKV_BIASES,
    .hf = &qd_standard_hf,
    .gguf = &qwen2,
    .gguf_fallback = &qd_architecture_llama,
    .defaults = QD_JSON({"num_key_value_heads": 32}),
};

const qd_family qd_family_qwen2_moe = {
    .model_type = "qwen2_moe",
    .base_class = "Qwen2MoeModel",
    .groups = QD_HAS_BASICS | QD_HAS_EXPERTS | QD_HAS_SHARED_EXPERT,
    .optional_groups = QD_HAS_QKV_BIASES,
    .hf = &qd_standard_hf,
    .gguf = &qwen2moe,
    .defaults = QD_JSON({"num_key_value_heads": 16, "num_experts_per_tok": 4, "qkv_bias": true}),
    .fixed = QD_JSON({"attention_bias": false}),
    .window_period = 2,
    .slides_first_layers = true,
};
// clang-format on
