/* GPT-2 learns a table of positions, and stores its matrices with their inputs first. */
#include "gpt_like.h"

enum { SCALES_SCORES = QD_OWN_FLAG, DIVIDES_BY_DEPTH };

#define LAYER "transformer.h.{L}."

static const qd_weight weights[] = {
    {.role = QD_ROLE_POSITIONS, .shape = {QD_CONTEXT, QD_HIDDEN}, .is_outside_layers = true},
    {0},
};

static const qd_tensor_row hf_tensors[] = {
    {.pattern = "transformer.wte", .role = QD_ROLE_EMBEDDING},
    {.pattern = "transformer.wpe", .role = QD_ROLE_POSITIONS},
    {.pattern = "transformer.ln_f", .role = QD_ROLE_FINAL_NORM},
    {.pattern = LAYER "ln_1", .role = QD_ROLE_ATTENTION_NORM},
    {.pattern = LAYER "attn.c_attn", .role = QD_ROLE_QKV, .form = &qd_transposed},
    {.pattern = LAYER "attn.c_proj", .role = QD_ROLE_ATTENTION_OUTPUT, .form = &qd_transposed},
    {.pattern = LAYER "ln_2", .role = QD_ROLE_FFN_NORM},
    {.pattern = LAYER "mlp.c_fc", .role = QD_ROLE_UP, .form = &qd_transposed},
    {.pattern = LAYER "mlp.c_proj", .role = QD_ROLE_DOWN, .form = &qd_transposed},
    {0},
};

static const qd_setting_row hf_settings[] = {
    {.key = "n_layer", .setting = QD_N_LAYERS},
    {.key = "n_head", .setting = QD_N_HEADS},
    {.key = "n_positions", .setting = QD_CONTEXT},
    {.key = "n_embd", .setting = QD_HIDDEN},
    {.key = "n_inner", .setting = QD_FFN, .is_optional = true},
    {.key = "layer_norm_epsilon", .setting = QD_NORM_EPSILON},
    {0},
};

static const qd_dialect hf = {.base = &qd_gpt_like_hf,
                              .prefixes = QD_WORDS("transformer."),
                              .tensors = hf_tensors,
                              .settings = hf_settings};

static qd_status recall(qd_settings *settings, const json_object *entries) {
    (void)entries;
    return qd_suggest(settings, "activation_function", "\"gelu_new\"");
}

static const qd_architecture gpt2 = {
    .name = "gpt2", .dialect = &qd_gpt_like_gguf, .activations = qd_any_gelu};

static const qd_setting_row score_settings[] = {
    {.key = "scale_attn_weights", .setting = SCALES_SCORES},
    {.key = "scale_attn_by_inverse_layer_idx", .setting = DIVIDES_BY_DEPTH},
    {0},
};

static qd_status adapt(const qd_settings *layer, uint32_t index, qd_formula *formula) {
    if (!qd_has(layer, SCALES_SCORES)) formula->attention.score_scale = 1;
    if (qd_has(layer, DIVIDES_BY_DEPTH)) formula->attention.score_scale /= index + 1;
    return QD_OK;
}

static const qd_decoder decoder = {
    .formula = {QD_GPT_LIKE_FORMULA, .positions = QD_ROLE_POSITIONS, .activation = QD_TANH_GELU},
    .settings = score_settings,
    .adapt = adapt,
};

// clang-format off
const qd_family qd_family_gpt2 = {
    .model_type = "gpt2",
    .model_class = "GPT2LMHeadModel",
    .base_class = "GPT2Model",
    .weights = {weights, qd_gpt_like_weights},
    .values = {[QD_HAS_NO_ROPE] = true, [QD_HAS_NORM_BIASES] = true, [QD_HAS_QKV_BIASES] = true,
               [QD_HAS_OUTPUT_BIAS] = true, [QD_HAS_FFN_BIASES] = true, [SCALES_SCORES] = true},
    .hf = &hf,
    .derive = qd_derive_gpt_like,
    .recall = recall,
    .decoder = &decoder,
    .gguf = &gpt2,
    .defaults = QD_JSON({"n_positions": 1024, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true}),
    .activation_key = "activation_function",
    .demands = QD_JSON({"scale_attn_weights": true, "scale_attn_by_inverse_layer_idx": false,
                        "add_cross_attention": false}),
};
// clang-format on
