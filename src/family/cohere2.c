/* Command R7B and Command A. Attention and the FFN read one layer norm, side by side. Three of four layers
 * slide, and only those have a rope, which turns adjacent rows as llama.cpp's does. */
#include "formula.h"

enum { LOGIT_SCALE = QD_OWN_REAL };
enum { WINDOW_PERIOD = 4 };

static const qd_weight weights[] = {{.role = QD_ROLE_FFN_NORM}, {0}};

static const qd_setting_row hf_settings[] = {
    {.key = "sliding_window", .setting = QD_WINDOW},
    {.key = "sliding_window_pattern", .setting = QD_WINDOW_PERIOD},
    {.key = "layer_norm_eps", .setting = QD_NORM_EPSILON},
    {.key = "logit_scale", .setting = LOGIT_SCALE},
    {0},
};

static const qd_setting_row gguf_settings[] = {
    {.key = "attention.sliding_window", .setting = QD_WINDOW},
    {.key = "attention.sliding_window_pattern", .setting = QD_WINDOW_PERIOD},
    {.key = "attention.layer_norm_rms_epsilon"},
    {.key = "attention.layer_norm_epsilon", .setting = QD_NORM_EPSILON},
    {.key = "logit_scale", .setting = LOGIT_SCALE},
    {0},
};

static const qd_dialect hf = {.base = &qd_standard_hf, .settings = hf_settings};
static const qd_dialect gguf = {.base = &qd_standard_gguf, .settings = gguf_settings};

static const char *find_misfit(const qd_settings *settings) {
    return qd_has(settings, QD_WINDOW) ? NULL : "layer_types without sliding_attention";
}

static const qd_architecture cohere2 = {
    .name = "cohere2",
    .dialect = &gguf,
    .activations = qd_silu,
    .window_period = WINDOW_PERIOD,
    .windows = QD_PERIODIC_WINDOWS,
    .needs_square_queries = true,
    .logits_from = QD_EMBEDDING_ONLY,
    .find_misfit = find_misfit,
};

static qd_status adapt(const qd_settings *layer, uint32_t index, qd_formula *formula) {
    (void)index;
    if (!qd_has(layer, QD_SLIDES)) formula->attention.rotary.n_turned = 0;
    formula->logit_scale = layer->values[LOGIT_SCALE];
    return QD_OK;
}

static const qd_decoder decoder = {
    .formula = {.has_layer_norms = true,
                .is_parallel = true,
                .attention = {.rotary = {.pairs_neighbours = true}}},
    .settings = qd_attention_biases,
    .adapt = adapt,
};

// clang-format off
const qd_family qd_family_cohere2 = {
    .model_type = "cohere2",
    .model_class = "Cohere2ForCausalLM",
    .base_class = "Cohere2Model",
    .weights = {weights},
    .values = {[QD_WINDOW_PERIOD] = WINDOW_PERIOD},
    .hf = &hf,
    .decoder = &decoder,
    .gguf = &cohere2,
    .defaults = QD_JSON({"max_position_embeddings": 8192, "layer_norm_eps": 1e-5, "logit_scale": 0.0625,
                         "tie_word_embeddings": true}),
    .fixed = QD_JSON({"use_sliding_window": true, "max_window_layers": 0}),
    .derive = qd_derive_window_period,
    .demands = QD_JSON({"attention_bias": false}),
};
// clang-format on
