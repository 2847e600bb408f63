/* StarCoder2 has layer norms, an FFN without a gate, and a bias in everything. */
#include "formula.h"

static const qd_weight weights[] = {{.role = QD_ROLE_GATE}, {0}};

static const qd_tensor_row hf_tensors[] = {
    {.pattern = QD_HF_LAYER "mlp.c_fc", .role = QD_ROLE_UP},
    {.pattern = QD_HF_LAYER "mlp.c_proj", .role = QD_ROLE_DOWN},
    {0},
};

static const qd_setting_row hf_settings[] = {
    {.key = "norm_epsilon", .setting = QD_NORM_EPSILON},
    {0},
};

static const qd_setting_row gguf_settings[] = {
    {.key = "attention.layer_norm_rms_epsilon"},
    {.key = "attention.layer_norm_epsilon", .setting = QD_NORM_EPSILON},
    {0},
};

static const qd_dialect hf = {.base = &qd_standard_hf, .tensors = hf_tensors, .settings = hf_settings};
static const qd_dialect gguf = {.base = &qd_standard_gguf, .settings = gguf_settings};

static const qd_architecture starcoder2 = {
    .name = "starcoder2",
    .dialect = &gguf,
    .activations = qd_tanh_gelu,
    .needs_square_queries = true,
};

static const qd_setting_row biases[] = {
    {.key = "use_bias", .setting = QD_HAS_QKV_BIASES},
    {.key = "use_bias", .setting = QD_HAS_OUTPUT_BIAS},
    {.key = "use_bias", .setting = QD_HAS_FFN_BIASES},
    {0},
};

static const qd_decoder decoder = {.formula = {.has_layer_norms = true, .activation = QD_TANH_GELU},
                                   .settings = biases};

// clang-format off
const qd_family qd_family_starcoder2 = {
    .model_type = "starcoder2",
    .model_class = "Starcoder2ForCausalLM",
    .base_class = "Starcoder2Model",
    .weights = {weights},
    .values = {[QD_HAS_NORM_BIASES] = true, [QD_HAS_QKV_BIASES] = true, [QD_HAS_OUTPUT_BIAS] = true,
               [QD_HAS_FFN_BIASES] = true},
    .hf = &hf,
    .decoder = &decoder,
    .gguf = &starcoder2,
    .defaults = QD_JSON({"max_position_embeddings": 4096, "num_key_value_heads": 2, "norm_epsilon": 1e-5,
                         "sliding_window": null, "tie_word_embeddings": true}),
    .fixed = QD_JSON({"use_sliding_window": true, "max_window_layers": 0, "layer_types": null}),
    .demands = QD_JSON({"use_bias": true}),
    .limits = "the context ends at the sliding window",
};
// clang-format on
