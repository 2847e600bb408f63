/* What Megatron Core computes with its settings, and with those that the trainers' model classes add. */
#include "computation.h"

#include "settings_dialects.h"

#include <math.h>
#include <string.h>

enum { MAX_COUNT = 1 << 24, LLAMA3_CONTEXT = 8192 };

/* With any other value, no family of transformers computes the same. */
static const qd_demand demands[] = {
    {"normalization", QD_JSON(["RMSNorm"])},
    {"gated_linear_unit", "[true]"},
    {"position_embedding_type", QD_JSON([ "rope", "yarn" ])},
    {"apply_residual_connection_post_layernorm", "[false]"},
    {"softmax_type", QD_JSON([ "vanilla", "learnable" ])},
    {"qk_l2_norm", "[false]"},
    {"attention_output_gate", "[false]"},
    {"experimental_attention_variant", "[]"},
    {"attention_chunk_size", "[]"},
    {"mrope_section", "[]"},
    {"rotary_base_per_layer", "[]"},
    {"rope_type", QD_JSON([ "rope", "yarn" ])},
    {"is_hybrid_model", "[false]"},
    {"hybrid_override_pattern", "[]"},
    {"hybrid_layer_pattern", "[]"},
    {"heterogeneous_layers_config_path", "[]"},
    {"heterogeneous_layers_config_encoded_json", "[]"},
    {"enable_mhc_connections", "[false]"},
    {"enable_hyper_connections", "[false]"},
    /* NeMo 1's own layers. */
    {"transformer_block_type", QD_JSON(["pre_ln"])},
    {"normalize_attention_scores", "[true]"},
    {"headscale", "[false]"},
    {"drop_layers", "[[]]"},
    {0},
};

static const qd_demand mixture_demands[] = {
    {"moe_router_score_function", QD_JSON([ "softmax", "sigmoid" ])},
    {"moe_router_topk_limited_devices", "[]"},
    {"moe_apply_probs_on_input", "[false]"},
    {"moe_latent_size", "[]"},
    {"moe_n_hash_layers", "[0]"},
    {0},
};

static const qd_demand latent_demands[] = {{"rotary_interleaved", "[false]"}, {"rotary_percent", "[1]"}, {0}};

/* The first failure sticks. */
typedef struct {
    const json_object *values;
    qd_megatron_trainer trainer;
    int gemma; /* its generation, or 0 */
    qd_computation *c;
    double *facts;
    qd_status status;
} reader;

static json_object *value_of(const reader *r, const char *key) {
    return json_object_object_get(r->values, key);
}

static void reject(reader *r, const char *key, const char *expected) {
    if (r->status == QD_OK) r->status = qd_fail("%s is not %s; mend it", key, expected);
}

static void refuse(reader *r, const char *key, const char *circumstance) {
    if (r->status != QD_OK) return;
    r->status =
        qd_fail("%s is %s%s, and none of the families that qdist converts computes that; " QD_KEEP_NAMES, key,
                qd_value_figure(value_of(r, key)).text, circumstance);
}

static void check_demands(reader *r, const qd_demand *list) {
    const qd_demand *unmet = NULL;
    if (r->status == QD_OK) r->status = qd_find_unmet(r->values, list, &unmet);
    if (unmet) refuse(r, unmet->key, "");
}

static double as_number(reader *r, const char *key, json_object *value, double otherwise) {
    if (!value) return otherwise;
    double number = json_object_get_double(value);
    bool is_number =
        json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
    if (is_number && number >= 0 && number < 1e30) return number;
    reject(r, key, "a number from 0 up");
    return otherwise;
}

static double as_count(reader *r, const char *key, json_object *value, double otherwise) {
    double number = as_number(r, key, value, otherwise);
    if (number <= MAX_COUNT && number == floor(number)) return number;
    reject(r, key, "a count up to 16777216");
    return otherwise;
}

static double number(reader *r, const char *key, double otherwise) {
    return as_number(r, key, value_of(r, key), otherwise);
}

static double count(reader *r, const char *key, double otherwise) {
    return as_count(r, key, value_of(r, key), otherwise);
}

static double positive(reader *r, const char *key, double otherwise) {
    double value = number(r, key, otherwise);
    if (value > 1e-30) return value;
    reject(r, key, "a number above 0");
    return 1;
}

static bool flag(reader *r, const char *key, bool otherwise) {
    if (value_of(r, key) && !json_object_is_type(value_of(r, key), json_type_boolean))
        reject(r, key, "true or false");
    return qd_json_get_flag(r->values, key, otherwise);
}

static bool is_word(json_object *value, const char *word) {
    const char *text = qd_json_as_string(value);
    return text && strcmp(text, word) == 0;
}

static json_object *item(const reader *r, const char *key, size_t index) {
    json_object *list = value_of(r, key);
    return index < qd_json_length(list) ? json_object_array_get_idx(list, index) : NULL;
}

static bool is_list(const reader *r, const char *key) {
    return json_object_is_type(value_of(r, key), json_type_array);
}

/* A setting for the layers is a list of 0 and 1, or a period. This gives 0 for a list, which it reads. */
static uint32_t read_layer_list(reader *r, const char *key, bool *flags) {
    if (!is_list(r, key)) {
        double period = count(r, key, 1);
        if (period == 0) reject(r, key, "a period or a list");
        return (uint32_t)fmax(period, 1);
    }
    if (qd_json_length(value_of(r, key)) < qd_count_layers(r->c)) reject(r, key, "as long as num_layers");
    for (uint32_t i = 0; i < qd_count_layers(r->c); i++) {
        json_object *entry = item(r, key, i);
        flags[i] = json_object_is_type(entry, json_type_boolean) ? json_object_get_boolean(entry)
                                                                 : as_count(r, key, entry, 0) != 0;
    }
    return 0;
}

static void read_plain_facts(reader *r) {
    r->facts[QD_FACT_KV_RANK] = flag(r, "multi_latent_attention", false);
    r->facts[QD_FACT_EXPERTS] = count(r, "num_moe_experts", 0);
    for (qd_fact fact = 0; fact < QD_N_FACTS; fact++) {
        const qd_fact_row *row = &qd_facts[fact];
        if (!row->is_megatrons || !qd_is_in_scope(r->c, fact)) continue;
        double otherwise = json_object_object_get_ex(r->values, row->megatron, NULL) ? 0 : row->otherwise;
        r->facts[fact] = row->kind == QD_FLAG_FACT   ? flag(r, row->megatron, otherwise != 0)
                         : row->kind == QD_REAL_FACT ? number(r, row->megatron, otherwise)
                                                     : count(r, row->megatron, otherwise);
    }
    for (qd_fact fact = QD_FACT_LAYERS; fact <= QD_FACT_HEADS; fact++)
        if (r->facts[fact] == 0) reject(r, qd_facts[fact].megatron, "a count above 0");
    if (r->facts[QD_FACT_LAYERS] > QD_MAX_LAYERS) reject(r, "num_layers", "within the limit of 16384");
}

static void derive_sizes(reader *r) {
    double *facts = r->facts;
    if (facts[QD_FACT_KEY_HEADS] == 0 || facts[QD_FACT_KV_RANK] != 0)
        facts[QD_FACT_KEY_HEADS] = facts[QD_FACT_HEADS];
    if (facts[QD_FACT_HEAD_DIM] == 0)
        facts[QD_FACT_HEAD_DIM] = floor(facts[QD_FACT_HIDDEN] / facts[QD_FACT_HEADS]);
    if (facts[QD_FACT_FFN] == 0) facts[QD_FACT_FFN] = 4 * facts[QD_FACT_HIDDEN];
    if (facts[QD_FACT_EXPERT_FFN] == 0) facts[QD_FACT_EXPERT_FFN] = facts[QD_FACT_FFN];
    facts[QD_FACT_FFN_BIASES] = facts[QD_FACT_OUTPUT_BIAS];
    facts[QD_FACT_QKV_BIASES] = fmax(facts[QD_FACT_QKV_BIASES], facts[QD_FACT_OUTPUT_BIAS]);
    facts[QD_FACT_SINKS] = is_word(value_of(r, "softmax_type"), "learnable");
    /* NeMo 1 may leave this as a reference to the sequence length. */
    if (qd_json_get(r->values, "max_position_embeddings", json_type_int))
        facts[QD_FACT_CONTEXT] = fmax(facts[QD_FACT_CONTEXT], count(r, "max_position_embeddings", 0));
}

static void read_activation(reader *r) {
    const char *name = qd_target_of(value_of(r, "activation_func"));
    if (r->status == QD_OK &&
        qd_find_activation("activation_func", name, &r->facts[QD_FACT_ACTIVATION]) != QD_OK)
        r->status = qd_fail("%s; " QD_KEEP_NAMES, qd_message());
    /* The fused kernel approximates it. */
    if (r->facts[QD_FACT_ACTIVATION] == QD_GELU && flag(r, "bias_activation_fusion", false))
        r->facts[QD_FACT_ACTIVATION] = QD_TANH_GELU;
}

static void read_scales(reader *r) {
    double *facts = r->facts, scale = 1 / sqrt(fmax(facts[QD_FACT_HEAD_DIM], 1));
    bool scales_embedding = r->trainer == QD_NEMO_1 ? flag(r, "apply_embedding_scaling", false) : r->gemma;
    facts[QD_FACT_EMBEDDING_SCALE] = scales_embedding ? sqrt(facts[QD_FACT_HIDDEN]) : 1;
    facts[QD_FACT_LOGIT_SCALE] = 1;
    if (flag(r, "use_mup", false)) {
        facts[QD_FACT_EMBEDDING_SCALE] *= positive(r, "mup_embedding_mult", 1);
        facts[QD_FACT_LOGIT_SCALE] = positive(r, "mup_output_mult", 1);
        if (facts[QD_FACT_LOGIT_SCALE] == 1)
            facts[QD_FACT_LOGIT_SCALE] =
                positive(r, "mup_base_hidden_size", facts[QD_FACT_HIDDEN]) / facts[QD_FACT_HIDDEN];
        scale = sqrt(positive(r, "mup_base_head_dim", 1)) /
                pow(facts[QD_FACT_HEAD_DIM], number(r, "mup_attn_scale_power", 1));
    }
    facts[QD_FACT_SCORE_SCALE] = positive(r, "softmax_scale", scale);
    facts[QD_FACT_POST_NORMS] = r->gemma >= 2;
    if (r->gemma == 3) facts[QD_FACT_QK_NORMS] = true;
    if (r->gemma != 2) return;
    facts[QD_FACT_SCORE_SCALE] = 1 / sqrt(positive(r, "query_pre_attn_scalar", 0));
    facts[QD_FACT_SCORE_CAP] = number(r, "attn_logit_softcapping", 0);
    facts[QD_FACT_LOGIT_CAP] = number(r, "final_logit_softcapping", 0);
}

/* It has its own rope, and scales its scores by YaRN's factor even without YaRN. */
static void read_latent_rope(reader *r) {
    double *facts = r->facts, factor = positive(r, "rotary_scaling_factor", 40);
    double all_dim_scale = qd_yarn_scale(factor, number(r, "mscale_all_dim", 0));
    check_demands(r, latent_demands);
    facts[QD_FACT_ROTARY] = count(r, "qk_pos_emb_head_dim", 64);
    facts[QD_FACT_HEAD_DIM] = facts[QD_FACT_UNTURNED] + facts[QD_FACT_ROTARY];
    facts[QD_FACT_SCORE_SCALE] = all_dim_scale * all_dim_scale / sqrt(fmax(facts[QD_FACT_HEAD_DIM], 1));
    if (is_word(value_of(r, "rope_type"), "rope")) return;
    facts[QD_FACT_ROPE_TYPE] = QD_ROPE_YARN;
    facts[QD_FACT_ROPE_FACTOR] = factor;
    facts[QD_FACT_ORIGINAL_CONTEXT] = count(r, "original_max_position_embeddings", 4096);
    facts[QD_FACT_LOW_TURNS] = positive(r, "beta_slow", QD_USUAL_BETA_SLOW);
    facts[QD_FACT_HIGH_TURNS] = positive(r, "beta_fast", QD_USUAL_BETA_FAST);
    facts[QD_FACT_TRUNCATES] = true;
    facts[QD_FACT_ATTENTION_FACTOR] = qd_yarn_scale(factor, number(r, "mscale", 1)) / all_dim_scale;
}

static void read_yarn(reader *r) {
    double *facts = r->facts, factor = positive(r, "yarn_rotary_scaling_factor", 1);
    if (facts[QD_FACT_ROTARY] != facts[QD_FACT_HEAD_DIM]) refuse(r, "rotary_percent", " with YaRN");
    facts[QD_FACT_ROPE_TYPE] = QD_ROPE_YARN;
    facts[QD_FACT_ROPE_FACTOR] = factor;
    facts[QD_FACT_ORIGINAL_CONTEXT] = count(r, "yarn_original_max_position_embeddings", 4096);
    facts[QD_FACT_LOW_TURNS] = positive(r, "yarn_beta_slow", QD_USUAL_BETA_SLOW);
    facts[QD_FACT_HIGH_TURNS] = positive(r, "yarn_beta_fast", QD_USUAL_BETA_FAST);
    facts[QD_FACT_TRUNCATES] = flag(r, "yarn_correction_range_round_to_int", true);
    facts[QD_FACT_ATTENTION_FACTOR] = qd_yarn_scale(factor, 1);
    if (value_of(r, "yarn_mscale") && value_of(r, "yarn_mscale_all_dim"))
        facts[QD_FACT_ATTENTION_FACTOR] = qd_yarn_scale(factor, number(r, "yarn_mscale", 1)) /
                                          qd_yarn_scale(factor, number(r, "yarn_mscale_all_dim", 0));
}

static void read_llama3(reader *r) {
    r->facts[QD_FACT_ROPE_TYPE] = QD_ROPE_LLAMA3;
    r->facts[QD_FACT_ROPE_FACTOR] = positive(r, "rope_scaling_factor", 8);
    r->facts[QD_FACT_ORIGINAL_CONTEXT] = count(r, "old_context_len", LLAMA3_CONTEXT);
    r->facts[QD_FACT_LOW_TURNS] = positive(r, "low_freq_factor", 1);
    r->facts[QD_FACT_HIGH_TURNS] = positive(r, "high_freq_factor", 4);
}

static void read_gemma3_ropes(reader *r) {
    if (qd_json_length(value_of(r, "rotary_base")) != 2) reject(r, "rotary_base", "a pair of numbers");
    r->facts[QD_FACT_SLIDING_THETA] = as_number(r, "rotary_base", item(r, "rotary_base", 0), 0);
    r->facts[QD_FACT_THETA] = as_number(r, "rotary_base", item(r, "rotary_base", 1), 0);
    r->facts[QD_FACT_ROPE_TYPE] = QD_ROPE_LINEAR;
    r->facts[QD_FACT_ROPE_FACTOR] = positive(r, "rope_scaling_factor", 1);
}

static void read_rope(reader *r) {
    double *facts = r->facts;
    facts[QD_FACT_ROTARY] = floor(facts[QD_FACT_HEAD_DIM] * fmin(positive(r, "rotary_percent", 1), 1));
    facts[QD_FACT_ATTENTION_FACTOR] = 1;
    if (r->gemma != 3) facts[QD_FACT_THETA] = positive(r, "rotary_base", 1e4);
    if (r->gemma == 3)
        read_gemma3_ropes(r);
    else if (facts[QD_FACT_KV_RANK] != 0)
        read_latent_rope(r);
    else if (is_word(value_of(r, "position_embedding_type"), "yarn"))
        read_yarn(r);
    else if (flag(r, "rope_scaling", false))
        read_llama3(r);
    double interpolation = positive(r, "seq_len_interpolation_factor", 1);
    if (interpolation == 1 || facts[QD_FACT_KV_RANK] != 0) return;
    if (facts[QD_FACT_ROPE_TYPE] != QD_ROPE_DEFAULT)
        refuse(r, "seq_len_interpolation_factor", " on top of another scaling");
    facts[QD_FACT_ROPE_TYPE] = QD_ROPE_LINEAR;
    facts[QD_FACT_ROPE_FACTOR] = interpolation;
}

static void check_every_layer_turns(reader *r) {
    if (!value_of(r, "no_rope_freq")) return;
    bool skips[QD_MAX_LAYERS] = {0};
    uint32_t period = read_layer_list(r, "no_rope_freq", skips);
    if (period ? period <= qd_count_layers(r->c) : qd_count_flagged(r->c, skips) > 0)
        refuse(r, "no_rope_freq", "");
}

/* The pattern is a word for each layer, or how many slide and then how many do not. NeMo leaves the query's
 * own key out of the window's size. */
static void read_gemma3_windows(reader *r) {
    static const char key[] = "interleaved_attn_pattern";
    r->facts[QD_FACT_WINDOW] = count(r, "window_size", 0) + (r->trainer == QD_NEMO_2);
    if (qd_json_as_string(item(r, key, 0))) {
        for (uint32_t i = 0; i < qd_count_layers(r->c); i++)
            r->c->slides[i] = is_word(item(r, key, i), "sliding_attention");
        return;
    }
    double n_sliding = as_count(r, key, item(r, key, 0), 5), n_full = as_count(r, key, item(r, key, 1), 1);
    for (uint32_t i = 0; i < qd_count_layers(r->c); i++)
        r->c->slides[i] = fmod(i, fmax(n_sliding + n_full, 1)) < n_sliding;
}

/* window_size has the keys before the query's own, and those after it. -1 is no limit. */
static void read_windows(reader *r) {
    static const char key[] = "window_size";
    if (!value_of(r, key)) return;
    if (qd_json_length(value_of(r, key)) != 2) reject(r, key, "a pair of counts");
    if (r->status != QD_OK || json_object_get_double(item(r, key, 0)) < 0) return;
    if (json_object_get_double(item(r, key, 1)) > 0) refuse(r, key, " to look ahead");
    r->facts[QD_FACT_WINDOW] = as_count(r, key, item(r, key, 0), 0) + 1;
    uint32_t period = UINT32_MAX;
    if (value_of(r, "window_attn_skip_freq"))
        period = read_layer_list(r, "window_attn_skip_freq", r->c->slides);
    for (uint32_t i = 0; period && i < qd_count_layers(r->c); i++) r->c->slides[i] = (i + 1) % period != 0;
    /* NeMo's Gemma 2 slides in the layers in which Google's does not. */
    for (uint32_t i = 0; r->gemma == 2 && i < qd_count_layers(r->c); i++)
        r->c->slides[i] = i % 2 == (r->trainer != QD_BRIDGE);
}

/* These ways of balancing the load choose other experts outside training too. */
static void check_balancing(reader *r) {
    static const char key[] = "moe_router_load_balancing_type";
    for (size_t i = 0; i == 0 || i < qd_json_length(value_of(r, key)); i++) {
        json_object *type = is_list(r, key) ? item(r, key, i) : value_of(r, key);
        if (is_word(type, "sinkhorn") || is_word(type, "quantile_balancing")) refuse(r, key, "");
    }
}

static void read_mixture(reader *r) {
    double *facts = r->facts;
    check_demands(r, mixture_demands);
    check_balancing(r);
    uint32_t period = read_layer_list(r, "moe_layer_freq", r->c->is_routed);
    for (uint32_t i = 0; period && i < qd_count_layers(r->c); i++) r->c->is_routed[i] = i % period == 0;
    bool is_sigmoid = is_word(value_of(r, "moe_router_score_function"), "sigmoid");
    facts[QD_FACT_GATING] = is_sigmoid ? QD_SIGMOID : QD_SOFTMAX;
    facts[QD_FACT_NORMALIZES] =
        is_sigmoid ? facts[QD_FACT_USED_EXPERTS] > 1 : !flag(r, "moe_router_pre_softmax", false);
    facts[QD_FACT_GROUP_BEST] = floor(facts[QD_FACT_USED_EXPERTS] / fmax(facts[QD_FACT_USED_GROUPS], 1));
}

static int gemma_generation(const char *class_name) {
    if (qd_starts_with(class_name, "Gemma3")) return 3;
    if (qd_starts_with(class_name, "Gemma2")) return 2;
    return qd_starts_with(class_name, "Gemma") || qd_starts_with(class_name, "CodeGemma");
}

qd_status qd_computation_of_settings(const json_object *values, qd_megatron_trainer trainer,
                                     qd_computation *c) {
    memset(c, 0, sizeof *c);
    reader r = {.values = values,
                .trainer = trainer,
                .gemma = gemma_generation(qd_class_of_settings(values)),
                .c = c,
                .facts = c->facts};
    check_demands(&r, demands);
    if (!flag(&r, "gated_linear_unit", false)) refuse(&r, "gated_linear_unit", "");
    read_plain_facts(&r);
    QD_TRY(r.status);
    derive_sizes(&r);
    read_activation(&r);
    read_scales(&r);
    read_rope(&r);
    check_every_layer_turns(&r);
    (r.gemma == 3 ? read_gemma3_windows : read_windows)(&r);
    if (c->facts[QD_FACT_EXPERTS] != 0) read_mixture(&r);
    qd_simplify_computation(c);
    return r.status;
}
