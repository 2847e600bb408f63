/* rope_entries.c, backwards. The config gets the keys of transformers 4, which later ones and vLLM read too.
 */
#include "recall.h"

#include "arithmetic.h"
#include "small_tensor.h"

#include <math.h>
#include <string.h>

#define SCALING "rope_scaling."
#define FULL "rope_parameters.full_attention"
#define SLIDING "rope_parameters.sliding_attention"
#define ORIGINAL_CONTEXT "original_max_position_embeddings"

#define STANDING 1e20F /* a divisor with which a pair does not turn */

enum { MAX_PAIRS = 1024 };

static qd_status suggest_real(const qd_settings *settings, const char *key, double value) {
    return qd_suggest(settings, key, "%s", qd_float_figure(value).text);
}

static bool gives(const qd_rope *rope, const float *wanted, uint64_t n_pairs, float *divisors) {
    qd_rope_divisors(rope, n_pairs, false, divisors);
    for (uint64_t i = 0; i < n_pairs; i++)
        if (!(fabsf(divisors[i] - wanted[i]) <= 1e-4F * wanted[i])) return false;
    return true;
}

/* A ramp's settings are round numbers, so it tries those, with the usual ones first. */
static bool find_ramp(qd_rope *rope, const float *wanted, uint64_t n_pairs, float *divisors) {
    rope->factor = wanted[n_pairs - 1];
    for (int i = 0; i < 20; i++) {
        rope->original_context = ldexp(1, (9 + i) % 20 + 4);
        for (int low = 0; low < 4; low++)
            for (int high = 0; high < 8; high++)
                for (int kind = 0; kind < 3; kind++) {
                    rope->type = kind ? QD_ROPE_YARN : QD_ROPE_LLAMA3;
                    rope->truncates = kind == 1;
                    rope->low_turns = ldexp(1, low);
                    rope->high_turns = ldexp(1, (2 + high) % 8);
                    if (rope->high_turns >= rope->low_turns && gives(rope, wanted, n_pairs, divisors))
                        return true;
                }
    }
    return false;
}

static qd_status write_ramp(const qd_settings *settings, const qd_rope *rope) {
    bool is_yarn = rope->type == QD_ROPE_YARN;
    QD_TRY(qd_suggest(settings, SCALING "rope_type", "\"%s\"", qd_rope_names[rope->type]));
    QD_TRY(suggest_real(settings, SCALING "factor", rope->factor));
    QD_TRY(qd_suggest(settings, SCALING ORIGINAL_CONTEXT, "%.0f", rope->original_context));
    QD_TRY(
        suggest_real(settings, is_yarn ? SCALING "beta_slow" : SCALING "low_freq_factor", rope->low_turns));
    QD_TRY(
        suggest_real(settings, is_yarn ? SCALING "beta_fast" : SCALING "high_freq_factor", rope->high_turns));
    if (!is_yarn) return QD_OK;
    QD_TRY(qd_suggest(settings, SCALING "truncate", "%s", rope->truncates ? "true" : "false"));
    return suggest_real(settings, SCALING "attention_factor", rope->attention_factor);
}

static qd_status load_factors(const qd_settings *settings, const qd_tensor *tensor, float *factors) {
    uint64_t n_pairs = qd_tensor_elements(tensor);
    double n_turned = settings->values[qd_has(settings, QD_ROTARY) ? QD_ROTARY : QD_HEAD_DIM];
    if (tensor->parts->dtype != QD_F32 || n_pairs == 0 || 2 * (double)n_pairs != n_turned ||
        n_pairs > MAX_PAIRS)
        return qd_fail("tensor '%s' does not fit the heads", tensor->name);
    qd_text bytes = {0};
    qd_status status = qd_load_small_tensor(tensor, &bytes);
    if (status == QD_OK) memcpy(factors, bytes.data, n_pairs * sizeof *factors);
    qd_text_free(&bytes);
    return status;
}

static qd_status recall_ramp(const qd_settings *settings, const qd_tensor *tensor, qd_rope *rope) {
    float wanted[MAX_PAIRS], divisors[MAX_PAIRS];
    uint64_t n_pairs = qd_tensor_elements(tensor), n_moving = 0;
    QD_TRY(load_factors(settings, tensor, wanted));
    while (n_moving < n_pairs && wanted[n_moving] < STANDING) n_moving++;
    qd_rope proportional = {.type = QD_ROPE_PROPORTIONAL,
                            .factor = wanted[0],
                            .moving_share = (double)n_moving / (double)n_pairs};
    if (n_moving < n_pairs && gives(&proportional, wanted, n_pairs, divisors)) {
        QD_TRY(qd_suggest(settings, SCALING "rope_type", "\"%s\"", qd_rope_names[QD_ROPE_PROPORTIONAL]));
        if (proportional.factor != 1) QD_TRY(suggest_real(settings, SCALING "factor", proportional.factor));
        return qd_suggest(settings, SCALING "partial_rotary_factor", "%.17g", proportional.moving_share);
    }
    if (find_ramp(rope, wanted, n_pairs, divisors)) return write_ramp(settings, rope);
    return qd_fail("qdist finds no rope_scaling that gives the factors of tensor '%s'", tensor->name);
}

static qd_status recall_list(const qd_settings *settings, const qd_tensor *tensor, const char *key) {
    float factors[MAX_PAIRS];
    QD_TRY(load_factors(settings, tensor, factors));
    qd_text list = {0};
    for (uint64_t i = 0; i < qd_tensor_elements(tensor); i++)
        qd_text_format(&list, "%s%s", i ? "," : "", qd_float_figure(factors[i]).text);
    qd_status status = qd_text_status(&list);
    if (status == QD_OK) status = qd_suggest(settings, key, "[%s]", list.data);
    qd_text_free(&list);
    return status;
}

static double find_original_context(const qd_settings *settings, const json_object *entries) {
    return qd_json_get_number(entries, "rope.scaling.original_context_length", settings->values[QD_CONTEXT]);
}

static qd_status recall_plain_mscale(const qd_settings *settings, double factor, double all_dim,
                                     double extra) {
    QD_TRY(suggest_real(settings, SCALING "mscale", 1));
    QD_TRY(suggest_real(settings, SCALING "mscale_all_dim", all_dim));
    if (extra == 1) return QD_OK;
    return suggest_real(settings, SCALING "attention_factor",
                        extra * qd_yarn_scale(factor, 1) / qd_yarn_scale(factor, all_dim));
}

/* With yarn_log_multiplier, the released models have the same mscale for the turned rows and for the scores.
 */
static qd_status recall_yarn(const qd_settings *settings, const json_object *entries, double factor,
                             double extra) {
    double slow = qd_json_get_number(entries, "rope.scaling.yarn_beta_slow", 0);
    double fast = qd_json_get_number(entries, "rope.scaling.yarn_beta_fast", 0);
    double mscale = 10 * qd_json_get_number(entries, "rope.scaling.yarn_log_multiplier", 0);
    QD_TRY(qd_suggest(settings, SCALING ORIGINAL_CONTEXT, "%.0f", find_original_context(settings, entries)));
    if (slow != 0) QD_TRY(suggest_real(settings, SCALING "beta_slow", slow));
    if (fast != 0) QD_TRY(suggest_real(settings, SCALING "beta_fast", fast));
    if (!qd_json_get_flag(entries, "rope.scaling.yarn_truncate", true))
        QD_TRY(qd_suggest(settings, SCALING "truncate", "false"));
    if (settings->family->gguf->log_multiplier == QD_IS_MSCALE_ALL_DIM)
        return recall_plain_mscale(settings, factor, mscale / 10, extra);
    double scale = qd_yarn_scale(factor, 1) / qd_yarn_scale(factor, mscale);
    if (mscale != 0 && settings->family->gguf->log_multiplier == QD_REPLACES_YARN_SCALE) scale = 1;
    scale *= extra;
    /* find_score_mscale, backwards. */
    double all_dim = mscale == 0 && !settings->family->gguf->log_multiplier
                         ? 0
                         : 10 * (qd_yarn_scale(factor, mscale) * scale - 1) / log(factor);
    if (fabs(all_dim) > 1e-4)
        QD_TRY(qd_suggest(settings, SCALING "mscale_all_dim", "%#.6g", all_dim));
    else if (extra == 1 && !settings->family->gguf->log_multiplier)
        return QD_OK;
    if (fabs(scale - 1) < 1e-6 && mscale != 0)
        return qd_suggest(settings, SCALING "mscale", "%#.6g", all_dim);
    return suggest_real(settings, SCALING "attention_factor", scale);
}

static qd_status recall_scaling(const qd_settings *settings, const json_object *entries,
                                const qd_rope *rope) {
    const char *type = qd_json_get_string(entries, "rope.scaling.type");
    double factor = qd_json_get_number(entries, "rope.scaling.factor", 0);
    if (factor == 0 || (type && strcmp(type, "none") == 0)) return QD_OK;
    bool is_yarn = type && strcmp(type, qd_rope_names[QD_ROPE_YARN]) == 0;
    QD_TRY(qd_suggest(settings, SCALING "rope_type", "\"%s\"",
                      qd_rope_names[is_yarn ? QD_ROPE_YARN : QD_ROPE_LINEAR]));
    QD_TRY(suggest_real(settings, SCALING "factor", factor));
    return is_yarn ? recall_yarn(settings, entries, factor, rope->attention_factor) : QD_OK;
}

static qd_status recall_one_rope(const qd_settings *settings, const qd_model *model,
                                 const json_object *entries) {
    qd_rope rope = {.theta = qd_json_get_number(entries, "rope.freq_base", 1e4),
                    .attention_factor = qd_json_get_number(entries, "rope.scaling.attn_factor", 1)};
    QD_TRY(suggest_real(settings, "rope_theta", rope.theta));
    /* transformers rounds the product down. */
    if (qd_has(settings, QD_TURNS_PART)) {
        double n_turned = settings->values[QD_ROTARY],
               share = n_turned ? n_turned / settings->values[QD_HEAD_DIM] : 1;
        if (floor(share * settings->values[QD_HEAD_DIM]) < n_turned) share = nextafter(share, 1);
        QD_TRY(qd_suggest(settings, "partial_rotary_factor", share == 1 ? "%.1f" : "%.17g", share));
    }
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        if (!qd_starts_with(t->name, "rope_")) continue;
        qd_role role = qd_parse_name(settings->family->gguf->dialect, t->name).role;
        if (role == QD_ROLE_ROPE_FACTORS) return recall_ramp(settings, t, &rope);
        bool is_long = role == QD_ROLE_LONG_ROPE_FACTORS;
        if (!is_long && role != QD_ROLE_SHORT_ROPE_FACTORS) continue;
        QD_TRY(qd_suggest(settings, SCALING "rope_type", "\"%s\"", qd_rope_names[QD_ROPE_LONGROPE]));
        QD_TRY(recall_list(settings, t, is_long ? SCALING "long_factor" : SCALING "short_factor"));
        QD_TRY(suggest_real(settings, SCALING "attention_factor", rope.attention_factor));
        QD_TRY(qd_suggest(settings, ORIGINAL_CONTEXT, "%.0f", find_original_context(settings, entries)));
    }
    return recall_scaling(settings, entries, &rope);
}

/* transformers 5 does not read the older keys right in every family with two ropes, so it gets them again
 * under each type of layer. A proportional rope came after those keys, which would there displace the newer.
 */
static qd_status nest_ropes(const qd_settings *settings) {
    json_object *config = settings->config, *scaling = json_object_object_get(config, "rope_scaling");
    double theta = qd_json_get_number(config, "rope_theta", 0);
    if (scaling) QD_TRY(qd_suggest(settings, FULL, "%s", json_object_to_json_string(scaling)));
    QD_TRY(qd_suggest(settings, FULL ".rope_type", "\"%s\"", qd_rope_names[QD_ROPE_DEFAULT]));
    QD_TRY(suggest_real(settings, FULL ".rope_theta", theta));
    QD_TRY(qd_suggest(settings, SLIDING ".rope_type", "\"%s\"", qd_rope_names[QD_ROPE_DEFAULT]));
    QD_TRY(suggest_real(settings, SLIDING ".rope_theta", theta));
    const char *type = qd_json_get_string(scaling, "rope_type");
    if (type && strcmp(type, qd_rope_names[QD_ROPE_PROPORTIONAL]) == 0) {
        json_object_object_del(config, "rope_scaling");
        json_object_object_del(config, "rope_theta");
    }
    return QD_OK;
}

qd_status qd_recall_rope(const qd_settings *settings, const qd_model *model, const json_object *entries) {
    bool has_two = qd_has(settings, QD_HAS_TWO_ROPES);
    /* The family has then said it all. */
    if (!has_two && json_object_object_get(settings->config, "rope_parameters")) return QD_OK;
    QD_TRY(recall_one_rope(settings, model, entries));
    return has_two ? nest_ropes(settings) : QD_OK;
}
