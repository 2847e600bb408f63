/* Pair i of a head's n pairs of rows turns by theta^(-i/n) a token. A scaled rope divides that by up to its
 * factor: linear for all pairs, llama3 and YaRN for the slow ones only, with a ramp between. YaRN also
 * multiplies queries and keys by an attention factor. So does longrope, which lists each pair's divisor. A
 * proportional rope stops the slow pairs. */
#include "rope.h"

#include "arithmetic.h"
#include "settings.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#define ORIGINAL_CONTEXT "original_max_position_embeddings"

/* A pair that is slowed by this never turns. */
static const float STOPPED = 1e30F;

const char *const qd_rope_names[QD_N_ROPE_TYPES] = {
    [QD_ROPE_DEFAULT] = "default",
    [QD_ROPE_DYNAMIC] = "dynamic",
    [QD_ROPE_LINEAR] = "linear",
    [QD_ROPE_YARN] = "yarn",
    [QD_ROPE_LLAMA3] = "llama3",
    [QD_ROPE_LONGROPE] = "longrope",
    [QD_ROPE_PROPORTIONAL] = "proportional",
};

/* The older key wins whole, unless it is empty. */
static qd_status find_parameters(const json_object *config, json_object **parameters) {
    static const char *const keys[] = {"rope_parameters", "rope_scaling"};
    for (size_t i = 0; i < QD_COUNT(keys); i++) {
        json_object *found = qd_json_get(config, keys[i], json_type_object);
        if (!found && json_object_get_boolean(json_object_object_get(config, keys[i])))
            return qd_fail("%s is not an object; mend it", keys[i]);
        if (found && json_object_object_length(found) > 0) *parameters = found;
    }
    if (qd_json_get(*parameters, "full_attention", json_type_object) ||
        qd_json_get(*parameters, "sliding_attention", json_type_object))
        return qd_fail("it has a rope for each type of layer, and this family has one for all; give "
                       "rope_parameters that one's settings");
    return QD_OK;
}

static qd_status read_type(qd_rope *rope, const json_object *parameters) {
    json_object *given = json_object_object_get(parameters, "rope_type");
    if (!given) given = json_object_object_get(parameters, "type");
    const char *name = given ? qd_json_as_string(given) : qd_rope_names[QD_ROPE_DEFAULT];
    /* Qwen2-VL's older name for an unscaled rope with sections. */
    if (name && strcmp(name, "mrope") == 0) name = qd_rope_names[QD_ROPE_DEFAULT];
    /* The first Phi-3 models had other names for longrope. */
    if (name && qd_matches_any(name, QD_WORDS("su", "yarn")) &&
        json_object_object_get(parameters, "long_factor"))
        name = qd_rope_names[QD_ROPE_LONGROPE];
    for (size_t i = 0; name && i < QD_COUNT(qd_rope_names); i++) {
        if (strcmp(name, qd_rope_names[i]) != 0) continue;
        rope->type = (qd_rope_type)i;
        return QD_OK;
    }
    return qd_fail(
        "the rope type is '%s', and qdist knows linear, yarn, llama3, dynamic, longrope and proportional; "
        "remove the scaling, or make a float GGUF with llama.cpp's convert_hf_to_gguf.py",
        name ? name : "");
}

double qd_yarn_scale(double factor, double mscale) {
    return factor <= 1 ? 1 : 1 + mscale * log(factor) / 10;
}

/* In these settings 0 stands for the default too. */
static qd_status read_unless_zero(const json_object *parameters, const char *key, double *value) {
    return qd_setting(parameters, key, 0) == 0 ? QD_OK : qd_read_positive(parameters, key, value);
}

static qd_status read_yarn(qd_rope *rope, const json_object *parameters, uint64_t context) {
    double mscale = 0, mscale_all_dim = rope->mscale_all_dim;
    rope->low_turns = QD_USUAL_BETA_SLOW;
    rope->high_turns = QD_USUAL_BETA_FAST;
    if (json_object_object_get_ex(parameters, "factor", NULL))
        rope->factor = (double)context / rope->original_context;
    QD_TRY(qd_read_positive(parameters, "factor", &rope->factor));
    QD_TRY(read_unless_zero(parameters, "beta_slow", &rope->low_turns));
    QD_TRY(read_unless_zero(parameters, "beta_fast", &rope->high_turns));
    QD_TRY(read_unless_zero(parameters, "mscale", &mscale));
    /* A null is false here. */
    rope->truncates = !json_object_object_get_ex(parameters, "truncate", NULL);
    QD_TRY(qd_read_flag(parameters, "truncate", &rope->truncates));
    rope->attention_factor =
        mscale > 0 && mscale_all_dim > 0
            ? qd_yarn_scale(rope->factor, mscale) / qd_yarn_scale(rope->factor, mscale_all_dim)
            : qd_yarn_scale(rope->factor, 1);
    return qd_read_positive(parameters, "attention_factor", &rope->attention_factor);
}

static qd_status read_llama3(qd_rope *rope, const json_object *parameters) {
    rope->low_turns = 1;
    rope->high_turns = 4;
    QD_TRY(qd_read_positive(parameters, "factor", &rope->factor));
    QD_TRY(qd_read_positive(parameters, "low_freq_factor", &rope->low_turns));
    return qd_read_positive(parameters, "high_freq_factor", &rope->high_turns);
}

static qd_status read_longrope(qd_rope *rope, const json_object *parameters, uint64_t context) {
    rope->short_factors = json_object_object_get(parameters, "short_factor");
    rope->long_factors = json_object_object_get(parameters, "long_factor");
    rope->factor = (double)context / rope->original_context;
    QD_TRY(qd_read_positive(parameters, "factor", &rope->factor));
    if (rope->factor > 1) rope->attention_factor = sqrt(1 + log(rope->factor) / log(rope->original_context));
    return qd_read_positive(parameters, "attention_factor", &rope->attention_factor);
}

static qd_status read_proportional(qd_rope *rope, const json_object *parameters) {
    rope->moving_share = rope->share;
    rope->share = rope->factor = 1;
    if (!(rope->moving_share >= 0 && rope->moving_share <= 1))
        return qd_fail("partial_rotary_factor is not a number from 0 to 1; mend it");
    return qd_read_positive(parameters, "factor", &rope->factor);
}

qd_status qd_rope_read(qd_rope *rope, const json_object *config, uint64_t context) {
    json_object *parameters = NULL;
    *rope = (qd_rope){.attention_factor = 1, .original_context = (double)context};
    QD_TRY(find_parameters(config, &parameters));
    QD_TRY(read_type(rope, parameters));
    rope->sections = json_object_object_get(parameters, "mrope_section");
    bool has_theta = json_object_object_get(parameters, "rope_theta") != NULL;
    QD_TRY(qd_read_positive(has_theta ? parameters : config, "rope_theta", &rope->theta));
    json_object *newer = qd_json_get(config, "rope_parameters", json_type_object);
    rope->hides_theta = !has_theta && qd_json_get_number(newer, "rope_theta", rope->theta) != rope->theta;
    rope->share =
        qd_setting(parameters, "partial_rotary_factor", qd_setting(config, "partial_rotary_factor", 1));
    if (rope->type == QD_ROPE_DEFAULT) return QD_OK;
    QD_TRY(read_unless_zero(parameters, "mscale_all_dim", &rope->mscale_all_dim));
    if (rope->type == QD_ROPE_DYNAMIC) return QD_OK;
    if (rope->type == QD_ROPE_LINEAR) return qd_read_positive(parameters, "factor", &rope->factor);
    if (rope->type == QD_ROPE_PROPORTIONAL) return read_proportional(rope, parameters);
    QD_TRY(qd_read_positive(parameters, ORIGINAL_CONTEXT, &rope->original_context));
    QD_TRY(qd_read_positive(config, ORIGINAL_CONTEXT, &rope->original_context));
    if (rope->type == QD_ROPE_LONGROPE) return read_longrope(rope, parameters, context);
    return rope->type == QD_ROPE_YARN ? read_yarn(rope, parameters, context) : read_llama3(rope, parameters);
}

qd_status qd_keep_full_layers_rope(json_object *config) {
    json_object *ropes = json_object_object_get(config, "rope_parameters");
    if (!ropes) return QD_OK;
    json_object *full = qd_json_get(ropes, "full_attention", json_type_object),
                *sliding = qd_json_get(ropes, "sliding_attention", json_type_object),
                *older = qd_json_get(config, "rope_scaling", json_type_object);
    if (!full && !sliding)
        return qd_fail(
            "this family has a rope for each type of layer, and rope_parameters names none; put its "
            "settings under full_attention, and its rope_theta under sliding_attention too");
    qd_rope other = {0};
    QD_TRY(read_type(&other, sliding));
    if (other.type != QD_ROPE_DEFAULT)
        return qd_fail(
            "rope_parameters scales the rope of sliding_attention, which llama.cpp cannot; serve this "
            "model with --to hf");
    /* Here the older key only amends the newer. */
    if (full && older) {
        QD_TRY(qd_add_members(full, older, QD_WORDS(NULL)));
        json_object_object_del(config, "rope_scaling");
    }
    return json_object_object_add(config, "rope_parameters", json_object_get(full)) == 0 ? QD_OK
                                                                                         : qd_fail_memory();
}

static double listed_factor(const json_object *list, uint64_t pair) {
    json_object *factor = json_object_array_get_idx(list, pair);
    bool is_number =
        json_object_is_type(factor, json_type_double) || json_object_is_type(factor, json_type_int);
    return is_number ? json_object_get_double(factor) : NAN;
}

static bool lists_each_pair(const json_object *list, uint64_t n_pairs) {
    if (qd_json_length(list) != n_pairs) return false;
    for (uint64_t i = 0; i < n_pairs; i++)
        if (!(listed_factor(list, i) > FLT_MIN && listed_factor(list, i) < FLT_MAX)) return false;
    return true;
}

qd_status qd_rope_check_lists(const qd_rope *rope, uint64_t n_pairs) {
    if (rope->type != QD_ROPE_LONGROPE ||
        (lists_each_pair(rope->short_factors, n_pairs) && lists_each_pair(rope->long_factors, n_pairs)))
        return QD_OK;
    return qd_fail("longrope's short_factor and long_factor must each list %" PRIu64
                   " numbers above 0; mend them",
                   n_pairs);
}

const char *qd_rope_unusual_ramp(const qd_rope *rope) {
    if (rope->type == QD_ROPE_PROPORTIONAL) return "the rope type proportional";
    if (rope->type == QD_ROPE_LLAMA3) return "the rope type llama3";
    if (rope->type != QD_ROPE_YARN) return NULL;
    if (rope->low_turns != QD_USUAL_BETA_SLOW || rope->high_turns != QD_USUAL_BETA_FAST)
        return "YaRN's beta_fast and beta_slow";
    return rope->truncates ? NULL : "YaRN's truncate";
}

/* These two give the share of a pair's speed that is not scaled. */
static double llama3_share(const qd_rope *rope, double pair, double n_pairs) {
    double turns = rope->original_context / (2 * M_PI * pow(rope->theta, pair / n_pairs));
    if (turns <= rope->low_turns) return 0;
    return turns >= rope->high_turns ? 1 : (turns - rope->low_turns) / (rope->high_turns - rope->low_turns);
}

static double yarn_share(const qd_rope *rope, double pair, double n_pairs) {
    double first = n_pairs * log(rope->original_context / (2 * M_PI * rope->high_turns)) / log(rope->theta);
    double last = n_pairs * log(rope->original_context / (2 * M_PI * rope->low_turns)) / log(rope->theta);
    first = fmax(rope->truncates ? floor(first) : first, 0);
    last = fmin(rope->truncates ? ceil(last) : last, 2 * n_pairs - 1);
    return 1 - fmin(1, fmax(0, (pair - first) / (last == first ? 0.001 : last - first)));
}

static double divisor_of(const qd_rope *rope, uint64_t pair, double n_pairs, bool is_long) {
    if (rope->type == QD_ROPE_LONGROPE)
        return listed_factor(is_long ? rope->long_factors : rope->short_factors, pair);
    if (rope->type == QD_ROPE_PROPORTIONAL)
        return (double)pair < floor(rope->moving_share * n_pairs) ? rope->factor : STOPPED;
    double share = (rope->type == QD_ROPE_YARN ? yarn_share : llama3_share)(rope, (double)pair, n_pairs);
    return 1 / ((1 - share) / rope->factor + share);
}

void qd_rope_divisors(const qd_rope *rope, uint64_t n_pairs, bool is_long, float *divisors) {
    for (uint64_t i = 0; i < n_pairs; i++) divisors[i] = (float)divisor_of(rope, i, (double)n_pairs, is_long);
}
