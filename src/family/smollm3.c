/* SmolLM3 is a Llama in which every fourth layer has no rope. Only those layers can slide by default. */
#include "formula.h"

#include <math.h>
#include <string.h>

enum { HAS_ROPE = QD_OWN_FLAG };
enum { ROPE_PERIOD = 4 };

/* Despite its name, no_rope_layers has a 1 for each layer with a rope. */
static void describe_layer(qd_settings *layer, uint32_t index) {
    json_object *ropes = qd_json_get(layer->config, "no_rope_layers", json_type_array);
    bool has_rope =
        ropes ? json_object_get_boolean(json_object_array_get_idx(ropes, index))
              : fmod(index + 1, qd_setting(layer->config, "no_rope_layer_interval", ROPE_PERIOD)) != 0;
    const char *type = qd_layer_word(layer, "layer_types", index);
    layer->values[HAS_ROPE] = has_rope;
    layer->values[QD_SLIDES] =
        *type ? strcmp(type, "sliding_attention") == 0 : qd_has(layer, QD_SLIDES) && !has_rope;
}

static const char *find_misfit(const qd_settings *settings) {
    if (qd_has_period(settings, HAS_ROPE, ROPE_PERIOD)) return NULL;
    return "no_rope_layers or a no_rope_layer_interval other than every fourth layer";
}

static const qd_setting_row gguf_settings[] = {
    {.key = "attention.rope_pattern", .setting = HAS_ROPE, .is_per_layer = true},
    {0},
};

static const qd_dialect gguf = {.base = &qd_llama_gguf, .settings = gguf_settings};

static const qd_architecture smollm3 = {
    .name = "smollm3",
    .dialect = &gguf,
    .activations = qd_silu,
    .find_misfit = find_misfit,
};

static qd_status adapt(const qd_settings *layer, uint32_t index, qd_formula *formula) {
    (void)index;
    if (!qd_has(layer, HAS_ROPE)) formula->attention.rotary.n_turned = 0;
    return QD_OK;
}

static const qd_setting_row biases[] = {
    QD_ATTENTION_BIAS_ROWS,
    {.key = "mlp_bias", .setting = QD_HAS_FFN_BIASES},
    {0},
};

static const qd_decoder decoder = {.settings = biases, .adapt = adapt};

// clang-format off
const qd_family qd_family_smollm3 = {
    .model_type = "smollm3",
    .model_class = "SmolLM3ForCausalLM",
    .base_class = "SmolLM3Model",
    .hf = &qd_standard_hf,
    .decoder = &decoder,
    .gguf = &smollm3,
    .defaults = QD_JSON({"num_key_value_heads": 4, "rope_theta": 2e6, "sliding_window": null,
                         "tie_word_embeddings": true}),
    .fixed = QD_JSON({"max_window_layers": 0}),
    .describe_layer = describe_layer,
    .demands = QD_JSON({"attention_bias": false, "mlp_bias": false}),
};
// clang-format on
