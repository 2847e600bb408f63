/* DeepSeek V4. All heads share one key, which is also the value. Each layer attends to a window, and most
 * also to compressed runs of 4 or 128 tokens, among the former by an indexer's choice. Hyper-connections mix
 * four residual streams, and the first layers look their experts up by the token's id. */
#include "latent.h"

#include <math.h>
#include <string.h>

#define RATIOS "attention.compress_ratios"
#define SPARSE "compressed_sparse_attention"
#define HEAVY "heavily_compressed_attention"

enum { SPARSE_RATIO = 4, HEAVY_RATIO = 128 };

// clang-format off
enum {
    SINKS = QD_OWN_ROLE, GROUPED_OUTPUT, EXPERT_TABLE,
    COMPRESSOR_KV, COMPRESSOR_GATE, COMPRESSOR_POSITIONS, COMPRESSOR_NORM,
    INDEX_Q, INDEX_WEIGHTS, INDEX_KV, INDEX_GATE, INDEX_POSITIONS, INDEX_NORM,
    ATTENTION_MIX, ATTENTION_BASE, ATTENTION_SCALE, FFN_MIX, FFN_BASE, FFN_SCALE, HEAD_MIX, HEAD_BASE, HEAD_SCALE,
};

enum {
    N_OUTPUT_GROUPS = QD_OWN_COUNT, OUTPUT_RANK, GROUP_INPUTS, GROUPS_OUTPUTS,
    RATIO, COMPRESSED,
    N_INDEX_HEADS, INDEX_DIM, INDEX_QUERIES, INDEX_COMPRESSED, N_CHOSEN,
    N_STREAMS, STREAMS, N_MIXES, N_MIX_KINDS, N_SINKHORN_STEPS,
    N_HASH_LAYERS,
    COMPRESSED_THETA = QD_OWN_REAL, MIX_EPSILON, CLAMP,
    INDEXES = QD_OWN_FLAG, HASHES,
};

static const qd_weight weights[] = {
    {.role = QD_ROLE_Q},
    {.role = QD_ROLE_K},
    {.role = QD_ROLE_V},
    {.role = QD_ROLE_Q_DOWN, .shape = {QD_QUERY_RANK, QD_HIDDEN}},
    {.role = QD_ROLE_LATENT_Q_NORM, .shape = {QD_QUERY_RANK}},
    {.role = QD_ROLE_LATENT_Q, .shape = {QD_QUERIES, QD_QUERY_RANK}},
    {.role = QD_ROLE_KV_DOWN, .shape = {QD_HEAD_DIM, QD_HIDDEN}},
    {.role = QD_ROLE_LATENT_KV_NORM, .shape = {QD_HEAD_DIM}},
    {.role = SINKS, .shape = {QD_N_HEADS}},
    {.role = GROUPED_OUTPUT, .shape = {GROUPS_OUTPUTS, GROUP_INPUTS}},
    {.role = QD_ROLE_ATTENTION_OUTPUT, .shape = {QD_HIDDEN, GROUPS_OUTPUTS}},
    {.role = EXPERT_TABLE, .shape = {QD_VOCABULARY, QD_N_USED_EXPERTS}, .when = HASHES},

    {.role = COMPRESSOR_KV, .shape = {COMPRESSED, QD_HIDDEN}, .when = RATIO},
    {.role = COMPRESSOR_GATE, .shape = {COMPRESSED, QD_HIDDEN}, .when = RATIO},
    {.role = COMPRESSOR_POSITIONS, .shape = {RATIO, COMPRESSED}},
    {.role = COMPRESSOR_NORM, .shape = {QD_HEAD_DIM}, .when = RATIO},
    {.role = INDEX_Q, .shape = {INDEX_QUERIES, QD_QUERY_RANK}, .when = INDEXES},
    {.role = INDEX_WEIGHTS, .shape = {N_INDEX_HEADS, QD_HIDDEN}, .when = INDEXES},
    {.role = INDEX_KV, .shape = {INDEX_COMPRESSED, QD_HIDDEN}, .when = INDEXES},
    {.role = INDEX_GATE, .shape = {INDEX_COMPRESSED, QD_HIDDEN}, .when = INDEXES},
    {.role = INDEX_POSITIONS, .shape = {RATIO, INDEX_COMPRESSED}, .when = INDEXES},
    {.role = INDEX_NORM, .shape = {INDEX_DIM}, .when = INDEXES},

    {.role = ATTENTION_MIX, .shape = {N_MIXES, STREAMS}},
    {.role = ATTENTION_BASE, .shape = {N_MIXES}},
    {.role = ATTENTION_SCALE, .shape = {N_MIX_KINDS}},
    {.role = FFN_MIX, .shape = {N_MIXES, STREAMS}},
    {.role = FFN_BASE, .shape = {N_MIXES}},
    {.role = FFN_SCALE, .shape = {N_MIX_KINDS}},
    {.role = HEAD_MIX, .shape = {N_STREAMS, STREAMS}, .is_outside_layers = true},
    {.role = HEAD_BASE, .shape = {N_STREAMS}, .is_outside_layers = true},
    {.role = HEAD_SCALE, .shape = {QD_ONE}, .is_outside_layers = true},
    {0},
};

/* DeepSeek's names come first, and then those that transformers has in memory. It saves a mixture of both. */
static const qd_tensor_row hf_tensors[] = {
    {.pattern = "model.embed_tokens", .role = QD_ROLE_EMBEDDING},
    {.pattern = "embed", .role = QD_ROLE_EMBEDDING},
    {.pattern = "head", .role = QD_ROLE_HEAD},
    {.pattern = "model.hc_head.hc_fn", .role = HEAD_MIX, .is_bare = true},
    {.pattern = "model.hc_head.hc_base", .role = HEAD_BASE, .is_bare = true},
    {.pattern = "model.hc_head.hc_scale", .role = HEAD_SCALE, .is_bare = true},
    {.pattern = "hc_head_fn", .role = HEAD_MIX, .is_bare = true},
    {.pattern = "hc_head_base", .role = HEAD_BASE, .is_bare = true},
    {.pattern = "hc_head_scale", .role = HEAD_SCALE, .is_bare = true},
    {.pattern = QD_HF_LAYER "attn_norm", .role = QD_ROLE_ATTENTION_NORM},
    {.pattern = QD_HF_LAYER "attn.wq_a", .role = QD_ROLE_Q_DOWN},
    {.pattern = QD_HF_LAYER "attn.q_norm", .role = QD_ROLE_LATENT_Q_NORM},
    {.pattern = QD_HF_LAYER "attn.wq_b", .role = QD_ROLE_LATENT_Q},
    {.pattern = QD_HF_LAYER "attn.wkv", .role = QD_ROLE_KV_DOWN},
    {.pattern = QD_HF_LAYER "attn.kv_norm", .role = QD_ROLE_LATENT_KV_NORM},
    {.pattern = QD_HF_LAYER "attn.norm", .role = QD_ROLE_LATENT_KV_NORM},
    {.pattern = QD_HF_LAYER "attn.attn_sink", .role = SINKS, .is_bare = true},
    {.pattern = QD_HF_LAYER "attn.wo_a", .role = GROUPED_OUTPUT},
    {.pattern = QD_HF_LAYER "attn.wo_b", .role = QD_ROLE_ATTENTION_OUTPUT},
    {.pattern = QD_HF_LAYER "attn.compressor.wkv", .role = COMPRESSOR_KV},
    {.pattern = QD_HF_LAYER "attn.compressor.wgate", .role = COMPRESSOR_GATE},
    {.pattern = QD_HF_LAYER "attn.compressor.ape", .role = COMPRESSOR_POSITIONS, .is_bare = true},
    {.pattern = QD_HF_LAYER "attn.compressor.norm", .role = COMPRESSOR_NORM},
    {.pattern = QD_HF_LAYER "attn.indexer.wq_b", .role = INDEX_Q},
    {.pattern = QD_HF_LAYER "attn.indexer.weights_proj", .role = INDEX_WEIGHTS},
    {.pattern = QD_HF_LAYER "attn.indexer.compressor.wkv", .role = INDEX_KV},
    {.pattern = QD_HF_LAYER "attn.indexer.compressor.wgate", .role = INDEX_GATE},
    {.pattern = QD_HF_LAYER "attn.indexer.compressor.ape", .role = INDEX_POSITIONS, .is_bare = true},
    {.pattern = QD_HF_LAYER "attn.indexer.compressor.norm", .role = INDEX_NORM},
    {.pattern = QD_HF_LAYER "ffn_norm", .role = QD_ROLE_FFN_NORM},
    {.pattern = QD_HF_LAYER "ffn.gate.bias", .role = QD_ROLE_CHOICE_BIAS, .is_bare = true},
    {.pattern = QD_HF_LAYER "ffn.gate.tid2eid", .role = EXPERT_TABLE, .is_bare = true},
    {.pattern = QD_HF_LAYER "ffn.gate", .role = QD_ROLE_ROUTER},
    {.pattern = QD_HF_LAYER "ffn.experts.{E}.w1", .role = QD_ROLE_EXPERT_GATE},
    {.pattern = QD_HF_LAYER "ffn.experts.{E}.w3", .role = QD_ROLE_EXPERT_UP},
    {.pattern = QD_HF_LAYER "ffn.experts.{E}.w2", .role = QD_ROLE_EXPERT_DOWN},
    {.pattern = QD_HF_LAYER "ffn.shared_experts.w1", .role = QD_ROLE_SHARED_GATE},
    {.pattern = QD_HF_LAYER "ffn.shared_experts.w3", .role = QD_ROLE_SHARED_UP},
    {.pattern = QD_HF_LAYER "ffn.shared_experts.w2", .role = QD_ROLE_SHARED_DOWN},
    {.pattern = QD_HF_LAYER "hc_attn_fn", .role = ATTENTION_MIX, .is_bare = true},
    {.pattern = QD_HF_LAYER "hc_attn_base", .role = ATTENTION_BASE, .is_bare = true},
    {.pattern = QD_HF_LAYER "hc_attn_scale", .role = ATTENTION_SCALE, .is_bare = true},
    {.pattern = QD_HF_LAYER "hc_ffn_fn", .role = FFN_MIX, .is_bare = true},
    {.pattern = QD_HF_LAYER "hc_ffn_base", .role = FFN_BASE, .is_bare = true},
    {.pattern = QD_HF_LAYER "hc_ffn_scale", .role = FFN_SCALE, .is_bare = true},

    {.pattern = QD_HF_LAYER "self_attn.q_a_proj", .role = QD_ROLE_Q_DOWN},
    {.pattern = QD_HF_LAYER "self_attn.q_a_norm", .role = QD_ROLE_LATENT_Q_NORM},
    {.pattern = QD_HF_LAYER "self_attn.q_b_proj", .role = QD_ROLE_LATENT_Q},
    {.pattern = QD_HF_LAYER "self_attn.kv_proj", .role = QD_ROLE_KV_DOWN},
    {.pattern = QD_HF_LAYER "self_attn.kv_norm", .role = QD_ROLE_LATENT_KV_NORM},
    {.pattern = QD_HF_LAYER "self_attn.sinks", .role = SINKS, .is_bare = true},
    {.pattern = QD_HF_LAYER "self_attn.o_a_proj", .role = GROUPED_OUTPUT},
    {.pattern = QD_HF_LAYER "self_attn.o_b_proj", .role = QD_ROLE_ATTENTION_OUTPUT},
    {.pattern = QD_HF_LAYER "self_attn.compressor.kv_proj", .role = COMPRESSOR_KV},
    {.pattern = QD_HF_LAYER "self_attn.compressor.gate_proj", .role = COMPRESSOR_GATE},
    {.pattern = QD_HF_LAYER "self_attn.compressor.position_bias", .role = COMPRESSOR_POSITIONS, .is_bare = true},
    {.pattern = QD_HF_LAYER "self_attn.compressor.kv_norm", .role = COMPRESSOR_NORM},
    {.pattern = QD_HF_LAYER "self_attn.compressor.indexer.q_b_proj", .role = INDEX_Q},
    {.pattern = QD_HF_LAYER "self_attn.compressor.indexer.scorer.weights_proj", .role = INDEX_WEIGHTS},
    {.pattern = QD_HF_LAYER "self_attn.compressor.indexer.kv_proj", .role = INDEX_KV},
    {.pattern = QD_HF_LAYER "self_attn.compressor.indexer.gate_proj", .role = INDEX_GATE},
    {.pattern = QD_HF_LAYER "self_attn.compressor.indexer.position_bias", .role = INDEX_POSITIONS,
     .is_bare = true},
    {.pattern = QD_HF_LAYER "self_attn.compressor.indexer.kv_norm", .role = INDEX_NORM},
    {.pattern = QD_HF_LAYER "mlp.gate.tid2eid", .role = EXPERT_TABLE, .is_bare = true},
    {.pattern = QD_HF_LAYER "attn_hc.fn", .role = ATTENTION_MIX, .is_bare = true},
    {.pattern = QD_HF_LAYER "attn_hc.base", .role = ATTENTION_BASE, .is_bare = true},
    {.pattern = QD_HF_LAYER "attn_hc.scale", .role = ATTENTION_SCALE, .is_bare = true},
    {.pattern = QD_HF_LAYER "ffn_hc.fn", .role = FFN_MIX, .is_bare = true},
    {.pattern = QD_HF_LAYER "ffn_hc.base", .role = FFN_BASE, .is_bare = true},
    {.pattern = QD_HF_LAYER "ffn_hc.scale", .role = FFN_SCALE, .is_bare = true},
    {0},
};
// clang-format on

static const qd_setting_row hf_settings[] = {
    {.setting = QD_FFN},
    {.setting = QD_N_DENSE_LAYERS},
    {.setting = QD_N_EXPERT_GROUPS},
    {.setting = QD_N_USED_GROUPS},
    {.key = "sliding_window", .setting = QD_WINDOW},
    {.key = "qk_rope_head_dim", .setting = QD_ROTARY, .is_optional = true},
    {.key = "q_lora_rank", .setting = QD_QUERY_RANK},
    {.key = "o_groups", .setting = N_OUTPUT_GROUPS},
    {.key = "o_lora_rank", .setting = OUTPUT_RANK},
    {.key = "index_n_heads", .setting = N_INDEX_HEADS},
    {.key = "index_head_dim", .setting = INDEX_DIM},
    {.key = "index_topk", .setting = N_CHOSEN},
    {.key = "hc_mult", .setting = N_STREAMS},
    {.key = "hc_sinkhorn_iters", .setting = N_SINKHORN_STEPS},
    {.key = "hc_eps", .setting = MIX_EPSILON},
    {.key = "num_hash_layers", .setting = N_HASH_LAYERS, .is_optional = true},
    {.key = "compress_rope_theta", .setting = COMPRESSED_THETA},
    {.key = "swiglu_limit", .setting = CLAMP},
    {0},
};

static const qd_form narrowed = {.narrows_integers = true};

static const qd_tensor_row gguf_tensors[] = {
    {.pattern = "output_hc_fn", .role = HEAD_MIX},
    {.pattern = "output_hc_base", .role = HEAD_BASE},
    {.pattern = "output_hc_scale", .role = HEAD_SCALE},
    {.pattern = QD_GGUF_LAYER "attn_q_a", .role = QD_ROLE_Q_DOWN},
    {.pattern = QD_GGUF_LAYER "attn_q_a_norm", .role = QD_ROLE_LATENT_Q_NORM},
    {.pattern = QD_GGUF_LAYER "attn_q_b", .role = QD_ROLE_LATENT_Q},
    {.pattern = QD_GGUF_LAYER "attn_kv", .role = QD_ROLE_KV_DOWN},
    {.pattern = QD_GGUF_LAYER "attn_kv_a_norm", .role = QD_ROLE_LATENT_KV_NORM},
    {.pattern = QD_GGUF_LAYER "attn_sinks", .role = SINKS},
    {.pattern = QD_GGUF_LAYER "attn_output_a", .role = GROUPED_OUTPUT},
    {.pattern = QD_GGUF_LAYER "attn_output_b", .role = QD_ROLE_ATTENTION_OUTPUT},
    {.pattern = QD_GGUF_LAYER "attn_compressor_kv", .role = COMPRESSOR_KV},
    {.pattern = QD_GGUF_LAYER "attn_compressor_gate", .role = COMPRESSOR_GATE},
    {.pattern = QD_GGUF_LAYER "attn_compressor_ape", .role = COMPRESSOR_POSITIONS},
    {.pattern = QD_GGUF_LAYER "attn_compressor_norm", .role = COMPRESSOR_NORM},
    {.pattern = QD_GGUF_LAYER "indexer.attn_q_b", .role = INDEX_Q},
    {.pattern = QD_GGUF_LAYER "indexer.proj", .role = INDEX_WEIGHTS},
    {.pattern = QD_GGUF_LAYER "indexer_compressor_kv", .role = INDEX_KV},
    {.pattern = QD_GGUF_LAYER "indexer_compressor_gate", .role = INDEX_GATE},
    {.pattern = QD_GGUF_LAYER "indexer_compressor_ape", .role = INDEX_POSITIONS},
    {.pattern = QD_GGUF_LAYER "indexer_compressor_norm", .role = INDEX_NORM},
    {.pattern = QD_GGUF_LAYER "ffn_gate_tid2eid", .role = EXPERT_TABLE, .form = &narrowed},
    {.pattern = QD_GGUF_LAYER "hc_attn_fn", .role = ATTENTION_MIX},
    {.pattern = QD_GGUF_LAYER "hc_attn_base", .role = ATTENTION_BASE},
    {.pattern = QD_GGUF_LAYER "hc_attn_scale", .role = ATTENTION_SCALE},
    {.pattern = QD_GGUF_LAYER "hc_ffn_fn", .role = FFN_MIX},
    {.pattern = QD_GGUF_LAYER "hc_ffn_base", .role = FFN_BASE},
    {.pattern = QD_GGUF_LAYER "hc_ffn_scale", .role = FFN_SCALE},
    {0},
};

static const qd_setting_row gguf_settings[] = {
    {.key = "leading_dense_block_count"},
    {.key = "embedding_length_out", .setting = STREAMS},
    {.key = "attention.sliding_window", .setting = QD_WINDOW},
    {.key = "attention.q_lora_rank", .setting = QD_QUERY_RANK},
    {.key = "attention.output_group_count", .setting = N_OUTPUT_GROUPS},
    {.key = "attention.output_lora_rank", .setting = OUTPUT_RANK},
    {.key = RATIOS, .setting = RATIO, .is_per_layer = true},
    {.key = "attention.compress_rope_freq_base", .setting = COMPRESSED_THETA},
    {.key = "attention.indexer.head_count", .setting = N_INDEX_HEADS},
    {.key = "attention.indexer.key_length", .setting = INDEX_DIM},
    {.key = "attention.indexer.top_k", .setting = N_CHOSEN},
    {.key = "hyper_connection.count", .setting = N_STREAMS},
    {.key = "hyper_connection.sinkhorn_iterations", .setting = N_SINKHORN_STEPS},
    {.key = "hyper_connection.epsilon", .setting = MIX_EPSILON},
    {.key = "hash_layer_count", .setting = N_HASH_LAYERS, .keeps_zero = true},
    {.key = "swiglu_clamp_exp", .setting = CLAMP, .is_per_layer = true},
    {.key = "swiglu_clamp_shexp", .setting = CLAMP, .is_per_layer = true},
    {0},
};

static const qd_dialect hf = {.base = &qd_grouped_experts_hf, .tensors = hf_tensors, .settings = hf_settings};
static const qd_dialect gguf = {
    .base = &qd_grouped_experts_gguf, .tensors = gguf_tensors, .settings = gguf_settings};

static qd_status put_number(json_object *object, const char *key, double value) {
    json_object *number = json_object_new_double(value);
    if (number && json_object_object_add(object, key, number) == 0) return QD_OK;
    json_object_put(number);
    return qd_fail_memory();
}

/* GGUF has the scaling of the layers that compress, with the theta of the others, as the released config
 * does. There, YaRN has no attention factor. transformers saves the two ropes apart. */
static qd_status join_ropes(qd_settings *settings) {
    json_object *config = settings->config, *ropes = qd_json_get(config, "rope_scaling", json_type_object);
    if (!ropes) ropes = qd_json_get(config, "rope_parameters", json_type_object);
    if (!ropes) return QD_OK;
    json_object *plain = qd_json_get(ropes, "main", json_type_object);
    json_object *scaled = qd_json_get(ropes, "compress", json_type_object);
    if (!plain || !scaled) {
        json_object_object_del(ropes, "rope_theta");
        return put_number(ropes, "attention_factor", qd_setting(ropes, "attention_factor", 1));
    }
    const char *type = qd_json_get_string(plain, "rope_type");
    if (type && strcmp(type, "default") != 0)
        return qd_fail(
            "rope_parameters scales the main rope, which llama.cpp cannot; serve this model with --to hf");
    double theta = qd_setting(config, "rope_theta", 0);
    QD_TRY(qd_read_positive(plain, "rope_theta", &theta));
    QD_TRY(qd_read_positive(scaled, "rope_theta", &settings->values[COMPRESSED_THETA]));
    QD_TRY(qd_add_members(ropes, scaled, QD_WORDS("main", "compress")));
    return put_number(ropes, "rope_theta", theta);
}

static bool is_listed_as_hash(const qd_settings *settings, uint32_t index) {
    return strcmp(qd_layer_word(settings, "mlp_layer_types", index), "hash_moe") == 0;
}

static qd_status derive(qd_settings *settings) {
    double *v = settings->values;
    double share = qd_has(settings, QD_ROTARY) ? v[QD_ROTARY] / v[QD_HEAD_DIM] : 0.125;
    QD_TRY(qd_read_positive(settings->config, "partial_rotary_factor", &share));
    v[QD_ROTARY] = floor(v[QD_HEAD_DIM] * share);
    if (fmod(v[QD_N_HEADS], v[N_OUTPUT_GROUPS]) != 0)
        return qd_fail("o_groups does not divide num_attention_heads; mend it");
    v[GROUP_INPUTS] = v[QD_N_HEADS] / v[N_OUTPUT_GROUPS] * v[QD_HEAD_DIM];
    v[GROUPS_OUTPUTS] = v[N_OUTPUT_GROUPS] * v[OUTPUT_RANK];
    v[INDEX_QUERIES] = v[N_INDEX_HEADS] * v[INDEX_DIM];
    v[INDEX_COMPRESSED] = 2 * v[INDEX_DIM];
    v[STREAMS] = v[N_STREAMS] * v[QD_HIDDEN];
    v[N_MIXES] = (2 + v[N_STREAMS]) * v[N_STREAMS];
    v[QD_SHARED_FFN] = v[QD_EXPERT_FFN];
    if (qd_json_get(settings->config, "mlp_layer_types", json_type_array))
        for (v[N_HASH_LAYERS] = 0; is_listed_as_hash(settings, (uint32_t)v[N_HASH_LAYERS]);)
            v[N_HASH_LAYERS]++;
    return join_ropes(settings);
}

static double ratio_of(const qd_settings *settings, uint32_t index) {
    const char *type = qd_layer_word(settings, "layer_types", index);
    if (*type) return strcmp(type, SPARSE) == 0 ? SPARSE_RATIO : strcmp(type, HEAVY) == 0 ? HEAVY_RATIO : 0;
    json_object *ratios = qd_json_get(settings->config, "compress_ratios", json_type_array);
    if (ratios) return json_object_get_int(json_object_array_get_idx(ratios, index));
    return index >= 2 && index % 2 == 1 ? SPARSE_RATIO : HEAVY_RATIO;
}

/* Runs of 4 tokens overlap, so each token is projected twice. */
static void describe_layer(qd_settings *layer, uint32_t index) {
    double *v = layer->values;
    v[RATIO] = fmax(ratio_of(layer, index), 0);
    v[INDEXES] = v[RATIO] == SPARSE_RATIO;
    v[COMPRESSED] = v[QD_HEAD_DIM] * (v[RATIO] == SPARSE_RATIO ? 2 : 1);
    v[HASHES] = index < v[N_HASH_LAYERS];
    v[QD_HAS_CHOICE_BIAS] = !qd_has(layer, HASHES);
}

static const char *recall_ratio(const qd_settings *settings, const json_object *entries, uint32_t index) {
    (void)settings;
    double ratio = qd_layer_entry(entries, RATIOS, index);
    return ratio == SPARSE_RATIO ? "4" : ratio == HEAVY_RATIO ? "128" : "0";
}

static qd_status recall(qd_settings *settings, const json_object *entries) {
    return qd_suggest_layers(settings, "compress_ratios", recall_ratio, entries);
}

static const char *find_misfit(const qd_settings *settings) {
    for (uint32_t i = 0; i < qd_count_of(settings, QD_N_LAYERS); i++) {
        double ratio = ratio_of(settings, i);
        if (ratio != 0 && ratio != SPARSE_RATIO && ratio != HEAVY_RATIO)
            return "compress_ratios other than 0, 4 and 128";
        if (i >= settings->values[N_HASH_LAYERS] && is_listed_as_hash(settings, i))
            return "mlp_layer_types with hash_moe after moe";
    }
    if (settings->rope.attention_factor != 1) return "an attention_factor other than 1";
    /* llama.cpp tells the indexer's cache from the others by that. */
    if (settings->values[QD_HEAD_DIM] == settings->values[INDEX_DIM])
        return "a head_dim equal to index_head_dim";
    return qd_find_indexer_misfit(settings, INDEX_DIM);
}

static const qd_architecture deepseek4 = {
    .name = "deepseek4",
    .dialect = &gguf,
    .activations = qd_silu,
    .lacks_yarn_scale = true,
    .logits_from = QD_HEAD_ONLY,
    .find_misfit = find_misfit,
};

static qd_status adapt_attention(const qd_settings *layer, qd_attention_formula *attention) {
    uint64_t ratio = qd_count_of(layer, RATIO);
    if (ratio != 0 && ratio != SPARSE_RATIO && ratio != HEAVY_RATIO)
        return qd_refuse_setting("compress_ratios other than 0, 4 and 128");
    if (layer->rope.type == QD_ROPE_LONGROPE || layer->rope.type == QD_ROPE_PROPORTIONAL)
        return qd_refuse_setting("this rope_type");
    attention->window = qd_count_of(layer, QD_WINDOW);
    attention->compressor.ratio = attention->indexer.compressor.ratio = ratio;
    attention->indexer.head_dim = qd_count_of(layer, INDEX_DIM);
    if (qd_has(layer, INDEXES)) attention->indexer.n_chosen = qd_count_of(layer, N_CHOSEN);
    if (ratio)
        attention->rotary.rope.theta = layer->values[COMPRESSED_THETA];
    else
        attention->rotary.rope = qd_unscaled_rope(layer->rope.theta);
    return QD_OK;
}

static qd_status adapt(const qd_settings *layer, uint32_t index, qd_formula *formula) {
    (void)index;
    formula->clamp = layer->values[CLAMP];
    formula->streams.count = qd_count_of(layer, N_STREAMS);
    formula->streams.n_sinkhorn_steps = qd_count_of(layer, N_SINKHORN_STEPS);
    formula->streams.epsilon = layer->values[MIX_EPSILON];
    return adapt_attention(layer, &formula->attention);
}

// clang-format off
static const qd_decoder decoder = {
    .formula = {
        .attention = {
            .kind = QD_COMPRESSED_ATTENTION,
            .rotary = {.turns_last = true, .pairs_neighbours = true},
            .sinks = SINKS,
            .indexer = {.queries = INDEX_Q, .weights = INDEX_WEIGHTS,
                        .compressor = {.values = INDEX_KV, .gate = INDEX_GATE, .positions = INDEX_POSITIONS,
                                       .norm = INDEX_NORM},
                        .turns_last = true, .pairs_neighbours = true},
            .compressor = {.values = COMPRESSOR_KV, .gate = COMPRESSOR_GATE,
                           .positions = COMPRESSOR_POSITIONS, .norm = COMPRESSOR_NORM},
            .grouped_output = GROUPED_OUTPUT},
        .experts = {.normalizes = true, .table = EXPERT_TABLE},
        .streams = {.attention = {.weight = ATTENTION_MIX, .base = ATTENTION_BASE, .scale = ATTENTION_SCALE},
                    .ffn = {.weight = FFN_MIX, .base = FFN_BASE, .scale = FFN_SCALE},
                    .head = {.weight = HEAD_MIX, .base = HEAD_BASE, .scale = HEAD_SCALE}}},
    .follows = QD_WORDS("hc_mult"),
    .adapt = adapt,
};
// clang-format on

// clang-format off
const qd_family qd_family_deepseek_v4 = {
    .model_type = "deepseek_v4",
    .model_class = "DeepseekV4ForCausalLM",
    .base_class = "DeepseekV4Model",
    .weights = {weights},
    .left_out = QD_WORDS("*.ffn.gate.bias"),
    .hf = &hf,
    .values = {[QD_HAS_EXPERTS] = true, [QD_GATING] = QD_ROOT_OF_SOFTPLUS, [QD_TURNS_PART] = true,
               [N_MIX_KINDS] = 3},
    .defaults = QD_JSON({
        "max_position_embeddings": 1048576, "num_key_value_heads": 1, "head_dim": 512, "q_lora_rank": 1024,
        "sliding_window": 128, "o_groups": 8, "o_lora_rank": 1024, "index_n_heads": 64, "index_head_dim": 128,
        "index_topk": 512, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "num_hash_layers": 3,
        "compress_rope_theta": 160000, "swiglu_limit": 10, "n_shared_experts": 1, "num_experts_per_tok": 6,
        "routed_scaling_factor": 1.5, "norm_topk_prob": true}),
    .layer_types = QD_WORDS(SPARSE, HEAVY),
    .derive = derive,
    .describe_layer = describe_layer,
    .recall = recall,
    .decoder = &decoder,
    .gguf = &deepseek4,
    .demands = QD_JSON({
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128},
        "compress_rate_csa": 4, "compress_rate_hca": 128, "hc_mult": 4, "num_key_value_heads": 1,
        "n_shared_experts": 1, "scoring_func": "sqrtsoftplus", "norm_topk_prob": true, "mlp_bias": false}),
    .limits = "needs a llama.cpp newer than build 9222",
};
// clang-format on
