/* gpt-oss is a mixture with a bias in every product. Every other layer slides, and each head has a sink: a
 * score that takes part in the softmax and has no value. */
#include "formula.h"
#include "megatron.h"

enum { SINKS = QD_OWN_ROLE };
enum { CLAMP = QD_OWN_REAL };
enum { WINDOW_PERIOD = 2 };

static const qd_weight weights[] = {
    {.role = SINKS, .shape = {QD_N_HEADS}},
    {0},
};

static uint64_t alternate(const qd_settings *settings, uint64_t i) {
    return i % 2 * qd_count_of(settings, QD_EXPERT_FFN) + i / 2;
}

static const qd_form alternating_columns = {.rows = alternate, .transposes = true};

// clang-format off
static const qd_tensor_row hf_tensors[] = {
    {.pattern = QD_HF_LAYER "self_attn.sinks", .role = SINKS, .is_bare = true},
    {.pattern = QD_HF_LAYER "mlp.router", .role = QD_ROLE_ROUTER},
    {.pattern = QD_HF_LAYER "mlp.experts.gate_up_proj", .role = QD_ROLE_EXPERT_GATE, .with = {QD_ROLE_EXPERT_UP},
     .form = &alternating_columns, .is_stacked = true, .is_bare = true},
    {.pattern = QD_HF_LAYER "mlp.experts.down_proj", .role = QD_ROLE_EXPERT_DOWN, .form = &qd_transposed,
     .is_stacked = true, .is_bare = true},
    {0},
};
// clang-format on

static const qd_setting_row hf_settings[] = {
    {.key = "sliding_window", .setting = QD_WINDOW},
    {.key = "intermediate_size", .setting = QD_EXPERT_FFN},
    {0},
};

static const qd_tensor_row gguf_tensors[] = {
    {.pattern = QD_GGUF_LAYER "attn_sinks", .role = SINKS},
    {.pattern = QD_GGUF_LAYER "post_attention_norm", .role = QD_ROLE_FFN_NORM},
    {0},
};

static const qd_setting_row gguf_settings[] = {
    {.key = "attention.sliding_window", .setting = QD_WINDOW},
    {0},
};

static const qd_tensor_row megatron_tensors[] = {
    {.pattern = QD_MEGATRON_LAYER "self_attention.core_attention.softmax_offset",
     .role = SINKS,
     .is_bare = true},
    {0},
};

static const qd_dialect megatron = {.base = &qd_standard_megatron, .tensors = megatron_tensors};
static const qd_dialect hf = {.base = &qd_standard_hf, .tensors = hf_tensors, .settings = hf_settings};
static const qd_dialect gguf = {
    .base = &qd_standard_gguf, .tensors = gguf_tensors, .settings = gguf_settings};

static const qd_architecture gpt_oss = {
    .name = "gpt-oss",
    .dialect = &gguf,
    .window_period = WINDOW_PERIOD,
    .rounds_yarn_ramp = true,
    .logits_from = QD_HEAD_ONLY,
};

/* Its experts do not read hidden_act. */
static qd_status adapt(const qd_settings *layer, uint32_t index, qd_formula *formula) {
    (void)index;
    formula->activation = QD_QUICK_GELU;
    formula->clamp = layer->values[CLAMP];
    return QD_OK;
}

static const qd_decoder decoder = {
    .formula = {.attention = {.sinks = SINKS}, .up_offset = 1, .experts = {.normalizes = true}},
    .settings =
        (const qd_setting_row[]){QD_ATTENTION_BIAS_ROWS, {.key = "swiglu_limit", .setting = CLAMP}, {0}},
    .adapt = adapt,
};

// clang-format off
const qd_family qd_family_gpt_oss = {
    .model_type = "gpt_oss",
    .model_class = "GptOssForCausalLM",
    .base_class = "GptOssModel",
    .weights = {weights},
    .values = {[QD_HAS_EXPERTS] = true, [QD_HAS_EXPERT_BIASES] = true, [QD_HAS_QKV_BIASES] = true,
               [QD_HAS_OUTPUT_BIAS] = true, [QD_WINDOW_PERIOD] = WINDOW_PERIOD, [CLAMP] = 7},
    .hf = &hf,
    .megatron = &megatron,
    .decoder = &decoder,
    .gguf = &gpt_oss,
    .defaults = QD_JSON({"max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 64,
                         "sliding_window": 128, "rms_norm_eps": 1e-5, "num_experts_per_tok": 4,
                         "rope_theta": 150000,
                         "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
                                             "original_max_position_embeddings": 4096}}),
    .fixed = QD_JSON({"use_sliding_window": true, "max_window_layers": 0}),
    .demands = QD_JSON({"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "attention_bias": true}),
    .limits = "llama.cpp rounds the ends of YaRN's ramp, and the difference grows with the text",
};
// clang-format on
