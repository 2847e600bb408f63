/* The OLMo models have a norm over all heads' queries, and one over their keys. OLMo 2 has its other norms
 * after attention and the FFN, not before. Olmo 3 is an OLMo 2 in which three of four layers slide, with a
 * rope that is never scaled. */
#include "formula.h"

enum { CLIP = QD_OWN_REAL };
enum { WINDOW_PERIOD = 4 };

static const qd_weight whole_norms[] = {
    {.role = QD_ROLE_Q_NORM, .shape = {QD_QUERIES}},
    {.role = QD_ROLE_K_NORM, .shape = {QD_KEYS}},
    {0},
};

static const qd_weight no_first_norms[] = {{.role = QD_ROLE_ATTENTION_NORM}, {.role = QD_ROLE_FFN_NORM}, {0}};

static const qd_tensor_row hf_tensors[] = {
    {.pattern = QD_HF_LAYER "post_attention_layernorm", .role = QD_ROLE_POST_ATTENTION_NORM},
    {.pattern = QD_HF_LAYER "post_feedforward_layernorm", .role = QD_ROLE_POST_FFN_NORM},
    {0},
};

static const qd_setting_row olmo3_settings[] = {
    {.key = "sliding_window", .setting = QD_WINDOW},
    {.key = "rope_theta", .setting = QD_SLIDING_THETA},
    {.key = "rope_parameters.sliding_attention.rope_theta", .setting = QD_SLIDING_THETA},
    {0},
};

static const qd_setting_row gguf_settings[] = {
    {.key = "attention.sliding_window", .setting = QD_WINDOW},
    {.key = "attention.sliding_window_pattern", .setting = QD_SLIDES, .is_per_layer = true},
    {.key = "rope.freq_base_swa", .setting = QD_SLIDING_THETA},
    {0},
};

static const qd_dialect olmo2_hf = {.base = &qd_standard_hf, .tensors = hf_tensors};
static const qd_dialect olmo3_hf = {.base = &olmo2_hf, .settings = olmo3_settings};
static const qd_dialect olmo3_gguf = {.base = &qd_standard_gguf, .settings = gguf_settings};

/* Older builds of llama.cpp skip the list of sliding layers. All read their theta, and then take the others'.
 */
static const char *find_olmo3_misfit(const qd_settings *settings) {
    if (!qd_has_period(settings, QD_SLIDES, WINDOW_PERIOD))
        return "layer_types other than the family's usual ones";
    if (settings->values[QD_SLIDING_THETA] == settings->rope.theta) return NULL;
    return "a rope_theta that differs between the types of layer";
}

static const char *find_olmoe_misfit(const qd_settings *settings) {
    if (settings->values[QD_N_KEY_HEADS] == settings->values[QD_N_HEADS]) return NULL;
    return "a num_key_value_heads other than num_attention_heads";
}

static const qd_architecture olmo2 = {
    .name = "olmo2",
    .dialect = &qd_standard_gguf,
    .activations = qd_silu,
    .needs_square_queries = true,
    .logits_from = QD_HEAD_ONLY,
};

static const qd_architecture olmo2_with_windows = {
    .name = "olmo2",
    .dialect = &olmo3_gguf,
    .activations = qd_silu,
    .window_period = WINDOW_PERIOD,
    .windows = QD_LISTED_WINDOWS,
    .needs_square_queries = true,
    .logits_from = QD_HEAD_ONLY,
    .find_misfit = find_olmo3_misfit,
};

static const qd_architecture olmoe = {
    .name = "olmoe",
    .dialect = &qd_standard_gguf,
    .activations = qd_silu,
    .needs_square_queries = true,
    .logits_from = QD_HEAD_ONLY,
    .find_misfit = find_olmoe_misfit,
};

static const qd_setting_row olmoe_settings[] = {
    QD_ATTENTION_BIAS_ROWS,
    QD_NORM_TOPK_ROW,
    {.key = "clip_qkv", .setting = CLIP, .is_optional = true},
    {0},
};

static qd_status adapt_olmoe(const qd_settings *layer, uint32_t index, qd_formula *formula) {
    (void)index;
    formula->attention.clip = layer->values[CLIP];
    return QD_OK;
}

static const qd_decoder olmoe_decoder = {.settings = olmoe_settings, .adapt = adapt_olmoe};

// clang-format off
const qd_family qd_family_olmo2 = {
    .model_type = "olmo2",
    .model_class = "Olmo2ForCausalLM",
    .base_class = "Olmo2Model",
    .weights = {whole_norms, no_first_norms},
    .values = {[QD_HAS_POST_NORMS] = true},
    .hf = &olmo2_hf,
    .decoder = &qd_biased_decoder,
    .gguf = &olmo2,
    .defaults = QD_JSON({"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}),
    .fixed = QD_JSON({"use_sliding_window": false, "layer_types": null}),
    .demands = QD_JSON({"attention_bias": false}),
};

const qd_family qd_family_olmo3 = {
    .model_type = "olmo3",
    .model_class = "Olmo3ForCausalLM",
    .base_class = "Olmo3Model",
    .weights = {whole_norms, no_first_norms},
    .values = {[QD_HAS_POST_NORMS] = true, [QD_HAS_TWO_ROPES] = true, [QD_WINDOW_PERIOD] = WINDOW_PERIOD},
    .hf = &olmo3_hf,
    .decoder = &qd_biased_decoder,
    .gguf = &olmo2_with_windows,
    .defaults = QD_JSON({"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "rope_theta": 5e5}),
    .fixed = QD_JSON({"use_sliding_window": true, "max_window_layers": 0}),
    .demands = QD_JSON({"attention_bias": false}),
};

const qd_family qd_family_olmoe = {
    .model_type = "olmoe",
    .model_class = "OlmoeForCausalLM",
    .base_class = "OlmoeModel",
    .weights = {whole_norms},
    .values = {[QD_HAS_EXPERTS] = true},
    .hf = &qd_standard_hf,
    .decoder = &olmoe_decoder,
    .gguf = &olmoe,
    .defaults = QD_JSON({"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "num_experts_per_tok": 8}),
    .fixed = QD_JSON({"use_sliding_window": false, "layer_types": null, "moe_intermediate_size": null}),
    .demands = QD_JSON({"attention_bias": false, "norm_topk_prob": false, "clip_qkv": null}),
};
// clang-format on
