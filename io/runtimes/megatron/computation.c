/* The table of facts, and comparing them. */
#include "computation.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// clang-format off
#define REAL .kind = QD_REAL_FACT
#define FLAG .kind = QD_FLAG_FACT
#define WORD .kind = QD_WORD_FACT
#define LATENT .scope = QD_IN_LATENT
#define MIXTURE .scope = QD_IN_MIXTURE
#define PLAIN(value) .is_megatrons = true, .otherwise = (value)

const qd_fact_row qd_facts[QD_N_FACTS] = {
    [QD_FACT_LAYERS] = {"num_layers", "num_hidden_layers", .setting = QD_N_LAYERS, PLAIN(0)},
    [QD_FACT_HIDDEN] = {"hidden_size", "hidden_size", .setting = QD_HIDDEN, PLAIN(0)},
    [QD_FACT_HEADS] = {"num_attention_heads", "num_attention_heads", .setting = QD_N_HEADS, PLAIN(0)},
    [QD_FACT_KV_RANK] = {"kv_lora_rank", "kv_lora_rank", LATENT, .setting = QD_KV_RANK, PLAIN(512)},
    [QD_FACT_QUERY_RANK] = {"q_lora_rank", "q_lora_rank", LATENT, .setting = QD_QUERY_RANK, PLAIN(512)},
    [QD_FACT_UNTURNED] = {"qk_head_dim", "qk_nope_head_dim", LATENT, .setting = QD_UNTURNED, PLAIN(128)},
    [QD_FACT_VALUE_DIM] = {"v_head_dim", "v_head_dim", LATENT, .setting = QD_VALUE_DIM, PLAIN(128)},
    [QD_FACT_KEY_HEADS] = {"num_query_groups", "num_key_value_heads", .setting = QD_N_KEY_HEADS, PLAIN(0)},
    [QD_FACT_HEAD_DIM] = {"kv_channels", "head_dim", .setting = QD_HEAD_DIM, PLAIN(0)},
    [QD_FACT_EPSILON] = {"layernorm_epsilon", "rms_norm_eps", REAL, .setting = QD_NORM_EPSILON, PLAIN(1e-5)},
    [QD_FACT_IS_TIED] = {"share_embeddings_and_output_weights", "tie_word_embeddings", FLAG,
                         .setting = QD_IS_TIED, PLAIN(true)},
    [QD_FACT_QKV_BIASES] = {"add_qkv_bias", "attention_bias", FLAG, .setting = QD_HAS_QKV_BIASES, PLAIN(false)},
    [QD_FACT_OUTPUT_BIAS] = {"add_bias_linear", "a bias in o_proj", FLAG, .setting = QD_HAS_OUTPUT_BIAS,
                             PLAIN(true)},
    [QD_FACT_FFN_BIASES] = {"add_bias_linear", "mlp_bias", FLAG},
    [QD_FACT_QK_NORMS] = {"qk_layernorm", "use_qk_norm", FLAG, .setting = QD_HAS_QK_NORMS, PLAIN(false)},
    [QD_FACT_POST_NORMS] = {"Gemma's further norms", "Gemma's further norms", FLAG, .setting = QD_HAS_POST_NORMS},
    [QD_FACT_SINKS] = {"a learnable softmax_type", "attention sinks", FLAG},
    [QD_FACT_EMBEDDING_SCALE] = {"the embedding's multiplier", "the embedding's multiplier", REAL},
    [QD_FACT_LOGIT_SCALE] = {"mup_output_mult", "the logits' multiplier", REAL},
    [QD_FACT_LOGIT_CAP] = {"final_logit_softcapping", "final_logit_softcapping", REAL, .setting = QD_LOGIT_CAP},
    [QD_FACT_ACTIVATION] = {"activation_func", "hidden_act", WORD},
    [QD_FACT_CLAMP] = {"activation_func_clamp_value", "swiglu_limit", REAL, PLAIN(0)},
    [QD_FACT_UP_OFFSET] = {"glu_linear_offset", "the offset of up_proj", REAL, PLAIN(0)},

    [QD_FACT_ROTARY] = {"the rows that the rope turns", "the rows that the rope turns", .setting = QD_ROTARY},
    [QD_FACT_THETA] = {"rotary_base", "rope_theta", REAL},
    [QD_FACT_SLIDING_THETA] = {"the first rotary_base", "rope_local_base_freq", REAL, .setting = QD_SLIDING_THETA},
    [QD_FACT_ROPE_TYPE] = {"the rope's scaling", "rope_type", WORD},
    [QD_FACT_ROPE_FACTOR] = {"the rope's scaling factor", "the rope's factor", REAL},
    [QD_FACT_ORIGINAL_CONTEXT] = {"the rope's original context", "original_max_position_embeddings"},
    [QD_FACT_LOW_TURNS] = {"beta_slow or low_freq_factor", "beta_slow or low_freq_factor", REAL},
    [QD_FACT_HIGH_TURNS] = {"beta_fast or high_freq_factor", "beta_fast or high_freq_factor", REAL},
    [QD_FACT_TRUNCATES] = {"yarn_correction_range_round_to_int", "truncate", FLAG},
    [QD_FACT_ATTENTION_FACTOR] = {"the attention factor of its mscale", "attention_factor", REAL},
    [QD_FACT_SCORE_SCALE] = {"softmax_scale", "the scale of attention's scores", REAL},
    [QD_FACT_SCORE_CAP] = {"attn_logit_softcapping", "attn_logit_softcapping", REAL, .setting = QD_SCORE_CAP},

    [QD_FACT_EXPERTS] = {"num_moe_experts", "num_experts", MIXTURE, .setting = QD_N_EXPERTS, PLAIN(0)},
    [QD_FACT_USED_EXPERTS] = {"moe_router_topk", "num_experts_per_tok", MIXTURE, .setting = QD_N_USED_EXPERTS,
                              PLAIN(2)},
    [QD_FACT_EXPERT_FFN] = {"moe_ffn_hidden_size", "moe_intermediate_size", MIXTURE, .setting = QD_EXPERT_FFN,
                            PLAIN(0)},
    [QD_FACT_SHARED_FFN] = {"moe_shared_expert_intermediate_size", "shared_expert_intermediate_size", MIXTURE,
                            .setting = QD_SHARED_FFN, PLAIN(0)},
    [QD_FACT_SHARED_ROUTER] = {"moe_shared_expert_gate", "a shared_expert_gate", FLAG, MIXTURE,
                               .setting = QD_HAS_SHARED_ROUTER, PLAIN(false)},
    [QD_FACT_GATING] = {"moe_router_score_function", "scoring_func", WORD, MIXTURE, .setting = QD_GATING},
    [QD_FACT_CHOICE_BIAS] = {"moe_router_enable_expert_bias", "an e_score_correction_bias", FLAG, MIXTURE,
                             .setting = QD_HAS_CHOICE_BIAS, PLAIN(false)},
    [QD_FACT_NORMALIZES] = {"experts' weights that sum to 1 (see moe_router_pre_softmax)", "norm_topk_prob", FLAG,
                            MIXTURE},
    [QD_FACT_EXPERT_SCALE] = {"moe_router_topk_scaling_factor", "routed_scaling_factor", REAL, MIXTURE,
                              .setting = QD_EXPERT_SCALE, PLAIN(0)},
    [QD_FACT_GROUPS] = {"moe_router_num_groups", "n_group", MIXTURE, .setting = QD_N_EXPERT_GROUPS, PLAIN(0)},
    [QD_FACT_USED_GROUPS] = {"moe_router_group_topk", "topk_group", MIXTURE, .setting = QD_N_USED_GROUPS, PLAIN(0)},
    [QD_FACT_GROUP_BEST] = {"the scores that rank a group (moe_router_topk / moe_router_group_topk)",
                            "the scores that rank a group", MIXTURE},
    [QD_FACT_FFN] = {"ffn_hidden_size", "intermediate_size", .setting = QD_FFN, PLAIN(0)},

    [QD_FACT_WINDOW] = {"window_size", "sliding_window"},
    [QD_FACT_CONTEXT] = {"seq_length", "max_position_embeddings", .setting = QD_CONTEXT, PLAIN(0)},
    [QD_FACT_VOCABULARY] = {"vocab_size", "vocab_size", .setting = QD_VOCABULARY, PLAIN(0)},
    [QD_FACT_PREDICTION_LAYERS] = {"mtp_num_layers", "num_nextn_predict_layers", .setting = QD_N_PREDICTION_LAYERS,
                                   PLAIN(0)},
};

const qd_activation_names qd_activations[QD_N_ACTIVATIONS] = {
    [QD_SILU] = {"silu", "torch.nn.functional.silu", QD_WORDS("swish")},
    [QD_GELU] = {"gelu", "torch.nn.functional.gelu", QD_WORDS("erf_gelu", "gelu_python")},
    [QD_TANH_GELU] = {"gelu_pytorch_tanh", "megatron.core.activations.fast_gelu",
                      QD_WORDS("fast_gelu", "openai_gelu", "gelu_new", "gelu_fast")},
    [QD_QUICK_GELU] = {"quick_gelu", "megatron.core.fusions.fused_bias_geglu.quick_gelu", QD_WORDS(NULL)},
    [QD_RELU] = {"relu", "torch.nn.functional.relu", QD_WORDS(NULL)},
    [QD_SQUARED_RELU] = {"relu2", "megatron.core.activations.squared_relu", QD_WORDS("squared_relu")},
};
// clang-format on

/* Trainers keep some settings in F32. */
static const double TOLERANCE = 1e-6;

qd_status qd_find_activation(const char *key, const char *name, double *activation) {
    const char *dot = strrchr(name, '.'), *word = dot ? dot + 1 : name;
    for (int i = 0; i < QD_N_ACTIVATIONS; i++) {
        *activation = i;
        if (strcmp(word, qd_activations[i].hf) == 0 || qd_matches_any(word, qd_activations[i].synonyms))
            return QD_OK;
    }
    return qd_fail("%s is '%.100s', which Megatron and transformers do not share", key, name);
}

bool qd_is_in_scope(const qd_computation *c, qd_fact fact) {
    qd_fact_scope scope = qd_facts[fact].scope;
    return scope == QD_IN_ALL || c->facts[scope == QD_IN_LATENT ? QD_FACT_KV_RANK : QD_FACT_EXPERTS] != 0;
}

uint32_t qd_count_flagged(const qd_computation *c, const bool *flags) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < qd_count_layers(c); i++) count += flags[i];
    return count;
}

static bool is_near(double a, double b) {
    return fabs(a - b) <= TOLERANCE * fmax(fabs(a), fabs(b));
}

static void simplify_rope(double *facts) {
    if (facts[QD_FACT_ROPE_FACTOR] == 1 && is_near(facts[QD_FACT_ATTENTION_FACTOR], 1))
        facts[QD_FACT_ROPE_TYPE] = QD_ROPE_DEFAULT;
    qd_rope_type type = (qd_rope_type)facts[QD_FACT_ROPE_TYPE];
    if (type == QD_ROPE_DEFAULT) facts[QD_FACT_ROPE_FACTOR] = 1;
    if (type != QD_ROPE_YARN) facts[QD_FACT_TRUNCATES] = false;
    if (type != QD_ROPE_YARN && type != QD_ROPE_LLAMA3)
        facts[QD_FACT_ORIGINAL_CONTEXT] = facts[QD_FACT_LOW_TURNS] = facts[QD_FACT_HIGH_TURNS] = 0;
}

void qd_simplify_computation(qd_computation *c) {
    double *facts = c->facts;
    simplify_rope(facts);
    if (facts[QD_FACT_WINDOW] == 0) memset(c->slides, 0, sizeof c->slides);
    if (qd_count_flagged(c, c->slides) == 0) facts[QD_FACT_WINDOW] = 0;
    if (facts[QD_FACT_EXPERT_SCALE] == 0) facts[QD_FACT_EXPERT_SCALE] = 1;
    if (facts[QD_FACT_SHARED_FFN] == 0) facts[QD_FACT_SHARED_ROUTER] = false;
    if (facts[QD_FACT_USED_GROUPS] == 0 || facts[QD_FACT_USED_GROUPS] >= facts[QD_FACT_GROUPS])
        facts[QD_FACT_GROUPS] = facts[QD_FACT_USED_GROUPS] = facts[QD_FACT_GROUP_BEST] = 0;
    /* The best experts all lie in as many groups, if those are ranked by their best. */
    if (facts[QD_FACT_GROUP_BEST] == 1 && facts[QD_FACT_USED_GROUPS] >= facts[QD_FACT_USED_EXPERTS])
        facts[QD_FACT_GROUPS] = facts[QD_FACT_USED_GROUPS] = facts[QD_FACT_GROUP_BEST] = 0;
    if (qd_count_flagged(c, c->is_routed) == 0) facts[QD_FACT_EXPERTS] = 0;
    for (qd_fact fact = 0; fact < QD_N_FACTS; fact++)
        if (!qd_is_in_scope(c, fact)) facts[fact] = 0;
}

/* YAML 1.1 takes 1e-05 for text, and 1.0e-05 for a number. */
qd_figure qd_real_figure(double number) {
    char digits[24];
    snprintf(digits, sizeof digits, "%.15g", number);
    int n_leading = (int)strcspn(digits, "e");
    qd_figure figure;
    snprintf(figure.text, sizeof figure.text, "%.*s%s%.5s", n_leading, digits,
             strchr(digits, '.') ? "" : ".0", digits + n_leading);
    return figure;
}

static const char *word_for(qd_fact fact, int value) {
    if (fact == QD_FACT_ACTIVATION) return qd_activations[value].hf;
    if (fact == QD_FACT_ROPE_TYPE) return qd_rope_names[value];
    return value == QD_SIGMOID ? "sigmoid" : "softmax";
}

qd_figure qd_fact_figure(const qd_computation *c, qd_fact fact) {
    double value = c->facts[fact];
    qd_figure figure = {"null"};
    if (qd_facts[fact].kind == QD_FLAG_FACT)
        snprintf(figure.text, sizeof figure.text, "%s", value != 0 ? "true" : "false");
    else if (qd_facts[fact].kind == QD_WORD_FACT)
        snprintf(figure.text, sizeof figure.text, "\"%s\"", word_for(fact, (int)value));
    else if (qd_facts[fact].kind == QD_REAL_FACT && (value != 0 || fact == QD_FACT_UP_OFFSET))
        figure = qd_real_figure(value);
    else if (value != 0)
        snprintf(figure.text, sizeof figure.text, "%.0f", value);
    return figure;
}

/* The reverse of qd_yarn_scale, without the noise of its last digits. */
static double mscale_for(double factor, double scale) {
    return factor <= 1 ? 1 : round(1e10 * (scale - 1) / log(factor)) / 1e9 + 0.0;
}

void qd_find_mscales(const qd_computation *c, double *mscale, double *mscale_all_dim) {
    const double *facts = c->facts;
    double scale = 1;
    if (facts[QD_FACT_KV_RANK] != 0) scale = sqrt(facts[QD_FACT_SCORE_SCALE] * sqrt(facts[QD_FACT_HEAD_DIM]));
    *mscale_all_dim = mscale_for(facts[QD_FACT_ROPE_FACTOR], scale);
    *mscale = mscale_for(facts[QD_FACT_ROPE_FACTOR], facts[QD_FACT_ATTENTION_FACTOR] * scale);
}

#define SAY(text, ...) snprintf(text, sizeof(text), __VA_ARGS__)

static bool find_fact_difference(const qd_computation *megatron, const qd_computation *hf, qd_difference *d) {
    bool has_dense_layers = qd_count_flagged(megatron, megatron->is_routed) < qd_count_layers(megatron);
    for (qd_fact fact = 0; fact < QD_FACT_WINDOW; fact++) {
        double a = megatron->facts[fact], b = hf->facts[fact];
        if (qd_facts[fact].kind == QD_REAL_FACT ? is_near(a, b) : a == b) continue;
        if (fact == QD_FACT_FFN && !has_dense_layers) continue;
        SAY(d->megatron, "%s = %s", qd_facts[fact].megatron, qd_fact_figure(megatron, fact).text);
        SAY(d->hf, "%s = %s", qd_facts[fact].hf, qd_fact_figure(hf, fact).text);
        return true;
    }
    return false;
}

static double reach_of(const qd_computation *c, uint32_t layer, double context) {
    return c->slides[layer] ? fmin(c->facts[QD_FACT_WINDOW], context) : context;
}

static qd_figure window_figure(const qd_computation *c, uint32_t layer) {
    qd_figure figure = {"no window"};
    if (c->slides[layer]) SAY(figure.text, "a window of %.0f tokens", c->facts[QD_FACT_WINDOW]);
    return figure;
}

/* Windows count as far as a text reaches that both sides allow. */
static bool find_layer_difference(const qd_computation *megatron, const qd_computation *hf,
                                  qd_difference *d) {
    double context = hf->facts[QD_FACT_CONTEXT];
    if (megatron->facts[QD_FACT_CONTEXT] != 0) context = fmin(context, megatron->facts[QD_FACT_CONTEXT]);
    for (uint32_t i = 0; i < qd_count_layers(hf); i++) {
        if (megatron->is_routed[i] != hf->is_routed[i]) {
            SAY(d->megatron, "%s in layer %u (moe_layer_freq)", hf->is_routed[i] ? "no experts" : "experts",
                i);
            SAY(d->hf, "%s there", hf->is_routed[i] ? "experts" : "none");
            return true;
        }
        if (reach_of(megatron, i, context) != reach_of(hf, i, context) ||
            (hf->facts[QD_FACT_SLIDING_THETA] != 0 && megatron->slides[i] != hf->slides[i])) {
            SAY(d->megatron, "%s in layer %u (window_size)", window_figure(megatron, i).text, i);
            SAY(d->hf, "%s there (sliding_window)", window_figure(hf, i).text);
            return true;
        }
    }
    return false;
}

bool qd_find_difference(const qd_computation *megatron, const qd_computation *hf, qd_difference *difference) {
    return find_fact_difference(megatron, hf, difference) || find_layer_difference(megatron, hf, difference);
}

void qd_add_member(qd_text *members, const char *key, const char *format, ...) {
    char value[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(value, sizeof value, format, arguments);
    va_end(arguments);
    qd_text_format(members, ",\n\"%s\": %s", key, value);
}

void qd_add_layer_list(qd_text *members, const char *key, const qd_computation *c, const bool *flags,
                       const char *if_on, const char *if_off) {
    qd_add_member(members, key, "[");
    for (uint32_t i = 0; i < qd_count_layers(c); i++)
        qd_text_format(members, "%s%s", i ? ", " : "", flags[i] ? if_on : if_off);
    qd_text_add(members, "]");
}

qd_status qd_parse_members(qd_text *members, json_object **object) {
    qd_text_add(members, "}");
    qd_status status = qd_text_status(members);
    if (status == QD_OK) {
        members->data[0] = '{';
        status = qd_json_parse(members->data, members->length, object);
    }
    qd_text_free(members);
    return status;
}

static bool is_same_value(json_object *a, json_object *b) {
    bool is_number = json_object_is_type(a, json_type_int) || json_object_is_type(a, json_type_double);
    if (is_number && (json_object_is_type(b, json_type_int) || json_object_is_type(b, json_type_double)))
        return is_near(json_object_get_double(a), json_object_get_double(b));
    return json_object_equal(a, b);
}

qd_status qd_find_unmet(const json_object *object, const qd_demand *demands, const qd_demand **unmet) {
    *unmet = NULL;
    for (; demands->key && !*unmet; demands++) {
        json_object *value = json_object_object_get(object, demands->key), *allowed;
        if (!value) continue;
        QD_TRY(qd_json_parse_list(demands->values, strlen(demands->values), &allowed));
        *unmet = demands;
        for (size_t i = 0; i < qd_json_length(allowed); i++)
            if (is_same_value(value, json_object_array_get_idx(allowed, i))) *unmet = NULL;
        json_object_put(allowed);
    }
    return QD_OK;
}

qd_figure qd_value_figure(json_object *value) {
    qd_figure figure = {"set"};
    if (!json_object_is_type(value, json_type_array) && !json_object_is_type(value, json_type_object))
        SAY(figure.text, "%s", value ? json_object_get_string(value) : "null");
    return figure;
}
