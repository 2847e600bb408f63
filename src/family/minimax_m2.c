/* MiniMax-M2 norms the queries and keys of all heads together, turns half of each head, and chooses experts
 * by a sigmoid plus a bias. */
#include "formula.h"

static const qd_weight weights[] = {
    {.role = QD_ROLE_Q_NORM, .shape = {QD_QUERIES}},
    {.role = QD_ROLE_K_NORM, .shape = {QD_KEYS}},
    {0},
};

// clang-format off
static const qd_tensor_row hf_tensors[] = {
    {.pattern = QD_HF_LAYER "block_sparse_moe.e_score_correction_bias", .role = QD_ROLE_CHOICE_BIAS,
     .is_bare = true},
    {.pattern = QD_HF_LAYER "mlp.e_score_correction_bias", .role = QD_ROLE_CHOICE_BIAS, .is_bare = true},
    {0},
};
// clang-format on

static const qd_setting_row hf_settings[] = {
    {.key = "rotary_dim", .setting = QD_ROTARY, .is_optional = true},
    {.key = "intermediate_size", .setting = QD_EXPERT_FFN},
    {0},
};

static const qd_setting_row gguf_settings[] = {
    {.key = "expert_gating_func", .setting = QD_GATING},
    {0},
};

static const qd_dialect mixtral_hf = {.base = &qd_standard_hf, .tensors = qd_mixtral_tensors};
static const qd_dialect hf = {.base = &mixtral_hf, .tensors = hf_tensors, .settings = hf_settings};
static const qd_dialect gguf = {.base = &qd_standard_gguf, .settings = gguf_settings};

/* A partial_rotary_factor wins over the older rotary_dim. */
static qd_status derive(qd_settings *settings) {
    json_object *rope = qd_json_get(settings->config, "rope_parameters", json_type_object);
    if (qd_setting(rope, "partial_rotary_factor", qd_setting(settings->config, "partial_rotary_factor", 0)) !=
        0)
        settings->values[QD_ROTARY] = 0;
    return QD_OK;
}

static const qd_architecture minimax_m2 = {
    .name = "minimax-m2", .dialect = &gguf, .activations = qd_silu, .logits_from = QD_HEAD_ONLY};

// clang-format off
const qd_family qd_family_minimax_m2 = {
    .model_type = "minimax_m2",
    .model_class = "MiniMaxM2ForCausalLM",
    .base_class = "MiniMaxM2Model",
    .is_released_with_code = true,
    .weights = {weights},
    .values = {[QD_HAS_EXPERTS] = true, [QD_HAS_CHOICE_BIAS] = true, [QD_TURNS_PART] = true,
               [QD_GATING] = QD_SIGMOID},
    .hf = &hf,
    .derive = derive,
    .decoder = &qd_mixture_decoder,
    .gguf = &minimax_m2,
    .defaults = QD_JSON({"max_position_embeddings": 196608, "num_key_value_heads": 8, "head_dim": 128,
                         "num_experts_per_tok": 8, "rope_theta": 5e6}),
    .fixed = QD_JSON({"use_sliding_window": false}),
    .demands = QD_JSON({"scoring_func": "sigmoid", "use_routing_bias": true, "use_qk_norm": true,
                        "qk_norm_type": "per_layer"}),
};
// clang-format on
