/* Gemma 3 has Gemma 2's norms and two more, on queries and keys. Five of six layers slide, with a rope of
 * their own that is never scaled. */
#include "gemma.h"
#include "megatron.h"

#include <math.h>

enum { LAYERS_OF_27B = 62, WINDOW_PERIOD = 6 };

static const qd_setting_row hf_settings[] = {
    {.key = "sliding_window", .setting = QD_WINDOW},
    {.key = "sliding_window_pattern", .setting = QD_WINDOW_PERIOD},
    {.key = "query_pre_attn_scalar", .setting = QD_SCORE_DIVISOR},
    {.key = "final_logit_softcapping", .setting = QD_LOGIT_CAP, .is_optional = true},
    {.key = "rope_local_base_freq", .setting = QD_SLIDING_THETA},
    {.key = "rope_parameters.sliding_attention.rope_theta", .setting = QD_SLIDING_THETA},
    {0},
};

static const qd_tensor_row gguf_tensors[] = {
    {.pattern = QD_GGUF_LAYER "attn_q_norm", .role = QD_ROLE_Q_NORM, .form = &qd_plus_one},
    {.pattern = QD_GGUF_LAYER "attn_k_norm", .role = QD_ROLE_K_NORM, .form = &qd_plus_one},
    {0},
};

static const qd_setting_row gguf_settings[] = {
    {.key = "attention.sliding_window", .setting = QD_WINDOW},
    {.key = "attention.sliding_window_pattern", .setting = QD_WINDOW_PERIOD},
    {.key = "final_logit_softcapping", .setting = QD_LOGIT_CAP},
    {.key = "rope.freq_base_swa", .setting = QD_SLIDING_THETA},
    {0},
};

static const qd_dialect hf = {.base = &qd_gemma_norms_hf, .settings = hf_settings};
static const qd_dialect gguf = {
    .base = &qd_gemma_norms_gguf, .tensors = gguf_tensors, .settings = gguf_settings};

/* The multimodal class does not cap its logits. */
static qd_status derive(qd_settings *settings) {
    if (qd_is_wrapper(settings->config)) settings->values[QD_LOGIT_CAP] = 0;
    return qd_derive_window_period(settings);
}

static qd_status recall(qd_settings *settings, const json_object *entries) {
    (void)entries;
    QD_TRY(qd_suggest(settings, "query_pre_attn_scalar", "%.0f",
                      qd_gemma_score_divisor(settings, LAYERS_OF_27B)));
    if (qd_has(settings, QD_WINDOW)) return QD_OK;
    settings->values[QD_WINDOW] = settings->values[QD_CONTEXT];
    settings->values[QD_WINDOW_PERIOD] = 1;
    return QD_OK;
}

/* llama.cpp would apply what an attention factor has beyond YaRN's usual one to the sliding layers too. */
static const char *find_misfit(const qd_settings *settings) {
    const qd_rope *rope = &settings->rope;
    if (rope->type == QD_ROPE_YARN && fabs(rope->attention_factor - qd_yarn_scale(rope->factor, 1)) > 1e-6)
        return "YaRN's attention_factor or mscale";
    if (settings->values[QD_SCORE_DIVISOR] == qd_gemma_score_divisor(settings, LAYERS_OF_27B)) return NULL;
    return "a query_pre_attn_scalar other than head_dim or, with 62 layers, hidden_size / "
           "num_attention_heads";
}

static const qd_architecture gemma3 = {
    .name = "gemma3",
    .dialect = &gguf,
    .activations = qd_tanh_gelu,
    .window_period = WINDOW_PERIOD,
    .windows = QD_PERIODIC_WINDOWS,
    .find_misfit = find_misfit,
};

/* The released multimodal configs leave out all that has its default. */
// clang-format off
const qd_family qd_family_gemma3 = {
    .model_type = "gemma3_text",
    .wrappers = QD_WORDS("gemma3"),
    .model_class = "Gemma3ForCausalLM",
    .base_class = "Gemma3TextModel",
    .values = {[QD_HAS_POST_NORMS] = true, [QD_HAS_QK_NORMS] = true, [QD_HAS_TWO_ROPES] = true,
               [QD_CENTERS_NORMS] = true, [QD_WINDOW_PERIOD] = WINDOW_PERIOD, [QD_SLIDING_THETA] = 1e4},
    .hf = &hf,
    .megatron = &qd_standard_megatron,
    .decoder = &qd_gemma_decoder,
    .gguf = &gemma3,
    .defaults = QD_JSON({"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
                         "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
                         "head_dim": 256, "max_position_embeddings": 131072, "rope_theta": 1e6,
                         "tie_word_embeddings": true, "query_pre_attn_scalar": 256}),
    .fixed = QD_JSON({"use_sliding_window": true, "max_window_layers": 0}),
    .activation_key = "hidden_activation",
    .derive = derive,
    .recall = recall,
    .demands = QD_JSON({"use_bidirectional_attention": false, "attention_bias": false}),
    .limits = "not EmbeddingGemma",
};
// clang-format on
