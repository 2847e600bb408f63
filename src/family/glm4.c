/* GLM-4-0414 and GLM-Z1 have a norm before and after both attention and the FFN. Their rope turns adjacent
 * rows, as llama.cpp's does, in half of each head. */
#include "formula.h"

static const qd_tensor_row hf_tensors[] = {
    {.pattern = QD_HF_LAYER "post_self_attn_layernorm", .role = QD_ROLE_POST_ATTENTION_NORM},
    {.pattern = QD_HF_LAYER "post_mlp_layernorm", .role = QD_ROLE_POST_FFN_NORM},
    {.pattern = QD_HF_LAYER "mlp.gate_up_proj", .role = QD_ROLE_UP},
    {0},
};

static const qd_setting_row hf_settings[] = {
    {.key = "attention_bias", .setting = QD_HAS_QKV_BIASES},
    {0},
};

static const qd_dialect hf = {.base = &qd_standard_hf, .tensors = hf_tensors, .settings = hf_settings};

static const qd_architecture glm4 = {
    .name = "glm4",
    .dialect = &qd_standard_gguf,
    .activations = qd_silu,
};

static const qd_decoder decoder = {.formula = {.attention = {.rotary = {.pairs_neighbours = true}}}};

// clang-format off
const qd_family qd_family_glm4 = {
    .model_type = "glm4",
    .model_class = "Glm4ForCausalLM",
    .base_class = "Glm4Model",
    .weights = {qd_joint_gate_weights},
    .values = {[QD_HAS_POST_NORMS] = true, [QD_TURNS_PART] = true},
    .hf = &hf,
    .decoder = &decoder,
    .gguf = &glm4,
    .defaults = QD_JSON({"max_position_embeddings": 131072, "num_key_value_heads": 2, "head_dim": 128,
                         "rms_norm_eps": 1.5625e-7, "partial_rotary_factor": 0.5, "attention_bias": true}),
    .fixed = QD_JSON({"use_sliding_window": false, "layer_types": null}),
};
// clang-format on
