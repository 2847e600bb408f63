/* Qwen2 and Qwen2.5, and their mixture with a shared expert. */
#include "formula.h"
#include "megatron.h"

const qd_architecture qd_architecture_qwen2 = {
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

static const qd_setting_row moe_settings[] = {{.key = "qkv_bias", .setting = QD_HAS_QKV_BIASES}, {0}};
static const qd_dialect moe_hf = {.base = &qd_standard_hf, .settings = moe_settings};

static const qd_decoder moe_decoder = {.settings = (const qd_setting_row[]){QD_NORM_TOPK_ROW, {0}}};

// clang-format off
const qd_family qd_family_qwen2 = {
    .model_type = "qwen2",
    .model_class = "Qwen2ForCausalLM",
    .base_class = "Qwen2Model",
    .values = {[QD_HAS_QKV_BIASES] = true},
    .hf = &qd_standard_hf,
    .megatron = &qd_standard_megatron,
    .decoder = &qd_plain_decoder,
    .gguf = &qd_architecture_qwen2,
    .gguf_fallback = &qd_architecture_llama,
    .defaults = QD_JSON({"num_key_value_heads": 32}),
};

const qd_family qd_family_qwen2_moe = {
    .model_type = "qwen2_moe",
    .model_class = "Qwen2MoeForCausalLM",
    .base_class = "Qwen2MoeModel",
    .values = {[QD_HAS_EXPERTS] = true, [QD_HAS_SHARED_ROUTER] = true, [QD_WINDOW_PERIOD] = 2},
    .may_lack_biases = true,
    .hf = &moe_hf,
    .megatron = &qd_standard_megatron,
    .decoder = &moe_decoder,
    .gguf = &qwen2moe,
    .defaults = QD_JSON({"num_key_value_heads": 16, "num_experts_per_tok": 4, "qkv_bias": true}),
    .demands = QD_JSON({"norm_topk_prob": false}),
    .slides_first_layers = true,
};
// clang-format on
