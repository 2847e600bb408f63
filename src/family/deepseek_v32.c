/* DeepSeek V3.2 and GLM-5: V3 with an indexer, which chooses the tokens that attention sees. From GLM-5.2 on,
 * most layers take over the choice of an earlier one. */
#include "latent.h"

#include <math.h>
#include <string.h>

#define INDEXER_TYPES "attention.indexer.types"

enum { INDEX_Q = QD_OWN_ROLE, INDEX_K, INDEX_K_NORM, INDEX_WEIGHTS };
enum {
    N_INDEX_HEADS = QD_OWN_COUNT,
    INDEX_DIM,
    INDEX_QUERIES,
    N_CHOSEN,
    INDEXES = QD_OWN_FLAG,
    OUTGROWS_CHOICE
};

static const qd_weight weights[] = {
    {.role = INDEX_Q, .shape = {INDEX_QUERIES, QD_QUERY_RANK}, .when = INDEXES},
    {.role = INDEX_K, .shape = {INDEX_DIM, QD_HIDDEN}, .when = INDEXES},
    {.role = INDEX_K_NORM, .shape = {INDEX_DIM}, .when = INDEXES, .bias = QD_ONE},
    {.role = INDEX_WEIGHTS, .shape = {N_INDEX_HEADS, QD_HIDDEN}, .when = INDEXES},
    {0},
};

static const qd_tensor_row hf_tensors[] = {
    {.pattern = QD_HF_LAYER "self_attn.indexer.wq_b", .role = INDEX_Q},
    {.pattern = QD_HF_LAYER "self_attn.indexer.wk", .role = INDEX_K},
    {.pattern = QD_HF_LAYER "self_attn.indexer.k_norm", .role = INDEX_K_NORM},
    {.pattern = QD_HF_LAYER "self_attn.indexer.weights_proj", .role = INDEX_WEIGHTS},
    {0},
};

static const qd_setting_row hf_settings[] = {
    {.key = "q_lora_rank", .setting = QD_QUERY_RANK},
    {.key = "index_n_heads", .setting = N_INDEX_HEADS},
    {.key = "index_head_dim", .setting = INDEX_DIM},
    {.key = "index_topk", .setting = N_CHOSEN},
    {0},
};

static const qd_tensor_row gguf_tensors[] = {
    {.pattern = QD_GGUF_LAYER "indexer.attn_q_b", .role = INDEX_Q},
    {.pattern = QD_GGUF_LAYER "indexer.attn_k", .role = INDEX_K},
    {.pattern = QD_GGUF_LAYER "indexer.k_norm", .role = INDEX_K_NORM},
    {.pattern = QD_GGUF_LAYER "indexer.proj", .role = INDEX_WEIGHTS},
    {0},
};

static const qd_setting_row gguf_settings[] = {
    {.key = "attention.indexer.head_count", .setting = N_INDEX_HEADS},
    {.key = "attention.indexer.key_length", .setting = INDEX_DIM},
    {.key = "attention.indexer.top_k", .setting = N_CHOSEN},
    {0},
};

/* Older builds of llama.cpp load the indexer and attend to all tokens, which is right only up to index_topk.
 * They take no list for the experts' size, so with one they refuse the file. */
static const qd_setting_row glm_settings[] = {
    {.key = "expert_feed_forward_length", .setting = QD_EXPERT_FFN, .per_layer_when = OUTGROWS_CHOICE},
    {.key = INDEXER_TYPES, .setting = INDEXES, .is_per_layer = true},
    {0},
};

static const qd_dialect hf = {.base = &qd_latent_hf, .tensors = hf_tensors, .settings = hf_settings};
static const qd_dialect gguf = {.base = &qd_latent_gguf, .tensors = gguf_tensors, .settings = gguf_settings};
static const qd_dialect glm_gguf = {.base = &gguf, .settings = glm_settings};

static qd_status derive(qd_settings *settings) {
    settings->values[INDEX_QUERIES] = settings->values[N_INDEX_HEADS] * settings->values[INDEX_DIM];
    settings->values[OUTGROWS_CHOICE] = settings->values[QD_CONTEXT] > settings->values[N_CHOSEN];
    return qd_derive_latent(settings);
}

static bool shares_choice(const qd_settings *settings, uint32_t index) {
    const char *key =
        json_object_object_get(settings->config, "indexer_types") ? "indexer_types" : "index_topk_pattern";
    const char *letters = qd_json_get_string(settings->config, key);
    if (letters) return index < strlen(letters) && letters[index] == 'S';
    if (json_object_object_get(settings->config, key))
        return strcmp(qd_layer_word(settings, key, index), "shared") == 0;
    double place = fmax(index + 1 - qd_setting(settings->config, "index_skip_topk_offset", 2), 0);
    return fmod(place, fmax(qd_setting(settings->config, "index_topk_freq", 1), 1)) != 0;
}

static void describe_glm_layer(qd_settings *layer, uint32_t index) {
    layer->values[INDEXES] = !shares_choice(layer, index);
}

static const char *recall_indexer_type(const qd_settings *settings, const json_object *entries,
                                       uint32_t index) {
    (void)settings;
    bool is_shared =
        json_object_object_get(entries, INDEXER_TYPES) && qd_layer_entry(entries, INDEXER_TYPES, index) == 0;
    return is_shared ? "\"shared\"" : "\"full\"";
}

static qd_status recall_glm(qd_settings *settings, const json_object *entries) {
    QD_TRY(qd_suggest_layers(settings, "indexer_types", recall_indexer_type, entries));
    return qd_recall_latent(settings, entries);
}

static const char *find_misfit(const qd_settings *settings) {
    const char *misfit = qd_find_indexer_misfit(settings, INDEX_DIM);
    return misfit ? misfit : qd_find_latent_rope_misfit(settings);
}

/* It scales the scores as deepseek2 does, but has no entry to correct that. */
static const char *find_glm_misfit(const qd_settings *settings) {
    if (settings->rope.type == QD_ROPE_YARN || settings->rope.type == QD_ROPE_LINEAR)
        return "a rope_type other than default";
    return shares_choice(settings, 0) ? "indexer_types that start with shared" : find_misfit(settings);
}

static const qd_architecture deepseek32 = {
    .name = "deepseek32",
    .dialect = &gguf,
    .activations = qd_silu,
    .log_multiplier = QD_DIVIDES_YARN_SCALE,
    .find_misfit = find_misfit,
};

static const qd_architecture glm_dsa = {
    .name = "glm-dsa",
    .dialect = &glm_gguf,
    .activations = qd_silu,
    .find_misfit = find_glm_misfit,
};

static const char *const layer_types[] = {"indexed_attention", "deepseek_sparse_attention", NULL};

static qd_status adapt(const qd_settings *layer, uint32_t index, qd_formula *formula) {
    formula->attention.indexer = (qd_indexer){.n_chosen = qd_count_of(layer, N_CHOSEN),
                                              .head_dim = qd_count_of(layer, INDEX_DIM),
                                              .queries = INDEX_Q,
                                              .weights = INDEX_WEIGHTS,
                                              .keys = INDEX_K,
                                              .key_norm = INDEX_K_NORM};
    return qd_adapt_latent(layer, index, formula);
}

/* A choice widens the state, so it goes there only if some layer takes it over. */
static qd_status adapt_glm(const qd_settings *layer, uint32_t index, qd_formula *formula) {
    bool is_next_sharing = index + 1 < layer->values[QD_N_LAYERS] && shares_choice(layer, index + 1);
    formula->handover.is_read = !qd_has(layer, INDEXES);
    if (formula->handover.is_read || is_next_sharing) formula->handover.n_cols = qd_count_of(layer, N_CHOSEN);
    QD_TRY(adapt(layer, index, formula));
    formula->attention.indexer.pairs_neighbours = true;
    return QD_OK;
}

static const qd_decoder decoder = {.adapt = adapt}, glm_decoder = {.adapt = adapt_glm};

// clang-format off
const qd_family qd_family_deepseek_v32 = {
    .model_type = "deepseek_v32",
    .model_class = "DeepseekV32ForCausalLM",
    .base_class = "DeepseekV32Model",
    .weights = {weights, qd_latent_weights},
    .hf = &hf,
    .values = {QD_SIGMOID_ROUTER, [INDEXES] = true},
    .defaults = QD_JSON({
        "max_position_embeddings": 163840, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128, "v_head_dim": 128, "first_k_dense_replace": 3, "n_shared_experts": 1,
        "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5,
        "norm_topk_prob": true, "num_mtp_layers": 1, "index_n_heads": 64, "index_head_dim": 128,
        "index_topk": 2048}),
    .layer_types = layer_types,
    .derive = derive,
    .recall = qd_recall_latent,
    .decoder = &decoder,
    .gguf = &deepseek32,
    .demands = QD_JSON({
        "scoring_func": "sigmoid", "rope_interleave": true, "indexer_rope_interleave": false,
        "attention_bias": false, "mlp_bias": false}),
    .limits = "needs a llama.cpp newer than build 9222",
};

const qd_family qd_family_glm_moe_dsa = {
    .model_type = "glm_moe_dsa",
    .model_class = "GlmMoeDsaForCausalLM",
    .base_class = "GlmMoeDsaModel",
    .weights = {weights, qd_latent_weights},
    .left_out = QD_WORDS("*.self_attn.indexer.*"),
    .hf = &hf,
    .values = {QD_SIGMOID_ROUTER, [INDEXES] = true},
    .defaults = QD_JSON({
        "max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "q_lora_rank": 2048, "kv_lora_rank": 512,
        "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "v_head_dim": 256, "first_k_dense_replace": 3,
        "n_shared_experts": 1, "num_experts_per_tok": 8, "routed_scaling_factor": 2.5, "norm_topk_prob": true,
        "num_mtp_layers": 1, "index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048}),
    .layer_types = layer_types,
    .derive = derive,
    .describe_layer = describe_glm_layer,
    .recall = recall_glm,
    .decoder = &glm_decoder,
    .gguf = &glm_dsa,
    .demands = QD_JSON({
        "scoring_func": "sigmoid", "rope_interleave": true, "indexer_rope_interleave": true,
        "attention_bias": false, "mlp_bias": false}),
    .limits = "needs a llama.cpp newer than build 9222, which lacks the indexer and refuses the file unless "
              "max_position_embeddings is at most index_topk",
};
// clang-format on
