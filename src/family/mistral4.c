/* Mistral Small 4: DeepSeek's layers with a softmax router, and with queries that grow with their position.
 */
#include "latent.h"

enum { TEMPERATURE_LENGTH = QD_OWN_COUNT, TEMPERATURE_SCALE = QD_OWN_REAL };

// clang-format off
/* transformers loads its experts only as they are in memory. */
static const qd_tensor_row hf_tensors[] = {
    {.pattern = QD_HF_LAYER "mlp.experts.gate_up_proj", .role = QD_ROLE_EXPERT_GATE, .with = {QD_ROLE_EXPERT_UP},
     .is_stacked = true, .is_bare = true},
    {.pattern = QD_HF_LAYER "mlp.experts.down_proj", .role = QD_ROLE_EXPERT_DOWN, .is_stacked = true,
     .is_bare = true},
    {0},
};

static const qd_setting_row hf_settings[] = {
    {.key = "rope_parameters.original_max_position_embeddings", .setting = TEMPERATURE_LENGTH},
    {.key = "rope_scaling.original_max_position_embeddings", .setting = TEMPERATURE_LENGTH},
    {.key = "rope_parameters.llama_4_scaling_beta", .setting = TEMPERATURE_SCALE, .is_optional = true},
    {.key = "rope_scaling.llama_4_scaling_beta", .setting = TEMPERATURE_SCALE, .is_optional = true},
    {0},
};

static const qd_tensor_row gguf_tensors[] = {
    {.pattern = QD_GGUF_LAYER "ffn_gate_up_exps", .role = QD_ROLE_EXPERT_GATE, .with = {QD_ROLE_EXPERT_UP},
     .is_stacked = true},
    {0},
};

static const qd_setting_row gguf_settings[] = {
    {.key = "attention.temperature_length", .setting = TEMPERATURE_LENGTH},
    {.key = "attention.temperature_scale", .setting = TEMPERATURE_SCALE},
    {0},
};

static const qd_dialect hf = {.base = &qd_latent_hf, .tensors = hf_tensors, .settings = hf_settings};
static const qd_dialect gguf = {.base = &qd_latent_gguf, .tensors = gguf_tensors, .settings = gguf_settings};

/* All goes into rope_scaling. */
static qd_status recall(qd_settings *settings, const json_object *entries) {
    QD_TRY(qd_suggest(settings, "rope_parameters", "null"));
    QD_TRY(qd_suggest(settings, "rope_scaling.llama_4_scaling_beta", "%s",
                      qd_float_figure(settings->values[TEMPERATURE_SCALE]).text));
    return qd_recall_latent(settings, entries);
}

static const qd_architecture mistral4 = {
    .name = "mistral4",
    .dialect = &gguf,
    .activations = qd_silu,
    .log_multiplier = QD_DIVIDES_YARN_SCALE,
    .find_misfit = qd_find_deepseek2_misfit,
};

static qd_status adapt(const qd_settings *layer, uint32_t index, qd_formula *formula) {
    formula->attention.temperature.scale = layer->values[TEMPERATURE_SCALE];
    formula->attention.temperature.length = layer->values[TEMPERATURE_LENGTH];
    return qd_adapt_latent(layer, index, formula);
}

static const qd_decoder decoder = {.adapt = adapt};

const qd_family qd_family_mistral4 = {
    .model_type = "mistral4",
    .model_class = "Mistral4ForCausalLM",
    .base_class = "Mistral4Model",
    .weights = {qd_latent_weights},
    .hf = &hf,
    .values = {[QD_HAS_EXPERTS] = true, [QD_GATING] = QD_SOFTMAX, [QD_TURNS_PART] = true},
    .defaults = QD_JSON({
        "max_position_embeddings": 1048576, "q_lora_rank": 1024, "kv_lora_rank": 256, "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 64, "v_head_dim": 128, "n_shared_experts": 1, "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.0, "norm_topk_prob": true}),
    .derive = qd_derive_latent,
    .recall = recall,
    .decoder = &decoder,
    .gguf = &mistral4,
    .demands = QD_JSON({"attention_bias": false}),
};
// clang-format on
