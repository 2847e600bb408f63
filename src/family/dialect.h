/* A dialect is one way to spell a model: Hugging Face's, or that of one of GGUF's architectures. It is rows
 * of tensors and of settings, and each row serves both directions. */
#ifndef QD_DIALECT_H
#define QD_DIALECT_H

#include "expr.h"
#include "setting_ids.h"

#define QD_HF_LAYER "model.layers.{L}."
#define QD_GGUF_LAYER "blk.{L}."

enum { QD_MAX_AXES = 4, QD_MAX_FUSED_ROLES = 3, QD_MAX_CONTINUED = 3 };

typedef struct qd_settings qd_settings;

/* Which of the plain weight's rows, or columns, is the dialect's i-th. The settings are the layer's. */
typedef uint64_t qd_order(const qd_settings *settings, uint64_t i);

/* How a dialect's tensor is made from the plain weights of its roles, set one under another. A plain matrix
 * has a row for each output. The steps come in this order, and a bias takes only the first. forms.c undoes
 * them. */
typedef struct {
    qd_order *rows, *columns;
    bool transposes;       /* the last two axes */
    qd_map map;            /* unless its scale is 0 */
    qd_setting_id factor;  /* where that is not 0, it is the map's scale */
    bool drops_rows;       /* that no tensor of the dialect keeps; they come back as zeros */
    bool narrows_integers; /* to 32 bits, as they stay on the way back */
} qd_form;

extern const qd_form qd_paired_halves; /* in each head, the two halves of the turned rows alternate */
extern const qd_form qd_plus_one;      /* the factor itself, where the model adds 1 to what it learned */
extern const qd_form qd_transposed;

/* Of the rows for a role, the first whose condition holds is written, and all are read. */
typedef struct {
    const char *pattern; /* of a module's name: {L} is its layer, and {E} its expert */
    unsigned role, with[QD_MAX_FUSED_ROLES - 1];
    const qd_form *form;
    qd_setting_id
        shape[QD_MAX_AXES]; /* of the weight, if the form changes it otherwise than by transposing */
    qd_setting_id when;     /* if not 0, only for a layer in which that is not 0 */
    bool is_stacked;        /* it holds a layer's experts, along a new first axis */
    bool is_bare;           /* the weight's name has no ".weight", and the bias's ends in "_bias" */
    bool is_continued;      /* the next row holds other rows of the same roles */
} qd_tensor_row;

/* In Hugging Face's dialect, a row hides its base's rows for the same setting, and of several that a config
 * has the last counts. In GGUF's, it hides the one with the same key. It may lack the other field to do only
 * that. */
typedef struct {
    const char *key; /* dots lead into a config's objects */
    qd_setting_id setting;
    qd_setting_id when; /* if not 0, the setting is there only where that one is not 0 */
    bool is_optional;   /* in a config: it may be absent, null or 0 */

    /* In GGUF, a setting of 0 has no entry, unless it is a flag or one of these holds. */
    bool keeps_zero;
    bool is_per_layer;            /* a list with each layer's */
    qd_setting_id per_layer_when; /* likewise, if this is not 0 */
    uint8_t n_listed;             /* a list of so many consecutive settings */
} qd_setting_row;

/* Its rows add to those of its base, and win over them. Lists may be NULL, and end with zeros. */
typedef struct qd_dialect {
    const struct qd_dialect *base;
    const char *const *prefixes; /* that a name may have or lack; the first that fits counts */
    const qd_tensor_row *tensors;
    const qd_setting_row *settings;
} qd_dialect;

/* The names that most families share. */
extern const qd_dialect qd_standard_hf, qd_standard_gguf;
extern const qd_tensor_row qd_mixtral_tensors[];

/* The length of the match at the name's start, or 0. It sets the layer and expert that it meets. */
size_t qd_match_pattern(const char *pattern, const char *name, qd_identity *identity);

/* The rows that fit a name, in order. Set `dialect` and `name`, and call qd_next_match until it is false. */
typedef struct {
    const qd_dialect *dialect; /* then the one that has the row */
    const char *name;
    const char *const *prefixes;
    const qd_tensor_row *row;
    qd_identity identity; /* with the row's first role */
} qd_match;

bool qd_next_match(qd_match *match);

/* By the first row that fits, or zeros. */
qd_identity qd_parse_name(const qd_dialect *dialect, const char *name);

size_t qd_count_roles(const qd_tensor_row *row);

static inline unsigned qd_role_in(const qd_tensor_row *row, size_t index) {
    return index == 0 ? row->role : row->with[index - 1];
}

/* The row that writes the role in this layer, or NULL. Without settings, conditions do not count. */
const qd_tensor_row *qd_row_for(const qd_dialect *dialect, const qd_settings *layer, unsigned role);

/* The first row that holds this role alone, and of one expert; or NULL. */
const qd_tensor_row *qd_own_row_for(const qd_dialect *dialect, unsigned role);

typedef struct {
    char text[128];
} qd_spelling;

/* Empty if the row is NULL. An {E} stays unless the identity has an expert. */
qd_spelling qd_spell_row(const qd_tensor_row *row, qd_identity identity);

static inline qd_spelling qd_spell(const qd_dialect *dialect, qd_identity identity) {
    return qd_spell_row(qd_row_for(dialect, NULL, identity.role), identity);
}

/* Calls `visit` for each row of GGUF's settings that no other hides, the base's first. */
qd_status qd_each_entry_row(const qd_dialect *dialect, qd_status (*visit)(void *, const qd_setting_row *),
                            void *context);

/* The rows of a config's setting, up to the next one's; or NULL. */
const qd_setting_row *qd_config_rows_for(const qd_dialect *dialect, qd_setting_id setting);

/* What the standard names tell, which is what llama.cpp's own tools go by. It takes the alias, if there is
 * one. Only a whole standard name makes the result known. */
qd_identity qd_standard_identity(const qd_tensor *tensor);

#endif
