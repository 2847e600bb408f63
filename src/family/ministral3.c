/* Ministral 3 and Devstral 2 are Llamas whose queries grow with the logarithm of the position, counted in
 * YaRN's original contexts. */
#include "formula.h"

enum { QUERY_GROWTH = QD_OWN_REAL };

static const qd_setting_row hf_settings[] = {
    {.key = "rope_parameters.llama_4_scaling_beta", .setting = QUERY_GROWTH, .is_optional = true},
    {.key = "rope_scaling.llama_4_scaling_beta", .setting = QUERY_GROWTH, .is_optional = true},
    {0},
};

static const qd_setting_row gguf_settings[] = {
    {.key = "attention.temperature_scale", .setting = QUERY_GROWTH},
    {.key = "rope.scaling_beta", .setting = QUERY_GROWTH, .keeps_zero = true}, /* Ollama's key */
    {0},
};

static const qd_dialect hf = {.base = &qd_standard_hf, .settings = hf_settings};
static const qd_dialect gguf = {.base = &qd_llama_gguf, .settings = gguf_settings};

static const char *find_misfit(const qd_settings *settings) {
    bool is_counted = !qd_has(settings, QUERY_GROWTH) || settings->rope.type == QD_ROPE_YARN;
    return is_counted ? NULL : "llama_4_scaling_beta without YaRN";
}

/* All of the rope goes under the older key. transformers needs the growth and its unit even where there is
 * none. */
static qd_status recall(qd_settings *settings, const json_object *entries) {
    double context =
        qd_json_get_number(entries, "rope.scaling.original_context_length", settings->values[QD_CONTEXT]);
    QD_TRY(qd_suggest(settings, "rope_parameters", "null"));
    QD_TRY(qd_suggest(settings, "rope_scaling.original_max_position_embeddings", "%.0f", context));
    return qd_has(settings, QUERY_GROWTH) ? QD_OK
                                          : qd_suggest(settings, "rope_scaling.llama_4_scaling_beta", "0.0");
}

static const qd_architecture mistral3 = {
    .name = "mistral3",
    .dialect = &gguf,
    .activations = qd_silu,
    .takes_yarn_betas = true,
    .log_multiplier = QD_IS_MSCALE_ALL_DIM,
    .find_misfit = find_misfit,
};

static qd_status adapt(const qd_settings *layer, uint32_t index, qd_formula *formula) {
    (void)index;
    formula->attention.temperature.scale = layer->values[QUERY_GROWTH];
    formula->attention.temperature.length = layer->rope.original_context;
    return find_misfit(layer) ? qd_refuse_setting(find_misfit(layer)) : QD_OK;
}

static const qd_decoder decoder = {.adapt = adapt};

// clang-format off
const qd_family qd_family_ministral3 = {
    .model_type = "ministral3",
    .wrappers = QD_WORDS("mistral3"),
    .model_class = "Ministral3ForCausalLM",
    .base_class = "Ministral3Model",
    .hf = &hf,
    .decoder = &decoder,
    .gguf = &mistral3,
    .recall = recall,
    .defaults = QD_JSON({"max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128,
                         "rms_norm_eps": 1e-5, "sliding_window": null,
                         "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16,
                                             "original_max_position_embeddings": 16384, "mscale": 1,
                                             "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}}),
    .fixed = QD_JSON({"use_sliding_window": true, "max_window_layers": 0, "layer_types": null}),
};
// clang-format on
