/* GPT-NeoX, which Pythia is, turns a part of each head. Its attention and FFN may run side by side. */
#include "gpt_like.h"

#include <math.h>

enum { IS_PARALLEL = QD_OWN_FLAG };

#define LAYER "gpt_neox.layers.{L}."

static const qd_tensor_row hf_tensors[] = {
    {.pattern = "gpt_neox.embed_in", .role = QD_ROLE_EMBEDDING},
    {.pattern = "gpt_neox.final_layer_norm", .role = QD_ROLE_FINAL_NORM},
    {.pattern = "embed_out", .role = QD_ROLE_HEAD},
    {.pattern = LAYER "input_layernorm", .role = QD_ROLE_ATTENTION_NORM},
    {.pattern = LAYER "attention.query_key_value", .role = QD_ROLE_QKV, .form = &qd_grouped_by_key_head},
    {.pattern = LAYER "attention.dense", .role = QD_ROLE_ATTENTION_OUTPUT},
    {.pattern = LAYER "post_attention_layernorm", .role = QD_ROLE_FFN_NORM},
    {.pattern = LAYER "mlp.dense_h_to_4h", .role = QD_ROLE_UP},
    {.pattern = LAYER "mlp.dense_4h_to_h", .role = QD_ROLE_DOWN},
    {0},
};

/* The same in both dialects. */
static const qd_setting_row own_settings[] = {
    {.key = "use_parallel_residual", .setting = IS_PARALLEL},
    {0},
};

static const qd_dialect hf = {.base = &qd_gpt_like_hf,
                              .prefixes = QD_WORDS("gpt_neox."),
                              .tensors = hf_tensors,
                              .settings = own_settings};
static const qd_dialect gguf = {.base = &qd_gpt_like_gguf, .settings = own_settings};

static qd_status respell(json_object *config, const char *own_key, const char *usual_key) {
    double value = 0;
    QD_TRY(qd_read_positive(config, own_key, &value));
    json_object *number = json_object_new_double(value);
    if (number && json_object_object_add(config, usual_key, number) == 0) return QD_OK;
    json_object_put(number);
    return qd_fail_memory();
}

/* Outside rope_parameters, transformers reads only the family's own keys for the rope. */
static qd_status derive(qd_settings *settings) {
    QD_TRY(respell(settings->config, "rotary_emb_base", "rope_theta"));
    QD_TRY(respell(settings->config, "rotary_pct", "partial_rotary_factor"));
    return qd_derive_gpt_like(settings);
}

static qd_status recall(qd_settings *settings, const json_object *entries) {
    double theta = qd_json_get_number(entries, "rope.freq_base", 1e4);
    double n_turned = settings->values[qd_has(settings, QD_ROTARY) ? QD_ROTARY : QD_HEAD_DIM];
    double share = n_turned / settings->values[QD_HEAD_DIM];
    /* transformers rounds the product down. */
    if (share * settings->values[QD_HEAD_DIM] < n_turned) share = nextafter(share, 1);
    QD_TRY(qd_suggest(settings, "rotary_emb_base", "%s", qd_float_figure(theta).text));
    return qd_suggest(settings, "rotary_pct", share == 1 ? "%.1f" : "%.17g", share);
}

static const qd_architecture gptneox = {
    .name = "gptneox", .dialect = &gguf, .activations = qd_any_gelu, .logits_from = QD_HEAD_ONLY};

static qd_status adapt(const qd_settings *layer, uint32_t index, qd_formula *formula) {
    (void)index;
    formula->is_parallel = qd_has(layer, IS_PARALLEL);
    return QD_OK;
}

static const qd_decoder decoder = {
    .formula = {QD_GPT_LIKE_FORMULA, .activation = QD_GELU}, .settings = qd_attention_biases, .adapt = adapt};

// clang-format off
const qd_family qd_family_gpt_neox = {
    .model_type = "gpt_neox",
    .model_class = "GPTNeoXForCausalLM",
    .base_class = "GPTNeoXModel",
    .weights = {qd_gpt_like_weights},
    .values = {[QD_TURNS_PART] = true, [QD_HAS_NORM_BIASES] = true, [QD_HAS_QKV_BIASES] = true,
               [QD_HAS_OUTPUT_BIAS] = true, [QD_HAS_FFN_BIASES] = true},
    .hf = &hf,
    .derive = derive,
    .recall = recall,
    .decoder = &decoder,
    .gguf = &gptneox,
    .defaults = QD_JSON({"max_position_embeddings": 2048, "layer_norm_eps": 1e-5, "use_parallel_residual": true,
                         "rotary_emb_base": 1e4, "rotary_pct": 0.25}),
    .demands = QD_JSON({"attention_bias": true}),
    .limits = QD_GELU_LIMIT,
};
// clang-format on
