/* A role has a row for each spelling. torchtitan 0.3 put `qkv_linear` and `routed_experts` into the names,
 * added the axes to those of stacks, and renamed `output`. 0.4 fused `wqkv` and `w13`, and renamed `moe`. */
#include "meta_dialects.h"

#include "arithmetic.h"
#include "settings.h"

#include <string.h>

#define LAYER "layers.{L}."
#define ATTENTION LAYER "attention."
#define OLD_STACK LAYER "moe.experts."
#define STACK LAYER "moe.routed_experts.inner_experts."
#define FEED LAYER "feed_forward."
#define STACKED .is_stacked = true, .is_bare = true
#define FUSED_QKV .pattern = ATTENTION "qkv_linear.wqkv", .role = QD_ROLE_Q, .with = {QD_ROLE_K, QD_ROLE_V}

/* Each key head comes after its queries, and before its value. */
static uint64_t group_heads(const qd_settings *settings, uint64_t i) {
    uint64_t head = qd_count_of(settings, QD_HEAD_DIM), n_queries = qd_count_of(settings, QD_QUERIES);
    uint64_t per_group = n_queries / qd_count_of(settings, QD_N_KEY_HEADS);
    uint64_t group = i / (per_group + 2 * head), row = i % (per_group + 2 * head);
    if (row < per_group) return group * per_group + row;
    row -= per_group;
    return n_queries + row / head * qd_count_of(settings, QD_KEYS) + group * head + row % head;
}

static uint64_t group_paired_heads(const qd_settings *settings, uint64_t i) {
    uint64_t row = group_heads(settings, i);
    bool is_value = row >= qd_count_of(settings, QD_QUERIES) + qd_count_of(settings, QD_KEYS);
    return is_value ? row : qd_paired_halves.rows(settings, row);
}

static const qd_form grouped = {.rows = group_heads}, grouped_and_paired = {.rows = group_paired_heads};

static const qd_tensor_row tensors[] = {
    {.pattern = "tok_embeddings", .role = QD_ROLE_EMBEDDING},
    {.pattern = "norm", .role = QD_ROLE_FINAL_NORM},
    {.pattern = "output", .role = QD_ROLE_HEAD},
    {.pattern = "lm_head", .role = QD_ROLE_HEAD},
    {.pattern = LAYER "attention_norm", .role = QD_ROLE_ATTENTION_NORM},
    {.pattern = ATTENTION "wq", .role = QD_ROLE_Q},
    {.pattern = ATTENTION "wk", .role = QD_ROLE_K},
    {.pattern = ATTENTION "wv", .role = QD_ROLE_V},
    {.pattern = ATTENTION "qkv_linear.wq", .role = QD_ROLE_Q},
    {.pattern = ATTENTION "qkv_linear.wk", .role = QD_ROLE_K},
    {.pattern = ATTENTION "qkv_linear.wv", .role = QD_ROLE_V},
    {FUSED_QKV, .form = &grouped},
    {.pattern = ATTENTION "wo", .role = QD_ROLE_ATTENTION_OUTPUT},
    {.pattern = ATTENTION "q_norm", .role = QD_ROLE_Q_NORM},
    {.pattern = ATTENTION "k_norm", .role = QD_ROLE_K_NORM},
    {.pattern = LAYER "ffn_norm", .role = QD_ROLE_FFN_NORM},
    {.pattern = FEED "w1", .role = QD_ROLE_GATE},
    {.pattern = FEED "w3", .role = QD_ROLE_UP},
    {.pattern = FEED "w2", .role = QD_ROLE_DOWN},

    /* Mixtral's own */
    {.pattern = FEED "gate", .role = QD_ROLE_ROUTER},
    {.pattern = FEED "experts.{E}.w1", .role = QD_ROLE_EXPERT_GATE},
    {.pattern = FEED "experts.{E}.w3", .role = QD_ROLE_EXPERT_UP},
    {.pattern = FEED "experts.{E}.w2", .role = QD_ROLE_EXPERT_DOWN},

    {.pattern = LAYER "moe.router.gate", .role = QD_ROLE_ROUTER},
    {.pattern = LAYER "moe.expert_bias", .role = QD_ROLE_CHOICE_BIAS, .is_bare = true},
    {.pattern = LAYER "moe.expert_bias_E", .role = QD_ROLE_CHOICE_BIAS, .is_bare = true},
    {.pattern = OLD_STACK "w1", .role = QD_ROLE_EXPERT_GATE, STACKED},
    {.pattern = OLD_STACK "w3", .role = QD_ROLE_EXPERT_UP, STACKED},
    {.pattern = OLD_STACK "w2", .role = QD_ROLE_EXPERT_DOWN, STACKED},
    {.pattern = STACK "w1_EFD", .role = QD_ROLE_EXPERT_GATE, STACKED},
    {.pattern = STACK "w3_EFD", .role = QD_ROLE_EXPERT_UP, STACKED},
    {.pattern = STACK "w2_EDF", .role = QD_ROLE_EXPERT_DOWN, STACKED},
    {.pattern = LAYER "moe.shared_experts.w1", .role = QD_ROLE_SHARED_GATE},
    {.pattern = LAYER "moe.shared_experts.w3", .role = QD_ROLE_SHARED_UP},
    {.pattern = LAYER "moe.shared_experts.w2", .role = QD_ROLE_SHARED_DOWN},

    {.pattern = FEED "w13", .role = QD_ROLE_GATE, .with = {QD_ROLE_UP}},
    {.pattern = FEED "router.gate", .role = QD_ROLE_ROUTER},
    {.pattern = FEED "expert_bias_E", .role = QD_ROLE_CHOICE_BIAS, .is_bare = true},
    {.pattern = FEED "routed_experts.w13",
     .role = QD_ROLE_EXPERT_GATE,
     .with = {QD_ROLE_EXPERT_UP},
     .is_stacked = true},
    {.pattern = FEED "routed_experts.w2", .role = QD_ROLE_EXPERT_DOWN, .is_stacked = true},
    {.pattern = FEED "shared_experts.w13", .role = QD_ROLE_SHARED_GATE, .with = {QD_ROLE_SHARED_UP}},
    {.pattern = FEED "shared_experts.w2", .role = QD_ROLE_SHARED_DOWN},
    {0},
};

/* Meta's rope turns adjacent rows of a head, and transformers' its two halves. */
static const qd_tensor_row paired_tensors[] = {
    {.pattern = ATTENTION "wq", .role = QD_ROLE_Q, .form = &qd_paired_halves},
    {.pattern = ATTENTION "wk", .role = QD_ROLE_K, .form = &qd_paired_halves},
    {.pattern = ATTENTION "qkv_linear.wq", .role = QD_ROLE_Q, .form = &qd_paired_halves},
    {.pattern = ATTENTION "qkv_linear.wk", .role = QD_ROLE_K, .form = &qd_paired_halves},
    {FUSED_QKV, .form = &grouped_and_paired},
    {0},
};

static const qd_tensor_row latent_tensors[] = {
    {.pattern = ATTENTION "wq_a", .role = QD_ROLE_Q_DOWN},
    {.pattern = ATTENTION "q_norm", .role = QD_ROLE_LATENT_Q_NORM},
    {.pattern = ATTENTION "wq_b", .role = QD_ROLE_LATENT_Q},
    {.pattern = ATTENTION "wkv_a", .role = QD_ROLE_KV_DOWN},
    {.pattern = ATTENTION "kv_norm", .role = QD_ROLE_LATENT_KV_NORM},
    {.pattern = ATTENTION "wkv_b", .role = QD_ROLE_LATENT_KV},
    {.pattern = ATTENTION "inner_attention.wkv_b", .role = QD_ROLE_LATENT_KV},
    {0},
};

static uint64_t alternate(const qd_settings *settings, uint64_t i) {
    return i % 2 * qd_count_of(settings, QD_EXPERT_FFN) + i / 2;
}

static const qd_form alternating_rows = {.rows = alternate};

// clang-format off
static const qd_tensor_row gpt_oss_tensors[] = {
    {.pattern = ATTENTION "sinks", .role = QD_OWN_ROLE, .is_bare = true},
    {.pattern = OLD_STACK "mlp1", .role = QD_ROLE_EXPERT_GATE, .with = {QD_ROLE_EXPERT_UP},
     .form = &alternating_rows, STACKED},
    {.pattern = OLD_STACK "mlp2", .role = QD_ROLE_EXPERT_DOWN, STACKED},
    {0},
};
// clang-format on

const qd_dialect qd_meta_names = {.tensors = tensors};
static const qd_dialect paired = {.base = &qd_meta_names, .tensors = paired_tensors};
static const qd_dialect latent = {.base = &qd_meta_names, .tensors = latent_tensors};
static const qd_dialect gpt_oss = {.base = &qd_meta_names, .tensors = gpt_oss_tensors};

const qd_dialect *qd_meta_dialect_of(const qd_family *family) {
    static const struct {
        const char *model_type;
        const qd_dialect *dialect;
    } rows[] = {
        {"llama", &paired},       {"mistral", &paired},      {"mixtral", &paired},
        {"ministral3", &paired},  {"qwen3", &qd_meta_names}, {"qwen3_moe", &qd_meta_names},
        {"deepseek_v2", &latent}, {"deepseek_v3", &latent},  {"gpt_oss", &gpt_oss},
    };
    for (size_t i = 0; family && i < QD_COUNT(rows); i++)
        if (strcmp(rows[i].model_type, family->model_type) == 0) return rows[i].dialect;
    return NULL;
}

qd_status qd_respell_meta_name(qd_arena *arena, const char **name) {
    static const char *const weights[] = {"layers.*.moe.*experts.mlp[12]_weight",
                                          "layers.*.moe.*experts.mlp[12]_weight_E??", NULL};
    static const char *const biases[] = {"layers.*.moe.*experts.mlp[12]_bias_E?", NULL};
    bool is_bias = qd_matches_any(*name, biases);
    if (!is_bias && !qd_matches_any(*name, weights)) return QD_OK;
    QD_NEED(*name = qd_arena_format(arena, "%.*s.moe.experts%.5s%s", (int)(strstr(*name, ".moe.") - *name),
                                    *name, strrchr(*name, '.'), is_bias ? "_bias" : ""));
    return QD_OK;
}
