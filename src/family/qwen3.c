/* Qwen3 and its mixture: each head's queries and keys have a norm. */
#include "formula.h"
#include "megatron.h"

static const qd_architecture qwen3 = {
    .name = "qwen3",
    .dialect = &qd_standard_gguf,
    .activations = qd_silu,
};

static const qd_architecture qwen3moe = {
    .name = "qwen3moe",
    .dialect = &qd_standard_gguf,
    .activations = qd_silu,
};

static const qd_decoder moe_decoder = {
    .settings = (const qd_setting_row[]){QD_ATTENTION_BIAS_ROWS, QD_NORM_TOPK_ROW, {0}}};

// clang-format off
const qd_family qd_family_qwen3 = {
    .model_type = "qwen3",
    .model_class = "Qwen3ForCausalLM",
    .base_class = "Qwen3Model",
    .values = {[QD_HAS_QK_NORMS] = true},
    .hf = &qd_standard_hf,
    .megatron = &qd_standard_megatron,
    .decoder = &qd_biased_decoder,
    .gguf = &qwen3,
    .defaults = QD_JSON({"num_key_value_heads": 32, "head_dim": 128}),
};

const qd_family qd_family_qwen3_moe = {
    .model_type = "qwen3_moe",
    .model_class = "Qwen3MoeForCausalLM",
    .base_class = "Qwen3MoeModel",
    .values = {[QD_HAS_EXPERTS] = true, [QD_HAS_QK_NORMS] = true},
    .hf = &qd_standard_hf,
    .megatron = &qd_standard_megatron,
    .decoder = &moe_decoder,
    .gguf = &qwen3moe,
    .defaults = QD_JSON({"num_key_value_heads": 4, "num_experts_per_tok": 8, "norm_topk_prob": false}),
    .demands = QD_JSON({"norm_topk_prob": true}),
    .fixed = QD_JSON({"max_window_layers": 0, "layer_types": null}),
};
// clang-format on
