/* Megatron fuses what tensor parallelism cuts together. `linear_qkv` has, for each head of keys, the heads of
 * queries that use it, then that head, and then its values. `linear_fc1` has the gate's rows, and then the
 * up projection's. Transformer Engine also fuses a norm into the product that follows it. */
#include "megatron.h"

#include "latent.h"

#define ATTENTION QD_MEGATRON_LAYER "self_attention."
#define MLP QD_MEGATRON_LAYER "mlp."

static uint64_t group_heads(const qd_settings *settings, uint64_t i) {
    uint64_t head = qd_count_of(settings, QD_HEAD_DIM), n_queries = qd_count_of(settings, QD_QUERIES);
    uint64_t queries = n_queries / qd_count_of(settings, QD_N_KEY_HEADS);
    uint64_t group = i / (queries + 2 * head), row = i % (queries + 2 * head);
    if (row >= queries + head)
        return n_queries + qd_count_of(settings, QD_KEYS) + group * head + row - queries - head;
    uint64_t turned = row < queries ? group * queries + row : n_queries + group * head + row - queries;
    return qd_has(settings, QD_TURNS_PAIRS) ? qd_paired_halves.rows(settings, turned) : turned;
}

static uint64_t alternate_blocks(uint64_t block, uint64_t n_gates, uint64_t i) {
    return block ? i / block % 2 * n_gates + i / (2 * block) * block + i % block : i;
}

static uint64_t order_expert(const qd_settings *settings, uint64_t i) {
    return alternate_blocks(qd_count_of(settings, QD_EXPERT_GLU_BLOCK), qd_count_of(settings, QD_EXPERT_FFN),
                            i);
}

static uint64_t order_shared(const qd_settings *settings, uint64_t i) {
    return alternate_blocks(qd_count_of(settings, QD_SHARED_GLU_BLOCK), qd_count_of(settings, QD_SHARED_FFN),
                            i);
}

static const qd_form grouped = {.rows = group_heads};
static const qd_form expert = {.rows = order_expert}, shared = {.rows = order_shared};

// clang-format off
static const qd_tensor_row tensors[] = {
    {.pattern = MLP "experts.local_experts.{E}.linear_fc1", .role = QD_ROLE_EXPERT_GATE,
     .with = {QD_ROLE_EXPERT_UP}, .form = &expert},
    {.pattern = MLP "experts.local_experts.{E}.linear_fc2", .role = QD_ROLE_EXPERT_DOWN},
    {.pattern = MLP "router", .role = QD_ROLE_ROUTER},
    {.pattern = MLP "router.expert_bias", .role = QD_ROLE_CHOICE_BIAS, .is_bare = true},
    {.pattern = MLP "shared_experts.gate_weight", .role = QD_ROLE_SHARED_ROUTER, .is_bare = true},
    {.pattern = MLP "shared_experts.linear_fc1", .role = QD_ROLE_SHARED_GATE, .with = {QD_ROLE_SHARED_UP},
     .form = &shared},
    {.pattern = MLP "shared_experts.linear_fc2", .role = QD_ROLE_SHARED_DOWN},
    {.pattern = MLP "linear_fc1", .role = QD_ROLE_GATE, .with = {QD_ROLE_UP}},
    {.pattern = MLP "linear_fc2", .role = QD_ROLE_DOWN},

    {.pattern = "embedding.word_embeddings", .role = QD_ROLE_EMBEDDING},
    {.pattern = "decoder.final_layernorm", .role = QD_ROLE_FINAL_NORM},
    {.pattern = "output_layer", .role = QD_ROLE_HEAD},

    /* A norm that feeds several products stays a module of its own. */
    {.pattern = QD_MEGATRON_LAYER "input_layernorm", .role = QD_ROLE_ATTENTION_NORM, .when = QD_KV_RANK},
    {.pattern = ATTENTION "linear_qkv.layer_norm_weight", .role = QD_ROLE_ATTENTION_NORM, .is_bare = true},
    {.pattern = QD_MEGATRON_LAYER "input_layernorm", .role = QD_ROLE_ATTENTION_NORM},
    {.pattern = QD_MEGATRON_LAYER "pre_mlp_layernorm", .role = QD_ROLE_FFN_NORM, .when = QD_IS_ROUTED},
    {.pattern = MLP "linear_fc1.layer_norm_weight", .role = QD_ROLE_FFN_NORM, .is_bare = true},
    {.pattern = QD_MEGATRON_LAYER "pre_mlp_layernorm", .role = QD_ROLE_FFN_NORM},
    {.pattern = ATTENTION "linear_proj.post_layernorm", .role = QD_ROLE_POST_ATTENTION_NORM},
    {.pattern = MLP "linear_fc2.post_layernorm", .role = QD_ROLE_POST_FFN_NORM},

    /* Latent attention always turns neighbouring rows. */
    {.pattern = ATTENTION "linear_q_proj", .role = QD_ROLE_Q, .form = &qd_paired_latent_queries,
     .when = QD_TURNS_HALVES},
    {.pattern = ATTENTION "linear_q_up_proj", .role = QD_ROLE_LATENT_Q, .form = &qd_paired_latent_queries,
     .when = QD_TURNS_HALVES},
    {.pattern = ATTENTION "linear_kv_down_proj", .role = QD_ROLE_KV_DOWN, .form = &qd_paired_latent_key,
     .when = QD_TURNS_HALVES},
    {.pattern = ATTENTION "linear_q_proj", .role = QD_ROLE_Q, .when = QD_KV_RANK},
    {.pattern = ATTENTION "linear_q_down_proj", .role = QD_ROLE_Q_DOWN},
    {.pattern = ATTENTION "linear_q_up_proj", .role = QD_ROLE_LATENT_Q},
    {.pattern = ATTENTION "linear_kv_down_proj", .role = QD_ROLE_KV_DOWN},
    {.pattern = ATTENTION "linear_kv_up_proj", .role = QD_ROLE_LATENT_KV},
    {.pattern = ATTENTION "linear_q_up_proj.layer_norm_weight", .role = QD_ROLE_LATENT_Q_NORM, .is_bare = true},
    {.pattern = ATTENTION "linear_kv_up_proj.layer_norm_weight", .role = QD_ROLE_LATENT_KV_NORM, .is_bare = true},
    {.pattern = ATTENTION "q_layernorm", .role = QD_ROLE_LATENT_Q_NORM},
    {.pattern = ATTENTION "kv_layernorm", .role = QD_ROLE_LATENT_KV_NORM},

    {.pattern = ATTENTION "linear_qkv", .role = QD_ROLE_Q, .with = {QD_ROLE_K, QD_ROLE_V}, .form = &grouped},
    {.pattern = ATTENTION "q_layernorm", .role = QD_ROLE_Q_NORM, .form = &qd_paired_halves, .when = QD_TURNS_PAIRS},
    {.pattern = ATTENTION "k_layernorm", .role = QD_ROLE_K_NORM, .form = &qd_paired_halves, .when = QD_TURNS_PAIRS},
    {.pattern = ATTENTION "q_layernorm", .role = QD_ROLE_Q_NORM},
    {.pattern = ATTENTION "k_layernorm", .role = QD_ROLE_K_NORM},
    {.pattern = ATTENTION "linear_proj", .role = QD_ROLE_ATTENTION_OUTPUT},
    {0},
};

static const qd_tensor_row stacked_experts[] = {
    {.pattern = MLP "experts.experts.linear_fc1", .role = QD_ROLE_EXPERT_GATE, .with = {QD_ROLE_EXPERT_UP},
     .form = &expert, .is_stacked = true},
    {.pattern = MLP "experts.experts.linear_fc2", .role = QD_ROLE_EXPERT_DOWN, .is_stacked = true},
    {0},
};
// clang-format on

const qd_dialect qd_standard_megatron = {.tensors = tensors};

qd_dialect qd_saved_megatron(const qd_family *family) {
    return (qd_dialect){.base = family->megatron, .tensors = stacked_experts};
}

const char *const qd_megatron_predicting_layers[] = {"transformer_layer.", "mtp_model_layer.", NULL};

const qd_prediction_name qd_prediction_names[] = {
    {.megatron = "enorm.weight", .hf = "enorm.weight"},
    {.megatron = "hnorm.weight", .hf = "hnorm.weight"},
    {.megatron = "eh_proj.weight", .hf = "eh_proj.weight", .n_inputs = 2},
    {.megatron = "final_layernorm.weight", .hf = "shared_head.norm.weight"},
    {0},
};
