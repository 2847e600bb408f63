/* llama.cpp never expands the latent vector. It multiplies each query by its head's expansion for keys,
 * transposed, and attends to the latent vector as to one wide key. So GGUF has the expansion in two tensors,
 * and its usual entries describe that one key. */
#include "latent.h"

// clang-format off
const qd_weight qd_latent_weights[] = {
    {.role = QD_ROLE_Q, .when = QD_QUERY_RANK},
    {.role = QD_ROLE_K, .when = QD_ATTENDS},
    {.role = QD_ROLE_V, .when = QD_ATTENDS},
    {.role = QD_ROLE_Q_DOWN, .shape = {QD_QUERY_RANK, QD_HIDDEN}, .when = QD_ATTENDS},
    {.role = QD_ROLE_LATENT_Q_NORM, .shape = {QD_QUERY_RANK}, .when = QD_ATTENDS},
    {.role = QD_ROLE_LATENT_Q, .shape = {QD_QUERIES, QD_QUERY_RANK}, .when = QD_ATTENDS},
    {.role = QD_ROLE_KV_DOWN, .shape = {QD_LATENT_KEY, QD_HIDDEN}, .when = QD_ATTENDS},
    {.role = QD_ROLE_LATENT_KV_NORM, .shape = {QD_KV_RANK}, .when = QD_ATTENDS},
    {.role = QD_ROLE_LATENT_KV, .shape = {QD_EXPANDED, QD_KV_RANK}, .when = QD_ATTENDS},
    {.role = QD_ROLE_ATTENTION_OUTPUT, .shape = {QD_HIDDEN, QD_ALL_VALUES}, .when = QD_ATTENDS},
    {0},
};
// clang-format on

static const qd_tensor_row hf_tensors[] = {
    {.pattern = QD_HF_LAYER "self_attn.q_a_proj", .role = QD_ROLE_Q_DOWN},
    {.pattern = QD_HF_LAYER "self_attn.q_a_layernorm", .role = QD_ROLE_LATENT_Q_NORM},
    {.pattern = QD_HF_LAYER "self_attn.q_b_proj", .role = QD_ROLE_LATENT_Q},
    {.pattern = QD_HF_LAYER "self_attn.kv_a_proj_with_mqa", .role = QD_ROLE_KV_DOWN},
    {.pattern = QD_HF_LAYER "self_attn.kv_a_layernorm", .role = QD_ROLE_LATENT_KV_NORM},
    {.pattern = QD_HF_LAYER "self_attn.kv_b_proj", .role = QD_ROLE_LATENT_KV},
    {0},
};

static const qd_setting_row hf_settings[] = {
    {.setting = QD_HEAD_DIM},
    {.key = "qk_rope_head_dim", .setting = QD_ROTARY},
    {.key = "qk_nope_head_dim", .setting = QD_UNTURNED},
    {.key = "v_head_dim", .setting = QD_VALUE_DIM},
    {.key = "q_lora_rank", .setting = QD_QUERY_RANK, .is_optional = true},
    {.key = "kv_lora_rank", .setting = QD_KV_RANK},
    {0},
};

static uint64_t expansion_row(const qd_settings *settings, uint64_t head, uint64_t row) {
    return head * (qd_count_of(settings, QD_UNTURNED) + qd_count_of(settings, QD_VALUE_DIM)) + row;
}

static uint64_t key_rows(const qd_settings *settings, uint64_t i) {
    uint64_t length = qd_count_of(settings, QD_UNTURNED);
    return expansion_row(settings, i / length, i % length);
}

static uint64_t value_rows(const qd_settings *settings, uint64_t i) {
    uint64_t length = qd_count_of(settings, QD_VALUE_DIM);
    return expansion_row(settings, i / length, qd_count_of(settings, QD_UNTURNED) + i % length);
}

/* The turned rows come last in a head. */
static uint64_t pair_last_rows(const qd_settings *settings, qd_setting_id head, uint64_t i) {
    uint64_t length = qd_count_of(settings, head), n_turned = qd_count_of(settings, QD_ROTARY);
    if (i % length < length - n_turned) return i;
    uint64_t turned = i % length - (length - n_turned);
    return i - turned + turned % 2 * (n_turned / 2) + turned / 2;
}

static uint64_t pair_queries(const qd_settings *settings, uint64_t i) {
    return pair_last_rows(settings, QD_HEAD_DIM, i);
}

static uint64_t pair_key(const qd_settings *settings, uint64_t i) {
    return pair_last_rows(settings, QD_LATENT_KEY, i);
}

static const qd_form keys = {.rows = key_rows, .transposes = true}, values = {.rows = value_rows};
const qd_form qd_paired_latent_queries = {.rows = pair_queries}, qd_paired_latent_key = {.rows = pair_key};

// clang-format off
static const qd_tensor_row gguf_tensors[] = {
    {.pattern = QD_GGUF_LAYER "attn_q", .role = QD_ROLE_Q, .form = &qd_paired_latent_queries,
     .when = QD_TURNS_HALVES},
    {.pattern = QD_GGUF_LAYER "attn_q_b", .role = QD_ROLE_LATENT_Q, .form = &qd_paired_latent_queries,
     .when = QD_TURNS_HALVES},
    {.pattern = QD_GGUF_LAYER "attn_kv_a_mqa", .role = QD_ROLE_KV_DOWN, .form = &qd_paired_latent_key,
     .when = QD_TURNS_HALVES},

    {.pattern = QD_GGUF_LAYER "attn_q_a", .role = QD_ROLE_Q_DOWN},
    {.pattern = QD_GGUF_LAYER "attn_q_a_norm", .role = QD_ROLE_LATENT_Q_NORM},
    {.pattern = QD_GGUF_LAYER "attn_q_b", .role = QD_ROLE_LATENT_Q},
    {.pattern = QD_GGUF_LAYER "attn_kv_a_mqa", .role = QD_ROLE_KV_DOWN},
    {.pattern = QD_GGUF_LAYER "attn_kv_a_norm", .role = QD_ROLE_LATENT_KV_NORM},
    {.pattern = QD_GGUF_LAYER "attn_k_b", .role = QD_ROLE_LATENT_KV, .form = &keys,
     .shape = {QD_N_HEADS, QD_KV_RANK, QD_UNTURNED}, .is_continued = true},
    {.pattern = QD_GGUF_LAYER "attn_v_b", .role = QD_ROLE_LATENT_KV, .form = &values,
     .shape = {QD_N_HEADS, QD_VALUE_DIM, QD_KV_RANK}},
    {0},
};
// clang-format on

static const qd_setting_row gguf_settings[] = {
    {.key = "attention.head_count_kv", .setting = QD_ONE},
    {.key = "attention.key_length", .setting = QD_LATENT_KEY},
    {.key = "attention.value_length", .setting = QD_KV_RANK},
    {.key = "attention.key_length_mla", .setting = QD_HEAD_DIM},
    {.key = "attention.value_length_mla", .setting = QD_VALUE_DIM},
    {.key = "attention.q_lora_rank", .setting = QD_QUERY_RANK, .keeps_zero = true},
    {.key = "attention.kv_lora_rank", .setting = QD_KV_RANK},
    {0},
};

const qd_dialect qd_latent_hf = {
    .base = &qd_grouped_experts_hf, .tensors = hf_tensors, .settings = hf_settings};
const qd_dialect qd_latent_gguf = {
    .base = &qd_grouped_experts_gguf, .tensors = gguf_tensors, .settings = gguf_settings};

qd_status qd_derive_latent(qd_settings *settings) {
    double *v = settings->values;
    v[QD_HEAD_DIM] = v[QD_UNTURNED] + v[QD_ROTARY];
    v[QD_LATENT_KEY] = v[QD_KV_RANK] + v[QD_ROTARY];
    v[QD_EXPANDED] = v[QD_N_HEADS] * (v[QD_UNTURNED] + v[QD_VALUE_DIM]);
    v[QD_ALL_VALUES] = v[QD_N_HEADS] * v[QD_VALUE_DIM];
    /* A null is false here. */
    bool interleaves = !json_object_object_get_ex(settings->config, "rope_interleave", NULL);
    QD_TRY(qd_read_flag(settings->config, "rope_interleave", &interleaves));
    v[QD_TURNS_HALVES] = !interleaves;
    return qd_derive_grouped_experts(settings);
}

qd_status qd_recall_latent(qd_settings *settings, const json_object *entries) {
    (void)entries;
    settings->values[QD_UNTURNED] = settings->values[QD_HEAD_DIM] - settings->values[QD_ROTARY];
    return qd_has(settings, QD_QUERY_RANK) ? QD_OK : qd_suggest(settings, "q_lora_rank", "null");
}

qd_status qd_adapt_latent(const qd_settings *layer, uint32_t index, qd_formula *formula) {
    (void)index;
    const qd_rope *rope = &layer->rope;
    qd_attention_formula *attention = &formula->attention;
    if (rope->type == QD_ROPE_DYNAMIC && rope->mscale_all_dim)
        return qd_refuse_setting("a dynamic rope with mscale_all_dim");
    double mscale = qd_yarn_scale(rope->factor, rope->mscale_all_dim);
    attention->kind = QD_LATENT_ATTENTION;
    attention->window = 0;
    attention->score_scale *= mscale * mscale;
    attention->latent_epsilon = 1e-6; /* whatever rms_norm_eps is */
    attention->rotary.turns_last = true;
    attention->rotary.pairs_neighbours = !qd_has(layer, QD_TURNS_HALVES);
    return QD_OK;
}

const qd_decoder qd_latent_decoder = {.adapt = qd_adapt_latent};

/* llama.cpp scales the scores by a multiple of the factor's logarithm, which must therefore be above 0. */
const char *qd_find_latent_rope_misfit(const qd_settings *settings) {
    const qd_rope *rope = &settings->rope;
    if (rope->type == QD_ROPE_DEFAULT) return NULL;
    if (rope->type == QD_ROPE_DYNAMIC)
        return rope->mscale_all_dim ? "a dynamic rope with mscale_all_dim" : NULL;
    return rope->factor < 1 || (rope->factor == 1 && rope->attention_factor != 1)
               ? "a rope factor of 1 or less"
               : NULL;
}

const char *qd_find_deepseek2_misfit(const qd_settings *settings) {
    uint64_t n_layers = qd_count_of(settings, QD_N_LAYERS);
    bool passes_for_lite =
        n_layers == 26 || n_layers == 27 || (n_layers == 48 && settings->values[QD_VOCABULARY] == 128256);
    if (passes_for_lite && qd_has(settings, QD_QUERY_RANK))
        return "a q_lora_rank with this num_hidden_layers, by which it recognises models that have none";
    return qd_find_latent_rope_misfit(settings);
}

/* llama.cpp multiplies the indexer's heads by a Hadamard matrix. */
const char *qd_find_indexer_misfit(const qd_settings *settings, qd_setting_id head_dim) {
    uint64_t length = qd_count_of(settings, head_dim);
    bool fits = length >= 64 && (length & (length - 1)) == 0 && length >= qd_count_of(settings, QD_ROTARY);
    return fits ? NULL : "an index_head_dim that is no power of two, or is below 64 or qk_rope_head_dim";
}

const qd_architecture qd_architecture_deepseek2 = {
    .name = "deepseek2",
    .dialect = &qd_latent_gguf,
    .activations = qd_silu,
    .log_multiplier = QD_REPLACES_YARN_SCALE,
    .find_misfit = qd_find_deepseek2_misfit,
};
