/* Falcon runs attention and the FFN side by side. In 7B and Falcon2 they share one norm, and in 40B and 180B
 * each has its own. */
#include "gpt_like.h"

enum { N_NORMS = QD_OWN_COUNT };
enum { IS_NEW = QD_OWN_FLAG, IS_MULTI_QUERY, HAS_TWO_NORMS };

#define LAYER "transformer.h.{L}."

static const qd_weight weights[] = {
    {.role = QD_ROLE_FFN_NORM, .shape = {QD_HIDDEN}, .when = HAS_TWO_NORMS, .bias = QD_HAS_NORM_BIASES},
    {.role = QD_ROLE_FFN_NORM},
    {0},
};

static const qd_tensor_row hf_tensors[] = {
    {.pattern = "transformer.word_embeddings", .role = QD_ROLE_EMBEDDING},
    {.pattern = "transformer.ln_f", .role = QD_ROLE_FINAL_NORM},
    {.pattern = LAYER "ln_attn", .role = QD_ROLE_ATTENTION_NORM, .when = HAS_TWO_NORMS},
    {.pattern = LAYER "input_layernorm", .role = QD_ROLE_ATTENTION_NORM},
    {.pattern = LAYER "self_attention.query_key_value", .role = QD_ROLE_QKV, .form = &qd_grouped_by_key_head},
    {.pattern = LAYER "self_attention.dense", .role = QD_ROLE_ATTENTION_OUTPUT},
    {.pattern = LAYER "ln_mlp", .role = QD_ROLE_FFN_NORM},
    {.pattern = LAYER "mlp.dense_h_to_4h", .role = QD_ROLE_UP},
    {.pattern = LAYER "mlp.dense_4h_to_h", .role = QD_ROLE_DOWN},
    {0},
};

static const qd_setting_row hf_settings[] = {
    {.key = "num_kv_heads", .setting = QD_N_KEY_HEADS},
    {.key = "ffn_hidden_size", .setting = QD_FFN, .is_optional = true},
    {.key = "num_ln_in_parallel_attn", .setting = N_NORMS, .is_optional = true},
    {.key = "layer_norm_epsilon", .setting = QD_NORM_EPSILON},
    {.key = "new_decoder_architecture", .setting = IS_NEW},
    {.key = "multi_query", .setting = IS_MULTI_QUERY},
    {0},
};

/* llama.cpp's FFN always takes attn_norm. */
static const qd_tensor_row gguf_tensors[] = {
    {.pattern = QD_GGUF_LAYER "attn_norm_2", .role = QD_ROLE_ATTENTION_NORM, .when = HAS_TWO_NORMS},
    {.pattern = QD_GGUF_LAYER "attn_norm", .role = QD_ROLE_FFN_NORM, .when = HAS_TWO_NORMS},
    {0},
};

static const qd_dialect hf = {.base = &qd_gpt_like_hf,
                              .prefixes = QD_WORDS("transformer."),
                              .tensors = hf_tensors,
                              .settings = hf_settings};
static const qd_dialect gguf = {.base = &qd_gpt_like_gguf, .tensors = gguf_tensors};

static qd_status derive(qd_settings *settings) {
    double *values = settings->values;
    if (!qd_has(settings, IS_NEW))
        values[QD_N_KEY_HEADS] = qd_has(settings, IS_MULTI_QUERY) ? 1 : values[QD_N_HEADS];
    values[HAS_TWO_NORMS] = qd_has(settings, IS_NEW) && values[N_NORMS] != 1;
    return qd_derive_gpt_like(settings);
}

/* Only 7B needs the older layout. */
static qd_status recall(qd_settings *settings, const json_object *entries) {
    (void)entries;
    settings->values[IS_NEW] = qd_has(settings, HAS_TWO_NORMS) || settings->values[QD_N_KEY_HEADS] > 1;
    if (qd_has(settings, IS_NEW)) settings->values[N_NORMS] = 1 + settings->values[HAS_TWO_NORMS];
    return QD_OK;
}

static const qd_architecture falcon = {.name = "falcon", .dialect = &gguf, .activations = qd_any_gelu};

static const qd_setting_row biases[] = {
    {.key = "bias", .setting = QD_HAS_QKV_BIASES},
    {.key = "bias", .setting = QD_HAS_OUTPUT_BIAS},
    {.key = "bias", .setting = QD_HAS_FFN_BIASES},
    {0},
};

static const qd_decoder decoder = {
    .formula = {QD_GPT_LIKE_FORMULA, .is_parallel = true, .activation = QD_GELU}, .settings = biases};

// clang-format off
const qd_family qd_family_falcon = {
    .model_type = "falcon",
    .model_class = "FalconForCausalLM",
    .base_class = "FalconModel",
    .is_released_with_code = true,
    .weights = {weights, qd_gpt_like_weights},
    .values = {[QD_HAS_NORM_BIASES] = true},
    .hf = &hf,
    .derive = derive,
    .recall = recall,
    .decoder = &decoder,
    .gguf = &falcon,
    .defaults = QD_JSON({"max_position_embeddings": 2048, "layer_norm_epsilon": 1e-5, "multi_query": true,
                         "tie_word_embeddings": true}),
    .activation_key = "activation",
    .demands = QD_JSON({"alibi": false, "parallel_attn": true, "bias": false}),
    .limits = "not Falcon-RW, which has ALiBi and biases; " QD_GELU_LIMIT,
};
// clang-format on
