/* What transformers computes with a config.json, and the config for a computation. */
#include "computation.h"

#include "arithmetic.h"

#include <math.h>
#include <string.h>

enum { MAX_OWN_FACTS = 10 };

/* What a family does that its settings do not tell, and what its config has beside the usual. */
typedef struct {
    const char *model_type;
    bool always_normalizes, scales_embedding;
    bool has_narrow_ffn;      /* intermediate_size is the experts' */
    bool has_grouped_experts; /* as in grouped_experts.h */
    enum { NO_WINDOW, ONE_WINDOW, SWITCHED_WINDOWS, LISTED_WINDOWS } windows;
    const char *experts_key;
    qd_fact own[MAX_OWN_FACTS]; /* under their keys in the table of facts; it ends with 0 */
} habits;

#define QWEN_EXPERTS QD_FACT_EXPERT_FFN, QD_FACT_NORMALIZES
#define GROUPED_EXPERTS QWEN_EXPERTS, QD_FACT_EXPERT_SCALE, QD_FACT_GATING
#define LATENT QD_FACT_KV_RANK, QD_FACT_QUERY_RANK, QD_FACT_UNTURNED, QD_FACT_VALUE_DIM

static const habits all_habits[] = {
    {"llama", .own = {QD_FACT_QKV_BIASES, QD_FACT_FFN_BIASES}},
    {"mistral", .windows = ONE_WINDOW},
    {"mixtral", .always_normalizes = true, .has_narrow_ffn = true, .windows = ONE_WINDOW,
     .experts_key = "num_local_experts"},
    {"qwen2", .windows = SWITCHED_WINDOWS},
    {"qwen3", .windows = SWITCHED_WINDOWS},
    {"qwen2_moe", .windows = SWITCHED_WINDOWS, .experts_key = "num_experts",
     .own = {QWEN_EXPERTS, QD_FACT_SHARED_FFN}},
    {"qwen3_moe", .windows = SWITCHED_WINDOWS, .experts_key = "num_experts", .own = {QWEN_EXPERTS}},
    {"deepseek_v2", .has_grouped_experts = true, .experts_key = "n_routed_experts",
     .own = {GROUPED_EXPERTS, LATENT}},
    {"deepseek_v3", .has_grouped_experts = true, .experts_key = "n_routed_experts",
     .own = {GROUPED_EXPERTS, LATENT}},
    {"glm4_moe", .has_grouped_experts = true, .experts_key = "n_routed_experts",
     .own = {GROUPED_EXPERTS, QD_FACT_QKV_BIASES, QD_FACT_QK_NORMS}},
    {"glm4_moe_lite", .has_grouped_experts = true},
    {"gpt_oss", .always_normalizes = true, .has_narrow_ffn = true, .windows = LISTED_WINDOWS,
     .experts_key = "num_local_experts", .own = {QD_FACT_QKV_BIASES, QD_FACT_CLAMP}},
    {"gemma", .scales_embedding = true},
    {"gemma2", .scales_embedding = true, .windows = LISTED_WINDOWS,
     .own = {QD_FACT_SCORE_CAP, QD_FACT_LOGIT_CAP}},
    {"gemma3_text", .scales_embedding = true, .windows = LISTED_WINDOWS,
     .own = {QD_FACT_SLIDING_THETA, QD_FACT_LOGIT_CAP}},
};

/* These would change what is computed, in a way for which there is no fact. */
static const qd_demand demands[] = {
    {"use_bidirectional_attention", "[false]"},
    {"swiglu_alpha", "[1.702]"},
    {"moe_layer_freq", "[1]"},
    {"dual_chunk_attention_config", "[]"},
    {0},
};

static const habits *habits_of(const qd_family *family) {
    for (size_t i = 0; family && i < QD_COUNT(all_habits); i++)
        if (strcmp(all_habits[i].model_type, family->model_type) == 0) return &all_habits[i];
    return NULL;
}

static bool is_family(const qd_family *family, const char *model_type) {
    return strcmp(family->model_type, model_type) == 0;
}

static const char *activation_key(const qd_family *family) {
    return family->activation_key ? family->activation_key : "hidden_act";
}

static qd_status read_ffn(const qd_settings *s, double *facts) {
    facts[QD_FACT_FFN_BIASES] = qd_has(s, QD_HAS_FFN_BIASES) || qd_has(s, QD_HAS_EXPERT_BIASES);
    if (is_family(s->family, "gpt_oss")) {
        facts[QD_FACT_ACTIVATION] = QD_QUICK_GELU;
        facts[QD_FACT_UP_OFFSET] = facts[QD_FACT_SINKS] = 1;
        facts[QD_FACT_CLAMP] = 7;
        return qd_read_positive(s->config, "swiglu_limit", &facts[QD_FACT_CLAMP]);
    }
    const char *key = activation_key(s->family), *name = qd_json_get_string(s->config, key);
    facts[QD_FACT_ACTIVATION] = habits_of(s->family)->scales_embedding ? QD_TANH_GELU : QD_SILU;
    if (name && qd_find_activation(key, name, &facts[QD_FACT_ACTIVATION]) != QD_OK)
        return qd_fail("%s; use another config", qd_message());
    return QD_OK;
}

static void read_attention(const qd_settings *s, double *facts) {
    const qd_rope *rope = &s->rope;
    facts[QD_FACT_THETA] = rope->theta;
    facts[QD_FACT_ROPE_TYPE] = rope->type;
    facts[QD_FACT_ROPE_FACTOR] = rope->factor;
    facts[QD_FACT_ORIGINAL_CONTEXT] = rope->original_context;
    facts[QD_FACT_LOW_TURNS] = rope->low_turns;
    facts[QD_FACT_HIGH_TURNS] = rope->high_turns;
    facts[QD_FACT_TRUNCATES] = rope->truncates;
    facts[QD_FACT_ATTENTION_FACTOR] = rope->attention_factor;
    facts[QD_FACT_SCORE_SCALE] =
        1 / sqrt(s->values[qd_has(s, QD_SCORE_DIVISOR) ? QD_SCORE_DIVISOR : QD_HEAD_DIM]);
    if (!qd_has(s, QD_KV_RANK)) return;
    facts[QD_FACT_QK_NORMS] = true;
    facts[QD_FACT_KEY_HEADS] = facts[QD_FACT_HEADS];
    facts[QD_FACT_SCORE_SCALE] *= pow(qd_yarn_scale(rope->factor, rope->mscale_all_dim), 2);
}

static qd_status read_router(const qd_settings *s, double *facts) {
    const habits *h = habits_of(s->family);
    bool normalizes = qd_has(s, QD_NORMALIZES_EXPERTS);
    if (!h->has_grouped_experts) QD_TRY(qd_read_flag(s->config, "norm_topk_prob", &normalizes));
    /* DeepSeek V2's code leaves the scale out where it normalizes, and transformers never normalizes. */
    if (normalizes && is_family(s->family, "deepseek_v2"))
        return qd_fail(
            "norm_topk_prob is true, which DeepSeek V2's runtimes do not agree on; use another config");
    facts[QD_FACT_NORMALIZES] = normalizes || h->always_normalizes;
    if (facts[QD_FACT_GATING] == 0) facts[QD_FACT_GATING] = QD_SOFTMAX;
    facts[QD_FACT_GROUP_BEST] = facts[QD_FACT_GATING] == QD_SIGMOID ? 2 : 1;
    return QD_OK;
}

static qd_status read_layers(const qd_settings *s, qd_computation *c) {
    QD_TRY(qd_find_window(s, &(uint64_t){0}));
    for (uint32_t i = 0; i < qd_count_layers(c); i++) {
        qd_settings layer = qd_settings_of_layer(s, i);
        c->slides[i] = qd_has(&layer, QD_SLIDES) && habits_of(s->family)->windows != NO_WINDOW;
        c->is_routed[i] = qd_has(&layer, QD_IS_ROUTED);
    }
    if (qd_count_flagged(c, c->slides) == 0 || !json_object_object_get(s->config, "sliding_window"))
        return QD_OK;
    return qd_read_count(s->config, "sliding_window", &c->facts[QD_FACT_WINDOW]);
}

static qd_status check_demands(const qd_settings *s) {
    const qd_demand *unmet;
    QD_TRY(qd_find_unmet(s->config, demands, &unmet));
    const char *key = unmet ? unmet->key : NULL;
    bool has_biases = qd_has(s, QD_HAS_QKV_BIASES);
    if (!qd_starts_with(s->family->model_type, "qwen2") && !qd_starts_with(s->family->model_type, "mi") &&
        qd_json_get_flag(s->config, "attention_bias", has_biases) != has_biases)
        key = "attention_bias";
    if (!key) return QD_OK;
    return qd_fail("%s is %s, which Megatron cannot follow in this family; use another config", key,
                   qd_value_figure(json_object_object_get(s->config, key)).text);
}

qd_status qd_computation_of_config(json_object *config, qd_computation *c) {
    const qd_family *family = qd_family_of(config);
    if (!habits_of(family))
        return qd_fail(
            "`qdist families` lists no Megatron form for its model_type; a .safetensors or .qd file, "
            "written without --like, keeps the source's names");
    qd_settings s;
    QD_TRY(qd_read_settings(&s, family, config));
    QD_TRY(check_demands(&s));
    memset(c, 0, sizeof *c);
    double *facts = c->facts;
    for (qd_fact fact = 0; fact < QD_N_FACTS; fact++) facts[fact] = s.values[qd_facts[fact].setting];
    facts[QD_FACT_EMBEDDING_SCALE] = habits_of(family)->scales_embedding ? sqrt(facts[QD_FACT_HIDDEN]) : 1;
    facts[QD_FACT_LOGIT_SCALE] = 1;
    read_attention(&s, facts);
    QD_TRY(read_ffn(&s, facts));
    if (qd_has(&s, QD_HAS_EXPERTS)) QD_TRY(read_router(&s, facts));
    QD_TRY(read_layers(&s, c));
    qd_simplify_computation(c);
    return QD_OK;
}

static const char *choose_model_type(const qd_computation *c, const char *class_name) {
    const double *facts = c->facts;
    bool is_sigmoid = facts[QD_FACT_GATING] == QD_SIGMOID, has_qk_norms = facts[QD_FACT_QK_NORMS] != 0;
    if (facts[QD_FACT_POST_NORMS] != 0) return has_qk_norms ? "gemma3_text" : "gemma2";
    if (facts[QD_FACT_EMBEDDING_SCALE] == sqrt(facts[QD_FACT_HIDDEN])) return "gemma";
    if (facts[QD_FACT_KV_RANK] != 0)
        return facts[QD_FACT_GATING] == QD_SOFTMAX ? "deepseek_v2" : "deepseek_v3";
    if (facts[QD_FACT_SINKS] != 0) return "gpt_oss";
    if (is_sigmoid) return "glm4_moe";
    if (facts[QD_FACT_SHARED_FFN] != 0) return "qwen2_moe";
    if (facts[QD_FACT_EXPERTS] != 0) return has_qk_norms ? "qwen3_moe" : "mixtral";
    if (has_qk_norms) return "qwen3";
    if (facts[QD_FACT_QKV_BIASES] != 0) return facts[QD_FACT_OUTPUT_BIAS] != 0 ? "llama" : "qwen2";
    return facts[QD_FACT_WINDOW] != 0 || qd_starts_with(class_name, "Mistral") ? "mistral" : "llama";
}

const qd_family *qd_choose_family(const qd_computation *c, const char *class_name) {
    const char *model_type = choose_model_type(c, class_name);
    const qd_family *const *family = qd_families;
    while (!is_family(*family, model_type)) family++;
    return *family;
}

static void add_fact(qd_text *members, const qd_computation *c, qd_fact fact) {
    qd_add_member(members, qd_facts[fact].hf, "%s", qd_fact_figure(c, fact).text);
}

static void add_real(qd_text *members, const char *key, double number) {
    qd_add_member(members, key, "%s", qd_real_figure(number).text);
}

static void write_yarn(const qd_computation *c, qd_text *members) {
    const double *facts = c->facts;
    double mscale, mscale_all_dim;
    qd_find_mscales(c, &mscale, &mscale_all_dim);
    add_real(members, "beta_slow", facts[QD_FACT_LOW_TURNS]);
    add_real(members, "beta_fast", facts[QD_FACT_HIGH_TURNS]);
    if (facts[QD_FACT_TRUNCATES] == 0) add_fact(members, c, QD_FACT_TRUNCATES);
    if (mscale_all_dim != 0) {
        add_real(members, "mscale", mscale);
        add_real(members, "mscale_all_dim", mscale_all_dim);
    }
    /* transformers heeds the two only if neither is 0. */
    if (mscale_all_dim != 0 ? mscale == 0 : mscale != 1) add_fact(members, c, QD_FACT_ATTENTION_FACTOR);
}

/* With the keys of transformers 4, which later versions and other runtimes read too. */
static void write_rope(const qd_computation *c, const qd_family *family, qd_text *members) {
    const double *facts = c->facts;
    add_fact(members, c, QD_FACT_THETA);
    if (facts[QD_FACT_KV_RANK] != 0)
        qd_add_member(members, "qk_rope_head_dim", "%.0f", facts[QD_FACT_ROTARY]);
    if (family->values[QD_TURNS_PART] != 0)
        add_real(members, "partial_rotary_factor", facts[QD_FACT_ROTARY] / fmax(facts[QD_FACT_HEAD_DIM], 1));
    if (facts[QD_FACT_ROPE_TYPE] == QD_ROPE_DEFAULT && !is_family(family, "gpt_oss")) return;
    qd_add_member(members, "rope_scaling", "{\"rope_type\": %s", qd_fact_figure(c, QD_FACT_ROPE_TYPE).text);
    if (facts[QD_FACT_ROPE_TYPE] != QD_ROPE_DEFAULT) add_real(members, "factor", facts[QD_FACT_ROPE_FACTOR]);
    if (facts[QD_FACT_ORIGINAL_CONTEXT] != 0) add_fact(members, c, QD_FACT_ORIGINAL_CONTEXT);
    if (facts[QD_FACT_ROPE_TYPE] == QD_ROPE_YARN) write_yarn(c, members);
    if (facts[QD_FACT_ROPE_TYPE] == QD_ROPE_LLAMA3) {
        add_real(members, "low_freq_factor", facts[QD_FACT_LOW_TURNS]);
        add_real(members, "high_freq_factor", facts[QD_FACT_HIGH_TURNS]);
    }
    qd_text_add(members, "}");
}

static void write_windows(const qd_computation *c, const habits *h, qd_text *members) {
    bool has_window = c->facts[QD_FACT_WINDOW] != 0;
    if (h->windows == NO_WINDOW) return;
    if (h->windows == SWITCHED_WINDOWS)
        qd_add_member(members, "use_sliding_window", has_window ? "true" : "false");
    if (has_window || h->windows == ONE_WINDOW) add_fact(members, c, QD_FACT_WINDOW);
    if (h->windows == LISTED_WINDOWS || (h->windows == SWITCHED_WINDOWS && has_window))
        qd_add_layer_list(members, "layer_types", c, c->slides, "\"sliding_attention\"",
                          "\"full_attention\"");
}

static void write_grouped_experts(const qd_computation *c, qd_text *members) {
    const double *facts = c->facts;
    uint32_t n_dense = 0;
    while (n_dense < qd_count_layers(c) && !c->is_routed[n_dense]) n_dense++;
    qd_add_member(members, "first_k_dense_replace", "%u", n_dense);
    qd_add_member(members, "n_shared_experts", "%.0f",
                  fmax(1, floor(facts[QD_FACT_SHARED_FFN] / facts[QD_FACT_EXPERT_FFN])));
    qd_add_member(members, "n_group", "%.0f", fmax(facts[QD_FACT_GROUPS], 1));
    qd_add_member(members, "topk_group", "%.0f", fmax(facts[QD_FACT_USED_GROUPS], 1));
    qd_add_member(members, "topk_method", "\"%s\"",
                  facts[QD_FACT_GATING] == QD_SIGMOID ? "noaux_tc"
                  : facts[QD_FACT_GROUPS] != 0        ? "group_limited_greedy"
                                                      : "greedy");
    qd_add_member(members, "num_nextn_predict_layers", "%.0f", facts[QD_FACT_PREDICTION_LAYERS]);
}

static void write_mixture(const qd_computation *c, const habits *h, qd_text *members) {
    qd_add_member(members, h->experts_key, "%.0f", c->facts[QD_FACT_EXPERTS]);
    add_fact(members, c, QD_FACT_USED_EXPERTS);
    if (h->has_grouped_experts) write_grouped_experts(c, members);
    if (!qd_starts_with(h->model_type, "qwen")) return;
    qd_add_member(members, "mlp_only_layers", "[");
    for (uint32_t i = 0, n_listed = 0; i < qd_count_layers(c); i++)
        if (!c->is_routed[i]) qd_text_format(members, "%s%u", n_listed++ ? ", " : "", i);
    qd_text_add(members, "]");
}

void qd_write_config(const qd_computation *c, const qd_family *family, qd_text *members) {
    static const qd_fact usual[] = {QD_FACT_VOCABULARY, QD_FACT_CONTEXT,   QD_FACT_LAYERS,  QD_FACT_HIDDEN,
                                    QD_FACT_HEADS,      QD_FACT_KEY_HEADS, QD_FACT_EPSILON, QD_FACT_IS_TIED};
    const habits *h = habits_of(family);
    const double *facts = c->facts;
    bool has_experts = facts[QD_FACT_EXPERTS] != 0;
    qd_add_member(members, "architectures", "[\"%s\"]", family->model_class);
    qd_add_member(members, "model_type", "\"%s\"", family->model_type);
    for (size_t i = 0; i < QD_COUNT(usual); i++) add_fact(members, c, usual[i]);
    if (facts[QD_FACT_KV_RANK] == 0) add_fact(members, c, QD_FACT_HEAD_DIM);
    qd_add_member(members, "intermediate_size", "%.0f",
                  facts[h->has_narrow_ffn && has_experts ? QD_FACT_EXPERT_FFN : QD_FACT_FFN]);
    if (!is_family(family, "gpt_oss"))
        qd_add_member(members, activation_key(family), "%s", qd_fact_figure(c, QD_FACT_ACTIVATION).text);
    for (const qd_fact *fact = h->own; *fact; fact++) add_fact(members, c, *fact);
    if (is_family(family, "qwen2_moe"))
        qd_add_member(members, "qkv_bias", "%s", qd_fact_figure(c, QD_FACT_QKV_BIASES).text);
    if (facts[QD_FACT_POST_NORMS] != 0)
        qd_add_member(members, "query_pre_attn_scalar", "%.0f",
                      fmin(pow(facts[QD_FACT_SCORE_SCALE], -2), 1e9));
    write_rope(c, family, members);
    write_windows(c, h, members);
    if (h->experts_key && has_experts) write_mixture(c, h, members);
}
