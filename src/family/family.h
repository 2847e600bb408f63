/* A family says which weights and settings a kind of model has, and how each dialect spells them. It is data:
 * a file such as llama.c, and a row in family_table.h. Nothing here reads a file. */
#ifndef QD_FAMILY_H
#define QD_FAMILY_H

#include "dialect.h"

#define QD_JSON(...) #__VA_ARGS__
#define QD_WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

struct json_object;

/* A weight as transformers computes with it, but with outputs first, and with each expert apart. Of the rows
 * for a role, the first whose condition holds counts. A layer lacks the weight if an axis is 0, so a row
 * without a shape takes a standard weight away. */
typedef struct {
    unsigned role;
    qd_setting_id shape[QD_MAX_AXES];
    qd_setting_id when; /* if not 0, only for a layer in which that is not 0 */
    qd_setting_id bias; /* if this is not 0 there, a bias with the first axis comes with it */
    bool is_outside_layers, is_per_expert;
    bool is_optional;
} qd_weight;

/* Llama's, and those that the shared flags add. It ends with zeros. */
extern const qd_weight qd_standard_weights[];

/* For a family whose up projection has the gate's rows first, in every dialect. */
extern const qd_weight qd_joint_gate_weights[];

/* GGUF's general.architecture stands for a dialect, and for the computation that goes with it. */
typedef struct {
    const char *name;
    const qd_dialect *dialect;
    const char *const *activations; /* transformers' names for the one that it computes, or NULL */
    uint32_t window_period;         /* all layers slide but the last of each so many; with 0, none does */
    /* The file may give another period, or a flag for each layer. */
    enum { QD_FIXED_WINDOWS, QD_PERIODIC_WINDOWS, QD_LISTED_WINDOWS } windows;
    bool takes_longrope, takes_yarn_betas;
    bool takes_rope_factors, needs_square_queries;
    bool rounds_yarn_ramp; /* even without `truncate`, as in its released models, which get a note */
    /* What yarn_log_multiplier does to the rope, if it scales the scores as in DeepSeek; see rope_entries.c.
     * The last is for one that leaves the scores alone. */
    enum {
        QD_NO_LOG_MULTIPLIER,
        QD_REPLACES_YARN_SCALE,
        QD_DIVIDES_YARN_SCALE,
        QD_IS_MSCALE_ALL_DIM
    } log_multiplier;
    bool lacks_yarn_scale;          /* its attention factor is 1 */
    bool has_dense_layers_anywhere; /* in a mixture, and not only at its start */
    enum { QD_HEAD_OR_EMBEDDING, QD_HEAD_ONLY, QD_EMBEDDING_ONLY, QD_NO_LOGITS } logits_from;
    /* The rare exception: names a setting that it cannot follow, or returns NULL. */
    const char *(*find_misfit)(const qd_settings *settings);
    /* Likewise for a setting that matters only in longer texts. It cuts the context to where the two agree.
     */
    const char *(*find_shorter_context)(const qd_settings *settings, double *context);
} qd_architecture;

extern const char *const qd_silu[], *const qd_tanh_gelu[];

/* Several families are written as these. */
extern const qd_architecture qd_architecture_llama, qd_architecture_qwen2;

/* The standard ones, with attention_bias and mlp_bias, and with paired halves in queries and keys. */
extern const qd_dialect qd_llama_hf, qd_llama_gguf;

enum { QD_MAX_WEIGHT_LISTS = 3 };

/* Lists of words may be NULL, and end with NULL. */
typedef struct qd_family {
    const char *model_type;
    const char *const *synonyms; /* other model types that are the same */
    const char *const
        *wrappers; /* multimodal ones, whose text_config is of this family unless it names another */
    const char *model_class;          /* in `architectures`; the one that predicts tokens, if there is one */
    const char *base_class;           /* the one without a head, or NULL */
    const char *const *other_classes; /* globs of those that convert too */
    bool is_released_with_code;       /* so an auto_map need not mean another computation */

    const qd_weight *weights[QD_MAX_WEIGHT_LISTS]; /* that come before the standard ones */
    bool may_lack_biases;                          /* transformers and llama.cpp then take zeros */
    bool repeats_embedding;                        /* under several names */
    const char *const *left_out;                   /* globs of tensors that the language model does not use */

    const qd_dialect *hf;
    float values[QD_N_SETTINGS];    /* before the config is read */
    const char *defaults;           /* JSON: the settings that a config may leave out */
    const char *fixed;              /* JSON: those that this family's code does not read, with their effect */
    const char *activation_key;     /* if it is not hidden_act */
    const char *const *layer_types; /* that describe_layer knows, beside full and sliding attention */
    bool slides_first_layers;       /* max_window_layers is where the windows end, not where they start */

    /* The rare exceptions. The first works out settings from those that rows have read. The second changes a
     * layer's copy of them, in which the standard flags of a layer are set. */
    qd_status (*derive)(qd_settings *settings);
    void (*describe_layer)(qd_settings *layer, uint32_t index);

    const struct qd_decoder *decoder; /* see formula.h; NULL if the forward pass does not compute it */
    bool has_encoder;

    const qd_dialect *megatron; /* or NULL */

    const qd_architecture *gguf, *gguf_fallback; /* the second, or NULL, if the first cannot run a model */
    /* On the way back, the reverse of `derive`. The settings have what the entries and tensors tell. What it
     * suggests to their config wins over the rows. */
    qd_status (*recall)(qd_settings *settings, const struct json_object *entries);
    /* What its GGUF comes back as, if transformers cannot run this family without its tower. */
    const struct qd_family *text_family;
    const char *demands; /* JSON: the only value of a setting that llama.cpp can follow, or a list of such */
    const char *limits;  /* of its GGUF, in a few words for `qdist families`; or NULL */
} qd_family;

/* Ends with NULL. */
extern const qd_family *const qd_families[];

/* By a parsed config.json, which may be NULL. NULL if there is none. */
const qd_family *qd_family_of(const struct json_object *config);

/* Whether the config is a multimodal model's, around one of a family. */
bool qd_is_wrapper(const struct json_object *config);

/* The row for a role that these settings, of a layer or of the whole model, have; or NULL. */
const qd_weight *qd_weight_for(const qd_settings *settings, unsigned role);

/* Gives an identity to each tensor that the config's family has a Hugging Face name for. It changes nothing
 * else, and does not check the settings. */
void qd_identify_by_family(const struct json_object *config, qd_model *model);

static inline bool qd_is_weight_of(qd_identity identity, qd_role role) {
    return identity.role == role && identity.parameter == QD_PARAMETER_WEIGHT;
}

#endif
