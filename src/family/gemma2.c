/* Gemma 2 has a norm before and after both attention and the FFN, and each multiplies by 1 + its weight.
 * Every other layer slides. llama.cpp scales the embedding itself. */
#include "gemma.h"
#include "megatron.h"

#include <math.h>

enum { LAYERS_OF_27B = 46, WINDOW_PERIOD = 2 };

static const qd_tensor_row hf_tensors[] = {
    {.pattern = QD_HF_LAYER "post_attention_layernorm", .role = QD_ROLE_POST_ATTENTION_NORM},
    {.pattern = QD_HF_LAYER "pre_feedforward_layernorm", .role = QD_ROLE_FFN_NORM},
    {.pattern = QD_HF_LAYER "post_feedforward_layernorm", .role = QD_ROLE_POST_FFN_NORM},
    {0},
};

static const qd_setting_row hf_settings[] = {
    {.key = "sliding_window", .setting = QD_WINDOW},
    {.key = "query_pre_attn_scalar", .setting = QD_SCORE_DIVISOR},
    {.key = "attn_logit_softcapping", .setting = QD_SCORE_CAP, .is_optional = true},
    {.key = "final_logit_softcapping", .setting = QD_LOGIT_CAP, .is_optional = true},
    {0},
};

static const qd_tensor_row gguf_tensors[] = {
    {.pattern = "output_norm", .role = QD_ROLE_FINAL_NORM, .form = &qd_plus_one},
    {.pattern = QD_GGUF_LAYER "attn_norm", .role = QD_ROLE_ATTENTION_NORM, .form = &qd_plus_one},
    {.pattern = QD_GGUF_LAYER "post_attention_norm",
     .role = QD_ROLE_POST_ATTENTION_NORM,
     .form = &qd_plus_one},
    {.pattern = QD_GGUF_LAYER "ffn_norm", .role = QD_ROLE_FFN_NORM, .form = &qd_plus_one},
    {.pattern = QD_GGUF_LAYER "post_ffw_norm", .role = QD_ROLE_POST_FFN_NORM, .form = &qd_plus_one},
    {0},
};

static const qd_setting_row gguf_settings[] = {
    {.key = "attention.sliding_window", .setting = QD_WINDOW},
    {.key = "attn_logit_softcapping", .setting = QD_SCORE_CAP},
    {.key = "final_logit_softcapping", .setting = QD_LOGIT_CAP},
    {0},
};

const qd_dialect qd_gemma_norms_hf = {.base = &qd_standard_hf, .tensors = hf_tensors};
const qd_dialect qd_gemma_norms_gguf = {.base = &qd_standard_gguf, .tensors = gguf_tensors};

static const qd_dialect hf = {.base = &qd_gemma_norms_hf, .settings = hf_settings};
static const qd_dialect gguf = {.base = &qd_gemma_norms_gguf, .settings = gguf_settings};

double qd_gemma_score_divisor(const qd_settings *settings, uint64_t layers_of_27b) {
    if (qd_count_of(settings, QD_N_LAYERS) != layers_of_27b) return settings->values[QD_HEAD_DIM];
    return floor(settings->values[QD_HIDDEN] / fmax(1, settings->values[QD_N_HEADS]));
}

static qd_status recall(qd_settings *settings, const json_object *entries) {
    (void)entries;
    return qd_suggest(settings, "query_pre_attn_scalar", "%.0f",
                      qd_gemma_score_divisor(settings, LAYERS_OF_27B));
}

/* llama.cpp always caps. */
static const char *find_misfit(const qd_settings *settings) {
    if (settings->values[QD_SCORE_DIVISOR] != qd_gemma_score_divisor(settings, LAYERS_OF_27B))
        return "a query_pre_attn_scalar other than head_dim or, with 46 layers, hidden_size / "
               "num_attention_heads";
    if (settings->values[QD_SCORE_CAP] == 0) return "a null attn_logit_softcapping";
    return qd_has(settings, QD_LOGIT_CAP) ? NULL : "a null final_logit_softcapping";
}

static const qd_architecture gemma2 = {
    .name = "gemma2",
    .dialect = &gguf,
    .activations = qd_tanh_gelu,
    .window_period = WINDOW_PERIOD,
    .logits_from = QD_EMBEDDING_ONLY,
    .find_misfit = find_misfit,
};

static qd_status adapt(const qd_settings *layer, uint32_t index, qd_formula *formula) {
    (void)index;
    formula->embedding_scale = sqrt(layer->values[QD_HIDDEN]);
    return QD_OK;
}

const qd_decoder qd_gemma_decoder = {
    .formula = {.activation = QD_TANH_GELU}, .settings = qd_attention_biases, .adapt = adapt};

// clang-format off
const qd_family qd_family_gemma2 = {
    .model_type = "gemma2",
    .model_class = "Gemma2ForCausalLM",
    .base_class = "Gemma2Model",
    .values = {[QD_HAS_POST_NORMS] = true, [QD_CENTERS_NORMS] = true, [QD_WINDOW_PERIOD] = WINDOW_PERIOD},
    .hf = &hf,
    .megatron = &qd_standard_megatron,
    .decoder = &qd_gemma_decoder,
    .gguf = &gemma2,
    .recall = recall,
    .defaults = QD_JSON({"max_position_embeddings": 8192, "num_key_value_heads": 4, "head_dim": 256,
                         "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
                         "attn_logit_softcapping": 50, "final_logit_softcapping": 30}),
    .fixed = QD_JSON({"use_sliding_window": true, "max_window_layers": 0}),
    .activation_key = "hidden_activation",
    .demands = QD_JSON({"use_bidirectional_attention": false}),
};
// clang-format on
