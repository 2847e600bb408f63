/* A family says which tensors and settings a kind of model has, and how each dialect spells them. It is data:
 * a file such as llama.c, and a row in family_table.h. Nothing here reads a file. */
#ifndef QD_FAMILY_H
#define QD_FAMILY_H

#include "model.h"

#define QD_HF_LAYER "model.layers.{L}."
#define QD_GGUF_LAYER "blk.{L}."
#define QD_JSON(...) #__VA_ARGS__

struct json_object;

/* The groups of tensors that a model may have. */
enum {
    QD_HAS_BASICS = 1 << 0,
    QD_HAS_HEAD = 1 << 1,
    QD_HAS_DENSE_FFN = 1 << 2,
    QD_HAS_EXPERTS = 1 << 3,
    QD_HAS_SHARED_EXPERT = 1 << 4,
    QD_HAS_QK_NORMS = 1 << 5,
    QD_HAS_POST_NORMS = 1 << 6,
    QD_HAS_QKV_BIASES = 1 << 7,
    QD_HAS_OUTPUT_BIAS = 1 << 8,
    QD_HAS_FFN_BIASES = 1 << 9,
};

typedef enum {
    QD_NO_SETTING,

    /* Counts. */
    QD_ONE,
    QD_N_LAYERS,
    QD_N_HEADS,
    QD_N_KEY_HEADS,
    QD_CONTEXT,
    QD_WINDOW,
    QD_VOCABULARY,
    QD_HIDDEN,
    QD_HEAD_DIM,
    QD_QUERIES, /* the rows of all heads */
    QD_KEYS,
    QD_FFN,
    QD_N_EXPERTS,
    QD_N_USED_EXPERTS,
    QD_EXPERT_FFN,
    QD_SHARED_FFN,

    /* Numbers above 0. */
    QD_FIRST_REAL_SETTING,
    QD_NORM_EPSILON = QD_FIRST_REAL_SETTING,
    QD_SCORE_DIVISOR, /* attention's scores are divided by its square root */
    QD_SCORE_CAP,     /* c in c * tanh(x / c) */
    QD_LOGIT_CAP,

    QD_N_SETTINGS
} qd_setting_id;

/* What holds for a role in every family. */
typedef struct {
    unsigned weight_group, bias_group; /* 0 if no family has that tensor */
    qd_setting_id shape[2];            /* of the weight, outputs first; a bias has the first axis */
    bool is_outside_layers, is_per_expert;
} qd_role_facts;

extern const qd_role_facts qd_roles[QD_N_ROLES];

/* How a dialect's tensor differs from the one that transformers computes with. */
typedef enum {
    QD_AS_IS,
    QD_PAIRED_HALVES, /* in each head, the rows of the two halves alternate */
    QD_PLUS_ONE,      /* the factor itself, where the model adds 1 to what it learned */
    QD_STACKED,       /* a layer's experts, along a new first axis */
} qd_form;

/* A row serves both directions. Where several have one role or one name, the first is the one written. */
typedef struct {
    const char *pattern; /* of a module's name: {L} is its layer, and {E} its expert */
    qd_role role;
    qd_form form;
    bool is_bare; /* the pattern names the weight itself, with no ".weight" after it */
} qd_tensor_row;

typedef struct {
    const char *key;
    qd_setting_id setting;
    unsigned group;   /* if not 0, only a model with that group has it */
    bool is_optional; /* absent or null, it leaves the setting as it is */
} qd_setting_row;

/* Its rows add to those of its base, and win over them. Lists may be NULL, and end with zeros. */
typedef struct qd_dialect {
    const struct qd_dialect *base;
    const char *optional_prefix; /* that a name may lack */
    const qd_tensor_row *tensors;
    const qd_setting_row *settings;
} qd_dialect;

/* The names that most families share. */
extern const qd_dialect qd_standard_hf, qd_standard_gguf;
extern const qd_tensor_row qd_mixtral_tensors[];

typedef struct qd_settings qd_settings;

/* GGUF's general.architecture stands for a dialect, and for the computation that goes with it. */
typedef struct {
    const char *name;
    const qd_dialect *dialect;
    const char *const *activations; /* transformers' names for the one that it computes */
    uint32_t window_period;         /* all layers slide but the last of each so many; with 0, none does */
    bool normalizes_experts;        /* it scales the chosen experts' weights to a sum of 1 */
    bool takes_rope_factors, needs_square_queries;
    enum { QD_HEAD_OR_EMBEDDING, QD_HEAD_ONLY, QD_EMBEDDING_ONLY } logits_from;
    /* The rare exception: names a setting that it cannot follow, or returns NULL. */
    const char *(*find_misfit)(const qd_settings *settings);
} qd_architecture;

extern const char *const qd_silu[], *const qd_tanh_gelu[];

/* Several families are written as this one. */
extern const qd_architecture qd_architecture_llama;

typedef struct {
    const char *model_type;
    const char *base_class;           /* the one without a head */
    unsigned groups, optional_groups; /* a setting turns an optional one on */
    const qd_dialect *hf;
    const qd_architecture *gguf, *gguf_fallback; /* the second, or NULL, if the first cannot run a model */

    const char *defaults;       /* JSON: the settings that a config may leave out */
    const char *fixed;          /* JSON: those that this family's code does not read, with their effect */
    const char *activation_key; /* if it is not hidden_act */
    uint32_t window_period;     /* without layer_types, the last of each so many layers never slides */
    bool slides_first_layers;   /* max_window_layers is where the windows end, not where they start */
} qd_family;

/* Ends with NULL. */
extern const qd_family *const qd_families[];

/* By a parsed config.json, which may be NULL. NULL if there is none. */
const qd_family *qd_family_of(const struct json_object *config);

/* Gives an identity to each tensor that the config's family has a Hugging Face name for. It changes nothing
 * else, and does not check the settings. */
void qd_identify_by_family(const struct json_object *config, qd_model *model);

/* The length of the match at the name's start, or 0. It sets the layer and expert that it meets. */
size_t qd_match_pattern(const char *pattern, const char *name, qd_identity *identity);

/* Zeros if the dialect has no such name. */
qd_identity qd_parse_name(const qd_dialect *dialect, const char *name);

typedef struct {
    char text[128];
} qd_spelling;

/* The row that writes the role, or NULL. */
const qd_tensor_row *qd_row_for(const qd_dialect *dialect, qd_role role);

/* Empty if the dialect has no such tensor. An {E} stays unless the identity has an expert. */
qd_spelling qd_spell(const qd_dialect *dialect, qd_identity identity);

static inline bool qd_is_weight_of(qd_identity identity, qd_role role) {
    return identity.role == role && identity.parameter == QD_PARAMETER_WEIGHT;
}

/* The tensor's identity if it is known, and otherwise what the standard names tell, which is what llama.cpp's
 * own tools go by. Only a whole standard name makes the result known. */
qd_identity qd_standard_identity(const qd_tensor *tensor);

#endif
