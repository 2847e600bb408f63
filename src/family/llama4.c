/* Llama 4 has experts, and one shared expert, in the last of each few layers. Three layers in four have a
 * rope and attend within chunks of the text. The fourth sees all, and scales its queries up with their
 * position. Its rope already turns neighbouring rows, as llama.cpp's does. */
#include "formula.h"

#include <math.h>
#include <string.h>

enum { EXPERT_PERIOD = QD_OWN_COUNT };
enum { NORMS_QK = QD_OWN_FLAG, HAS_ROPE };

/* GGUF has no keys for these. */
enum { ROPE_PERIOD = 4, CHUNK = 8192, EXPERTS_OF_MAVERICK = 128 };
#define QUERY_SCALE 0.1

#define FFN QD_HF_LAYER "feed_forward."

// clang-format off
static const qd_tensor_row hf_tensors[] = {
    {.pattern = FFN "gate_proj", .role = QD_ROLE_GATE},
    {.pattern = FFN "up_proj", .role = QD_ROLE_UP},
    {.pattern = FFN "down_proj", .role = QD_ROLE_DOWN},
    {.pattern = FFN "router", .role = QD_ROLE_ROUTER},
    {.pattern = FFN "shared_expert.gate_proj", .role = QD_ROLE_SHARED_GATE},
    {.pattern = FFN "shared_expert.up_proj", .role = QD_ROLE_SHARED_UP},
    {.pattern = FFN "shared_expert.down_proj", .role = QD_ROLE_SHARED_DOWN},
    {.pattern = FFN "experts.gate_up_proj", .role = QD_ROLE_EXPERT_GATE, .with = {QD_ROLE_EXPERT_UP},
     .form = &qd_transposed, .is_stacked = true, .is_bare = true},
    {.pattern = FFN "experts.down_proj", .role = QD_ROLE_EXPERT_DOWN, .form = &qd_transposed,
     .is_stacked = true, .is_bare = true},
    /* As in quantized releases. */
    {.pattern = FFN "experts.{E}.gate_proj", .role = QD_ROLE_EXPERT_GATE},
    {.pattern = FFN "experts.{E}.up_proj", .role = QD_ROLE_EXPERT_UP},
    {.pattern = FFN "experts.{E}.down_proj", .role = QD_ROLE_EXPERT_DOWN},
    {0},
};
// clang-format on

static const qd_setting_row hf_settings[] = {
    {.key = "intermediate_size_mlp", .setting = QD_FFN},
    {.key = "intermediate_size", .setting = QD_EXPERT_FFN},
    {.key = "intermediate_size", .setting = QD_SHARED_FFN},
    {.key = "interleave_moe_layer_step", .setting = EXPERT_PERIOD},
    {.key = "use_qk_norm", .setting = NORMS_QK},
    {0},
};

static const qd_setting_row gguf_settings[] = {
    {.key = "interleave_moe_layer_step", .setting = EXPERT_PERIOD},
    {.key = "use_qk_norm", .setting = NORMS_QK},
    {.key = "attention.rope_pattern", .setting = HAS_ROPE, .is_per_layer = true},
    {0},
};

static const qd_dialect hf = {.base = &qd_standard_hf, .tensors = hf_tensors, .settings = hf_settings};
static const qd_dialect gguf = {.base = &qd_standard_gguf, .settings = gguf_settings};

static bool ends_period(uint32_t index, double period) {
    return fmod(index + 1, period) == 0;
}

/* Despite its name, no_rope_layers has a 1 for each layer with a rope. */
static void describe_layer(qd_settings *layer, uint32_t index) {
    json_object *ropes = qd_json_get(layer->config, "no_rope_layers", json_type_array);
    layer->values[HAS_ROPE] =
        qd_json_length(ropes)
            ? json_object_get_boolean(json_object_array_get_idx(ropes, index))
            : !ends_period(index, qd_setting(layer->config, "no_rope_layer_interval", ROPE_PERIOD));
    layer->values[QD_IS_ROUTED] = qd_json_get(layer->config, "moe_layers", json_type_array)
                                      ? qd_lists_layer(layer->config, "moe_layers", index)
                                      : ends_period(index, layer->values[EXPERT_PERIOD]);
    layer->values[QD_IS_DENSE] = !qd_has(layer, QD_IS_ROUTED);
}

static qd_status recall(qd_settings *settings, const json_object *entries) {
    (void)entries;
    settings->values[NORMS_QK] = settings->values[QD_N_EXPERTS] != EXPERTS_OF_MAVERICK;
    return QD_OK;
}

static const char *find_misfit(const qd_settings *settings) {
    if (!qd_has_period(settings, HAS_ROPE, ROPE_PERIOD))
        return "no_rope_layers, or a no_rope_layer_interval, other than every fourth layer";
    if (!qd_has_period(settings, QD_IS_DENSE, qd_count_of(settings, EXPERT_PERIOD)))
        return "moe_layers other than those of interleave_moe_layer_step";
    if (qd_has(settings, NORMS_QK) == (settings->values[QD_N_EXPERTS] == EXPERTS_OF_MAVERICK))
        return "this use_qk_norm: it norms queries and keys unless there are 128 experts";
    return NULL;
}

static bool has_usual_chunks(const qd_settings *settings) {
    for (uint32_t i = 0; i < qd_count_of(settings, QD_N_LAYERS); i++) {
        const char *type = qd_layer_word(settings, "layer_types", i);
        if (*type && (strcmp(type, "chunked_attention") == 0) == ends_period(i, ROPE_PERIOD)) return false;
    }
    return true;
}

/* Chunks change nothing within the first, and the queries' scale nothing before its first step. */
static const char *find_shorter_context(const qd_settings *settings, double *context) {
    const json_object *config = settings->config;
    double chunk = qd_setting(config, "attention_chunk_size", INFINITY);
    double step = qd_setting(config, "floor_scale", CHUNK), end = INFINITY;
    if (chunk != CHUNK || !has_usual_chunks(settings)) end = fmin(chunk, CHUNK);
    bool scales_alike = json_object_get_boolean(json_object_object_get(config, "attn_temperature_tuning")) &&
                        step == CHUNK && qd_setting(config, "attn_scale", QUERY_SCALE) == QUERY_SCALE;
    if (!scales_alike) end = fmin(end, fmin(step, CHUNK) - 1);
    if (end >= *context) return NULL;
    *context = fmax(1, floor(end));
    return scales_alike ? "key for attention_chunk_size or layer_types"
                        : "key for attn_temperature_tuning, floor_scale or attn_scale";
}

static const qd_architecture llama4 = {
    .name = "llama4",
    .dialect = &gguf,
    .activations = qd_silu,
    .takes_rope_factors = true,
    .has_dense_layers_anywhere = true,
    .find_misfit = find_misfit,
    .find_shorter_context = find_shorter_context,
};

static qd_status read_chunk(const qd_settings *layer, uint32_t index, qd_attention_formula *attention) {
    const char *type = qd_layer_word(layer, "layer_types", index);
    bool is_chunked = *type ? strcmp(type, "chunked_attention") == 0 : qd_has(layer, HAS_ROPE);
    double chunk = 0;
    if (is_chunked && json_object_object_get(layer->config, "attention_chunk_size"))
        QD_TRY(qd_read_count(layer->config, "attention_chunk_size", &chunk));
    attention->chunk = (uint64_t)chunk;
    return QD_OK;
}

static qd_status read_temperature(const json_object *config, qd_attention_formula *attention) {
    if (!json_object_get_boolean(json_object_object_get(config, "attn_temperature_tuning"))) return QD_OK;
    attention->temperature.offset = 1;
    attention->temperature.length = CHUNK;
    attention->temperature.scale = qd_setting(config, "attn_scale", QUERY_SCALE);
    if (!isfinite(attention->temperature.scale)) return qd_fail("attn_scale is not a number; mend it");
    return qd_read_positive(config, "floor_scale", &attention->temperature.length);
}

static qd_status adapt(const qd_settings *layer, uint32_t index, qd_formula *formula) {
    qd_attention_formula *attention = &formula->attention;
    QD_TRY(read_chunk(layer, index, attention));
    attention->norms_turned = qd_has(layer, HAS_ROPE) && qd_has(layer, NORMS_QK);
    if (qd_has(layer, HAS_ROPE)) return QD_OK;
    attention->rotary.n_turned = 0;
    return read_temperature(layer->config, attention);
}

static const qd_decoder decoder = {
    .formula = {.attention = {.rotary = {.pairs_neighbours = true}}, .experts = {.weighs_inputs = true}},
    .settings = qd_attention_biases,
    .adapt = adapt,
};

// clang-format off
const qd_family qd_family_llama4 = {
    .model_type = "llama4_text",
    .wrappers = QD_WORDS("llama4"),
    .model_class = "Llama4ForCausalLM",
    .base_class = "Llama4TextModel",
    .values = {[QD_HAS_EXPERTS] = true, [QD_GATING] = QD_SIGMOID},
    .hf = &hf,
    .layer_types = QD_WORDS("chunked_attention"),
    .describe_layer = describe_layer,
    .recall = recall,
    .decoder = &decoder,
    .gguf = &llama4,
    .defaults = QD_JSON({"max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 128,
                         "intermediate_size_mlp": 16384, "rms_norm_eps": 1e-5, "rope_theta": 5e5,
                         "num_experts_per_tok": 1, "interleave_moe_layer_step": 1, "use_qk_norm": true,
                         "attention_chunk_size": 8192, "attn_temperature_tuning": true}),
    .fixed = QD_JSON({"use_sliding_window": false}),
    .demands = QD_JSON({"attention_bias": false, "is_causal": true}),
    .limits = "use_qk_norm must be false with 128 experts, and true otherwise; other chunks or attention "
              "temperatures than the released ones shorten the context",
};
// clang-format on
