/* What is to become of each tensor. The recipe makes these choices, and the output's runtime may amend them.
 */
#ifndef QD_CHOICE_H
#define QD_CHOICE_H

#include "model.h"
#include "text.h"

typedef struct {
    const qd_spec *decision; /* of trials, which replaces the recipe's scheme; or NULL */
    bool is_kept, has_rule;
    const char *glob;      /* of that rule, or NULL */
    const qd_spec *scheme; /* may be a list, as may that of --scheme */
    const char *reason;    /* why `--scheme` does not apply, or NULL */

    /* Only a runtime sets these. */
    const char *name;        /* in the output, or NULL for its own */
    const qd_tensor *edited; /* what is converted in its place, or NULL */
    bool keeps_codes;        /* the scheme is an exact repack, which a mix leaves alone */
    uint32_t least_rows;     /* see qd_tensor */
    uint32_t peak_set;       /* see qd_task */
} qd_choice;

/* The options that only some runtimes heed. */
typedef struct {
    bool keeps_shapes, is_for_vllm;
    const char *activations, *pre_tokenizer, *types_from; /* or NULL */
    const qd_text *types;          /* in place of that file: what --size chose; or NULL */
    QD_LIST(const char *) entries; /* KEY=VALUE */
} qd_format_options;

static inline bool qd_gives_types(const qd_format_options *options) {
    return options->types_from || options->types;
}

typedef struct qd_preset qd_preset;

typedef struct {
    const qd_model *source;  /* with the names that --rename gives */
    qd_choice *choices;      /* one for each of its tensors */
    qd_model *target;        /* has no tensors yet, and takes notes and side files */
    const qd_spec *scheme;   /* of --scheme, or NULL */
    const qd_preset *preset; /* that it comes from, or NULL */
    bool restores;
    const qd_format_options *options;
    bool has_max_error;
} qd_proposal;

typedef qd_status (*qd_amender)(const qd_proposal *proposal);

/* A name for --scheme that stands for a mix: `scheme`, and then what `amend` changes. */
struct qd_preset {
    const char *name;
    bool names_type; /* it is a scheme's name too, and means the mix only for its own runtime */
    const qd_spec *scheme;
    qd_amender amend;
    const void *details;
};

static inline void qd_choose(qd_choice *choice, const qd_spec *scheme, const char *reason) {
    choice->scheme = scheme;
    choice->reason = reason;
}

#endif
