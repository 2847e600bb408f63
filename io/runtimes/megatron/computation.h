/* What a model computes, as numbers that neither Megatron nor transformers spells. Each side's settings are
 * read into them and written from them, and two models are the same if their numbers are. Whatever is written
 * is read back and compared, so a writer need not know what its side cannot say. */
#ifndef QD_COMPUTATION_H
#define QD_COMPUTATION_H

#include "megatron_settings.h"
#include "settings.h"

/* In the order of comparing: a difference in one may cause those after it. */
typedef enum {
    QD_FACT_LAYERS,
    QD_FACT_HIDDEN,
    QD_FACT_HEADS,
    QD_FACT_KV_RANK, /* 0 without latent attention */
    QD_FACT_QUERY_RANK,
    QD_FACT_UNTURNED,
    QD_FACT_VALUE_DIM,
    QD_FACT_KEY_HEADS,
    QD_FACT_HEAD_DIM,
    QD_FACT_EPSILON,
    QD_FACT_IS_TIED,
    QD_FACT_QKV_BIASES,
    QD_FACT_OUTPUT_BIAS,
    QD_FACT_FFN_BIASES,
    QD_FACT_QK_NORMS,
    QD_FACT_POST_NORMS,
    QD_FACT_SINKS,
    QD_FACT_EMBEDDING_SCALE,
    QD_FACT_LOGIT_SCALE,
    QD_FACT_LOGIT_CAP,
    QD_FACT_ACTIVATION, /* a qd_activation */
    QD_FACT_CLAMP,
    QD_FACT_UP_OFFSET,

    QD_FACT_ROTARY,
    QD_FACT_THETA,
    QD_FACT_SLIDING_THETA,
    QD_FACT_ROPE_TYPE, /* a qd_rope_type; the next are as in qd_rope */
    QD_FACT_ROPE_FACTOR,
    QD_FACT_ORIGINAL_CONTEXT,
    QD_FACT_LOW_TURNS,
    QD_FACT_HIGH_TURNS,
    QD_FACT_TRUNCATES,
    QD_FACT_ATTENTION_FACTOR,
    QD_FACT_SCORE_SCALE,
    QD_FACT_SCORE_CAP,

    QD_FACT_EXPERTS,
    QD_FACT_USED_EXPERTS,
    QD_FACT_EXPERT_FFN,
    QD_FACT_SHARED_FFN,
    QD_FACT_SHARED_ROUTER,
    QD_FACT_GATING, /* a qd_gating */
    QD_FACT_CHOICE_BIAS,
    QD_FACT_NORMALIZES,
    QD_FACT_EXPERT_SCALE,
    QD_FACT_GROUPS,
    QD_FACT_USED_GROUPS,
    QD_FACT_GROUP_BEST, /* a group is ranked by the sum of so many of its best scores */
    QD_FACT_FFN,

    /* These are not compared as they are. */
    QD_FACT_WINDOW, /* the keys that a query of a sliding layer sees, with its own */
    QD_FACT_CONTEXT,
    QD_FACT_VOCABULARY,
    QD_FACT_PREDICTION_LAYERS,
    QD_N_FACTS
} qd_fact;

typedef enum {
    QD_SILU,
    QD_GELU,
    QD_TANH_GELU,
    QD_QUICK_GELU,
    QD_RELU,
    QD_SQUARED_RELU,
    QD_N_ACTIVATIONS
} qd_activation;

typedef struct {
    const char *hf, *megatron; /* the second is a function's full name */
    const char *const *synonyms;
} qd_activation_names;

extern const qd_activation_names qd_activations[QD_N_ACTIVATIONS];

/* By either side's name, or by a synonym. */
qd_status qd_find_activation(const char *key, const char *name, double *activation);

/* Which models have a fact. In others it is 0. */
typedef enum { QD_IN_ALL, QD_IN_LATENT, QD_IN_MIXTURE } qd_fact_scope;

typedef struct {
    const char *megatron, *hf; /* the settings that tell it */
    enum { QD_COUNT_FACT, QD_REAL_FACT, QD_FLAG_FACT, QD_WORD_FACT } kind;
    qd_fact_scope scope;
    qd_setting_id setting; /* a family's setting that is just this, or 0 */
    bool is_megatrons;     /* Megatron's setting is just this; a null is 0 */
    double otherwise;      /* if that is absent */
} qd_fact_row;

extern const qd_fact_row qd_facts[QD_N_FACTS];

typedef struct {
    double facts[QD_N_FACTS];
    bool slides[QD_MAX_LAYERS], is_routed[QD_MAX_LAYERS];
} qd_computation;

static inline uint32_t qd_count_layers(const qd_computation *c) {
    return (uint32_t)c->facts[QD_FACT_LAYERS];
}

bool qd_is_in_scope(const qd_computation *c, qd_fact fact);

/* How many layers have the flag, which is `slides` or `is_routed`. */
uint32_t qd_count_flagged(const qd_computation *c, const bool *flags);

/* Gives one form to settings that compute the same, such as YaRN with a factor of 1 and no scaling. */
void qd_simplify_computation(qd_computation *c);

/* As JSON, and as YAML. Python takes a real for a float. */
qd_figure qd_real_figure(double number);
qd_figure qd_fact_figure(const qd_computation *c, qd_fact fact);

/* The mscale and mscale_all_dim that give a YaRN its attention factor and, with latent attention, its scores.
 */
void qd_find_mscales(const qd_computation *c, double *mscale, double *mscale_all_dim);

typedef struct {
    char megatron[128], hf[128]; /* each a setting and its value */
} qd_difference;

bool qd_find_difference(const qd_computation *megatron, const qd_computation *hf, qd_difference *difference);

/* The four ways. Messages give the setting; callers add the file. The writers append the members of an
 * object. */

qd_status qd_computation_of_settings(const json_object *values, qd_megatron_trainer trainer,
                                     qd_computation *c);
void qd_write_settings(const qd_computation *c, qd_text *members);

/* The config gains its family's defaults. */
qd_status qd_computation_of_config(json_object *config, qd_computation *c);

/* `class_name` is that of the trainer's settings, which decides between families that compute the same. */
const qd_family *qd_choose_family(const qd_computation *c, const char *class_name);
void qd_write_config(const qd_computation *c, const qd_family *family, qd_text *members);

/* Appends a comma, and a member on a line of its own. */
QD_PRINTF(3) void qd_add_member(qd_text *members, const char *key, const char *format, ...);

/* Appends a member that lists one of two JSON values for each layer. */
void qd_add_layer_list(qd_text *members, const char *key, const qd_computation *c, const bool *flags,
                       const char *if_on, const char *if_off);

/* Makes an object of them, and frees the text. */
qd_status qd_parse_members(qd_text *members, json_object **object);

/* A setting that has only these values in a model that qdist can describe: a list in JSON. Null is among
 * them. */
typedef struct {
    const char *key, *values;
} qd_demand;

/* The list ends with zeros. *unmet is NULL if all are met. */
qd_status qd_find_unmet(const json_object *object, const qd_demand *demands, const qd_demand **unmet);

/* A setting's value, shortened for a message. */
qd_figure qd_value_figure(json_object *value);

#endif
