#include "gpt_like.h"

enum { USUAL_FFN_RATIO = 4 };

const char *const qd_any_gelu[] = {"gelu",     "gelu_python", "gelu_pytorch_tanh", "gelu_python_tanh",
                                   "gelu_new", "gelu_fast",   "gelu_accurate",     NULL};

const qd_weight qd_gpt_like_weights[] = {
    {.role = QD_ROLE_QKV, .shape = {QD_QKV, QD_HIDDEN}, .when = QD_ATTENDS, .bias = QD_HAS_QKV_BIASES},
    {.role = QD_ROLE_Q},
    {.role = QD_ROLE_K},
    {.role = QD_ROLE_V},
    {.role = QD_ROLE_GATE},
    {0},
};

static uint64_t group_by_key_head(const qd_settings *settings, uint64_t i) {
    uint64_t head_dim = qd_count_of(settings, QD_HEAD_DIM), n_groups = qd_count_of(settings, QD_N_KEY_HEADS);
    uint64_t n_heads = qd_count_of(settings, QD_N_HEADS), n_queries = n_heads / n_groups;
    uint64_t group = i / head_dim / (n_queries + 2), member = i / head_dim % (n_queries + 2);
    uint64_t head =
        member < n_queries ? group * n_queries + member : n_heads + (member - n_queries) * n_groups + group;
    return head * head_dim + i % head_dim;
}

const qd_form qd_grouped_by_key_head = {.rows = group_by_key_head};

static const qd_tensor_row hf_tensors[] = {
    {.pattern = "lm_head", .role = QD_ROLE_HEAD},
    {0},
};

static const qd_setting_row hf_settings[] = {
    {.key = "num_hidden_layers", .setting = QD_N_LAYERS},
    {.key = "num_attention_heads", .setting = QD_N_HEADS},
    {.key = "max_position_embeddings", .setting = QD_CONTEXT},
    {.key = "hidden_size", .setting = QD_HIDDEN},
    {.key = "vocab_size", .setting = QD_VOCABULARY},
    {.key = "intermediate_size", .setting = QD_FFN},
    {.key = "layer_norm_eps", .setting = QD_NORM_EPSILON},
    {.key = "tie_word_embeddings", .setting = QD_IS_TIED},
    {0},
};

static const qd_tensor_row gguf_tensors[] = {
    {.pattern = "position_embd", .role = QD_ROLE_POSITIONS},
    {.pattern = QD_GGUF_LAYER "attn_qkv", .role = QD_ROLE_QKV},
    {0},
};

static const qd_setting_row gguf_settings[] = {
    {.key = "attention.layer_norm_rms_epsilon"},
    {.key = "attention.layer_norm_epsilon", .setting = QD_NORM_EPSILON},
    {0},
};

const qd_dialect qd_gpt_like_hf = {.tensors = hf_tensors, .settings = hf_settings};
const qd_dialect qd_gpt_like_gguf = {
    .base = &qd_standard_gguf, .tensors = gguf_tensors, .settings = gguf_settings};

qd_status qd_derive_gpt_like(qd_settings *settings) {
    double *values = settings->values;
    if (values[QD_FFN] == 0) values[QD_FFN] = USUAL_FFN_RATIO * values[QD_HIDDEN];
    if (values[QD_N_KEY_HEADS] == 0) values[QD_N_KEY_HEADS] = values[QD_N_HEADS];
    values[QD_HEAD_DIM] = values[QD_HIDDEN] / values[QD_N_HEADS];
    if (qd_count_of(settings, QD_HIDDEN) % qd_count_of(settings, QD_N_HEADS) != 0 ||
        qd_count_of(settings, QD_N_HEADS) % qd_count_of(settings, QD_N_KEY_HEADS) != 0)
        return qd_fail(
            "the heads must divide the hidden size, and the key heads the heads; mend their numbers");
    return QD_OK;
}
