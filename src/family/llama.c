/* Llama, and the two that GGUF counts as Llama. */
#include "formula.h"
#include "megatron.h"

/* llama.cpp rotates adjacent rows of a head, and transformers its two halves. */
static const qd_tensor_row gguf_tensors[] = {
    {.pattern = QD_GGUF_LAYER "attn_q", .role = QD_ROLE_Q, .form = &qd_paired_halves},
    {.pattern = QD_GGUF_LAYER "attn_k", .role = QD_ROLE_K, .form = &qd_paired_halves},
    {0},
};

const qd_dialect qd_llama_gguf = {.base = &qd_standard_gguf, .tensors = gguf_tensors};

const qd_architecture qd_architecture_llama = {
    .name = "llama",
    .dialect = &qd_llama_gguf,
    .activations = qd_silu,
    .takes_rope_factors = true,
};

static const qd_setting_row llama_settings[] = {
    {.key = "attention_bias", .setting = QD_HAS_QKV_BIASES},
    {.key = "attention_bias", .setting = QD_HAS_OUTPUT_BIAS},
    {.key = "mlp_bias", .setting = QD_HAS_FFN_BIASES},
    {0},
};

const qd_dialect qd_llama_hf = {.base = &qd_standard_hf, .settings = llama_settings};
static const qd_dialect mixtral_hf = {.base = &qd_standard_hf, .tensors = qd_mixtral_tensors};

// clang-format off
const qd_family qd_family_llama = {
    .model_type = "llama",
    .model_class = "LlamaForCausalLM",
    .base_class = "LlamaModel",
    .may_lack_biases = true,
    .hf = &qd_llama_hf,
    .megatron = &qd_standard_megatron,
    .decoder = &qd_plain_decoder,
    .gguf = &qd_architecture_llama,
    .defaults = QD_JSON({"max_position_embeddings": 2048}),
    .fixed = QD_JSON({"use_sliding_window": false, "layer_types": null}),
};

const qd_family qd_family_mistral = {
    .model_type = "mistral",
    .wrappers = QD_WORDS("mistral3"),
    .model_class = "MistralForCausalLM",
    .base_class = "MistralModel",
    .hf = &qd_standard_hf,
    .megatron = &qd_standard_megatron,
    .decoder = &qd_plain_decoder,
    .gguf = &qd_architecture_llama,
    .defaults = QD_JSON({"max_position_embeddings": 131072, "num_key_value_heads": 8}),
    .fixed = QD_JSON({"use_sliding_window": true, "max_window_layers": 0}),
};

const qd_family qd_family_mixtral = {
    .model_type = "mixtral",
    .model_class = "MixtralForCausalLM",
    .base_class = "MixtralModel",
    .values = {[QD_HAS_EXPERTS] = true},
    .hf = &mixtral_hf,
    .megatron = &qd_standard_megatron,
    .decoder = &qd_mixture_decoder,
    .gguf = &qd_architecture_llama,
    .defaults = QD_JSON({"max_position_embeddings": 131072, "num_key_value_heads": 8, "rope_theta": 1e6,
                         "rms_norm_eps": 1e-5, "sliding_window": null, "num_experts_per_tok": 2}),
    .fixed = QD_JSON({"use_sliding_window": true, "max_window_layers": 0, "layer_types": null,
                      "moe_intermediate_size": null}),
};
// clang-format on
