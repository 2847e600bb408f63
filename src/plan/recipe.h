/* What the user asks for: which tensors, in which schemes. */
#ifndef QD_RECIPE_H
#define QD_RECIPE_H

#include "choice.h"
#include "scheme.h"
#include "text.h"

typedef struct {
    const char *glob;
    const qd_spec *scheme;
    const char *scheme_text; /* as typed, in lower case, for the record */
} qd_rule;

typedef QD_LIST(const char *) qd_globs;

/* Starts as zeros. It points into the command line. */
typedef struct {
    const qd_spec *scheme; /* for weight matrices; NULL means `none`. Here and in rules, it may be a list. */
    const char *scheme_text; /* as in a rule */
    const qd_preset *preset; /* that `scheme` comes from, or NULL */
    bool is_pure;            /* a preset stands for one scheme throughout */
    const char *imatrix;     /* a path, or NULL */
    bool awaits_imatrix;     /* a dry run, in which a calibration has not made it */
    bool ignores_hessians;   /* of the imatrix */
    bool chooses_types;      /* a plan from which --size starts */
    bool has_max_error;
    double max_error;
    QD_LIST(qd_rule) rules;
    qd_globs includes, excludes;
    qd_globs renames;            /* REGEX=TEXT, for the output; the globs match the source's names */
    bool decodes;                /* undo the source's schemes, even if the output could hold them */
    const qd_spec *float_scheme; /* for every wide float, weight matrix or not; or NULL */
    qd_format_options format_options;
    const char *way_out; /* from a tensor that a scheme refuses, for a command that takes no --rule */
    qd_arena arena;
} qd_recipe;

/* Whether it names any scheme or dtype. */
bool qd_recipe_converts(const qd_recipe *recipe);

/* Whether --scheme or a rule names the scheme, or one of the family. */
bool qd_recipe_uses(const qd_recipe *recipe, const qd_scheme *scheme);
bool qd_recipe_uses_family(const qd_recipe *recipe, qd_scheme_family family);

/* Whether it names any but `none`. */
bool qd_recipe_may_round(const qd_recipe *recipe);

/* A copy, or a cast of everything, treats all tensors alike. */
bool qd_recipe_needs_identities(const qd_recipe *recipe);

/* Once all options are in. */
qd_status qd_recipe_check(const qd_recipe *recipe);

/* Once the output is known: leaves `preset` set only if the mix applies. */
void qd_recipe_settle_preset(qd_recipe *recipe, bool is_for_its_runtime);

/* `text` is a scheme or a list S,S..., in any case, since llama.cpp's users type Q4_K. */
qd_status qd_recipe_set_scheme(qd_recipe *recipe, const char *text);

/* `text` is GLOB=SCHEME. */
qd_status qd_recipe_add_rule(qd_recipe *recipe, const char *text);
qd_status qd_recipe_add_rename(qd_recipe *recipe, const char *text);
void qd_recipe_free(qd_recipe *recipe);

/* Whether --include and --exclude let the tensor through. */
bool qd_recipe_keeps(const qd_recipe *recipe, const qd_tensor *tensor);

/* Fails if one matches nothing. */
qd_status qd_recipe_check_globs(const qd_recipe *recipe, const qd_model *model);

/* The decision that leaves a tensor alone. Only its address counts. */
extern const qd_spec qd_nothing_will_do;

/* Completes one choice for each tensor. Tied names get the same scheme. Fails if
 * a glob matches nothing. */
qd_status qd_recipe_choose(const qd_recipe *recipe, const qd_model *model, qd_choice *choices);

/* Whether --scheme, --dtype or a rule asks for another scheme than `none`, whatever the tensor is. */
bool qd_recipe_names_scheme(const qd_recipe *recipe, const qd_tensor *tensor);

bool qd_recipe_has_rule(const qd_recipe *recipe, const qd_tensor *tensor);

/* The option that gives a scheme to the tensors whose names are the first bytes of this one, and then the
 * glob `rest`. */
void qd_describe_rule(qd_text *out, const char *name, size_t n_bytes, const char *rest, const char *scheme);

/* Appends to the message the option that would leave the tensor as it is. */
void qd_recipe_suggest_sparing(const qd_recipe *recipe, const char *name);

#endif
