/* Granite and its mixture are Llamas with four constant factors. */
#include "formula.h"

enum { SCORE_SCALE = QD_OWN_REAL, EMBEDDING_SCALE, RESIDUAL_SCALE, LOGIT_DIVISOR };

#define MIXTURE QD_HF_LAYER "block_sparse_moe."

// clang-format off
static const qd_tensor_row mixture_tensors[] = {
    {.pattern = MIXTURE "router.layer", .role = QD_ROLE_ROUTER},
    {.pattern = MIXTURE "input_linear", .role = QD_ROLE_EXPERT_GATE, .with = {QD_ROLE_EXPERT_UP},
     .is_stacked = true},
    {.pattern = MIXTURE "output_linear", .role = QD_ROLE_EXPERT_DOWN, .is_stacked = true},
    /* As transformers holds them in memory, and once they are split. */
    {.pattern = MIXTURE "router", .role = QD_ROLE_ROUTER},
    {.pattern = MIXTURE "experts.gate_up_proj", .role = QD_ROLE_EXPERT_GATE, .with = {QD_ROLE_EXPERT_UP},
     .is_stacked = true, .is_bare = true},
    {.pattern = MIXTURE "experts.down_proj", .role = QD_ROLE_EXPERT_DOWN, .is_stacked = true, .is_bare = true},
    {.pattern = MIXTURE "experts.{E}.gate_proj", .role = QD_ROLE_EXPERT_GATE},
    {.pattern = MIXTURE "experts.{E}.up_proj", .role = QD_ROLE_EXPERT_UP},
    {.pattern = MIXTURE "experts.{E}.down_proj", .role = QD_ROLE_EXPERT_DOWN},
    {0},
};
// clang-format on

static const qd_setting_row hf_settings[] = {
    {.key = "attention_multiplier", .setting = SCORE_SCALE},
    {.key = "embedding_multiplier", .setting = EMBEDDING_SCALE},
    {.key = "residual_multiplier", .setting = RESIDUAL_SCALE},
    {.key = "logits_scaling", .setting = LOGIT_DIVISOR},
    {0},
};

static const qd_setting_row mixture_settings[] = {
    {.key = "num_local_experts", .setting = QD_N_EXPERTS},
    {0},
};

static const qd_setting_row gguf_settings[] = {
    {.key = "attention.scale", .setting = SCORE_SCALE},
    {.key = "embedding_scale", .setting = EMBEDDING_SCALE},
    {.key = "residual_scale", .setting = RESIDUAL_SCALE},
    {.key = "logit_scale", .setting = LOGIT_DIVISOR},
    {0},
};

static const qd_dialect hf = {.base = &qd_llama_hf, .settings = hf_settings};
static const qd_dialect mixture_hf = {.base = &hf, .tensors = mixture_tensors, .settings = mixture_settings};
static const qd_dialect gguf = {.base = &qd_llama_gguf, .settings = gguf_settings};

static const qd_architecture granite = {
    .name = "granite",
    .dialect = &gguf,
    .activations = qd_silu,
    .takes_rope_factors = true,
};

static const qd_architecture granitemoe = {
    .name = "granitemoe",
    .dialect = &gguf,
    .activations = qd_silu,
    .takes_rope_factors = true,
};

static qd_status adapt(const qd_settings *layer, uint32_t index, qd_formula *formula) {
    (void)index;
    formula->attention.score_scale = layer->values[SCORE_SCALE];
    formula->embedding_scale = layer->values[EMBEDDING_SCALE];
    formula->residual_scale = layer->values[RESIDUAL_SCALE];
    formula->logit_scale = 1 / layer->values[LOGIT_DIVISOR];
    return QD_OK;
}

static const qd_decoder decoder = {.formula = {.experts = {.normalizes = true}}, .adapt = adapt};

// clang-format off
static const char defaults[] = QD_JSON({
    "max_position_embeddings": 2048, "attention_multiplier": 1, "embedding_multiplier": 1,
    "residual_multiplier": 1, "logits_scaling": 1, "num_local_experts": 8, "num_experts_per_tok": 2});

const qd_family qd_family_granite = {
    .model_type = "granite",
    .model_class = "GraniteForCausalLM",
    .base_class = "GraniteModel",
    .hf = &hf,
    .decoder = &decoder,
    .gguf = &granite,
    .defaults = defaults,
    .fixed = QD_JSON({"use_sliding_window": false, "layer_types": null}),
};

const qd_family qd_family_granitemoe = {
    .model_type = "granitemoe",
    .model_class = "GraniteMoeForCausalLM",
    .base_class = "GraniteMoeModel",
    .values = {[QD_HAS_EXPERTS] = true},
    .hf = &mixture_hf,
    .decoder = &decoder,
    .gguf = &granitemoe,
    .defaults = defaults,
    .fixed = QD_JSON({"use_sliding_window": false, "layer_types": null, "moe_intermediate_size": null}),
};
// clang-format on
