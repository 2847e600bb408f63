/* A tensor takes the scheme of the first rule that matches any of its names. Without one it takes --dtype, or
 * else --scheme unless its identity, type or shape spares it (roles.h). Tied names share one choice. A preset
 * and a runtime may then amend the choices. */
#include "recipe.h"

#include "roles.h"
#include "text.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_LIST = 8 };

const qd_spec qd_nothing_will_do = {0};

typedef struct {
    size_t count;
    char texts[MAX_LIST][QD_SCHEME_TEXT_BYTES];
} scheme_texts;

static qd_status split_schemes(const char *text, scheme_texts *list) {
    for (list->count = 0;; text++) {
        text += strspn(text, " ");
        size_t length = strcspn(text, ","), n_kept = length;
        while (n_kept > 0 && text[n_kept - 1] == ' ') n_kept--;
        if (list->count == MAX_LIST) return qd_fail_usage("a list holds at most %d schemes", MAX_LIST);
        if (n_kept >= QD_SCHEME_TEXT_BYTES)
            return qd_fail_usage("a scheme has at most %d characters", QD_SCHEME_TEXT_BYTES - 1);
        char *scheme = list->texts[list->count++];
        *(char *)mempcpy(scheme, text, n_kept) = '\0';
        if (list->count > 1 && *scheme >= '0' && *scheme <= '9')
            return qd_fail_usage("commas separate schemes; join numbers with x, as in p=200x200x250");
        text += length;
        if (!*text) return QD_OK;
    }
}

static qd_status read_schemes(qd_arena *arena, const char *text, const qd_spec **schemes,
                              const char **lowered) {
    char *copy = qd_arena_string(arena, text);
    QD_NEED(*lowered = copy);
    for (; *copy; copy++) *copy = (char)tolower((unsigned char)*copy);
    scheme_texts list;
    qd_spec *specs;
    QD_TRY(split_schemes(*lowered, &list));
    QD_NEW(arena, specs, list.count);
    for (size_t i = 0; i < list.count; i++) {
        QD_TRY(qd_spec_parse(list.texts[i], &specs[i]));
        if (i > 0) specs[i - 1].next = &specs[i];
    }
    *schemes = specs;
    return QD_OK;
}

bool qd_recipe_converts(const qd_recipe *recipe) {
    return recipe->scheme || recipe->rules.count || recipe->float_scheme ||
           qd_gives_types(&recipe->format_options) || recipe->chooses_types;
}

bool qd_recipe_may_round(const qd_recipe *recipe) {
    bool rounds = recipe->float_scheme || qd_gives_types(&recipe->format_options) || recipe->chooses_types ||
                  (recipe->scheme && !qd_is_none(recipe->scheme));
    for (size_t i = 0; i < recipe->rules.count; i++) rounds |= !qd_is_none(recipe->rules.items[i].scheme);
    return rounds;
}

bool qd_recipe_needs_identities(const qd_recipe *recipe) {
    return qd_recipe_may_round(recipe) && (!recipe->float_scheme || recipe->rules.count);
}

bool qd_recipe_uses(const qd_recipe *recipe, const qd_scheme *scheme) {
    for (size_t i = 0; i <= recipe->rules.count; i++) {
        const qd_spec *list = i < recipe->rules.count ? recipe->rules.items[i].scheme : recipe->scheme;
        for (const qd_spec *spec = list; spec; spec = spec->next)
            if (qd_scheme_of(spec) == scheme) return true;
    }
    return false;
}

bool qd_recipe_uses_family(const qd_recipe *recipe, qd_scheme_family family) {
    for (const qd_scheme *const *scheme = qd_schemes; *scheme; scheme++)
        if ((*scheme)->family == family && qd_recipe_uses(recipe, *scheme)) return true;
    return false;
}

qd_status qd_recipe_check(const qd_recipe *recipe) {
    if (recipe->is_pure && !recipe->scheme)
        return qd_fail_usage(
            "--pure gives every matrix the type of --scheme; add one, such as --scheme q4_k");
    if (recipe->has_max_error && recipe->format_options.types_from)
        return qd_fail_usage("--max-error and --types-from would both choose the types; drop one of them");
    if (recipe->has_max_error && recipe->preset && !recipe->preset->names_type && !recipe->is_pure)
        return qd_fail_usage(
            "--max-error chooses among schemes, and %s is a fixed mix; give a list such as --scheme %s,q8_0",
            recipe->preset->name, recipe->scheme_text);
    if (recipe->has_max_error && !recipe->scheme && recipe->rules.count == 0)
        return qd_fail_usage("--max-error chooses among schemes; add a list such as --scheme int4,int8");
    for (size_t i = 0; !recipe->has_max_error && i <= recipe->rules.count; i++) {
        qd_rule rule = i < recipe->rules.count
                           ? recipe->rules.items[i]
                           : (qd_rule){.scheme = recipe->scheme, .scheme_text = recipe->scheme_text};
        if (rule.scheme && rule.scheme->next)
            return qd_fail_usage("'%s' is a list of schemes; add --max-error to choose among them",
                                 rule.scheme_text);
    }
    return QD_OK;
}

void qd_recipe_settle_preset(qd_recipe *recipe, bool is_for_its_runtime) {
    const qd_preset *preset = recipe->preset;
    if (preset && (recipe->is_pure || recipe->has_max_error || (preset->names_type && !is_for_its_runtime)))
        recipe->preset = NULL;
    if (recipe->preset) recipe->scheme = preset->scheme;
}

qd_status qd_recipe_set_scheme(qd_recipe *recipe, const char *text) {
    return read_schemes(&recipe->arena, text, &recipe->scheme, &recipe->scheme_text);
}

qd_status qd_recipe_add_rule(qd_recipe *recipe, const char *text) {
    const char *first = strchr(text, '=');
    if (!first) return qd_fail_usage("a rule has the form GLOB=SCHEME, such as 'lm_head.*=int8'");
    qd_rule rule;
    /* Both a name and a scheme may contain '=', so the rule splits where the rest is a scheme. */
    for (const char *split = first; split; split = strchr(split + 1, '=')) {
        if (read_schemes(&recipe->arena, split + 1, &rule.scheme, &rule.scheme_text) != QD_OK) continue;
        QD_NEED(rule.glob = qd_arena_copy(&recipe->arena, text, (size_t)(split - text)));
        QD_APPEND(recipe->rules, rule);
        return QD_OK;
    }
    return read_schemes(&recipe->arena, first + 1, &rule.scheme, &rule.scheme_text);
}

void qd_recipe_free(qd_recipe *recipe) {
    free(recipe->rules.items);
    free(recipe->includes.items);
    free(recipe->excludes.items);
    free(recipe->renames.items);
    free(recipe->format_options.entries.items);
    qd_arena_free(&recipe->arena);
}

static bool matches_name(const char *glob, const char *name) {
    return name && (strcmp(glob, name) == 0 || fnmatch(glob, name, 0) == 0);
}

static bool matches(const char *glob, const qd_tensor *tensor) {
    return matches_name(glob, tensor->name) || matches_name(glob, tensor->alias) ||
           matches_name(glob, tensor->former_name);
}

static bool matches_one_of(const qd_globs *globs, const qd_tensor *tensor) {
    for (size_t i = 0; i < globs->count; i++)
        if (matches(globs->items[i], tensor)) return true;
    return false;
}

bool qd_recipe_keeps(const qd_recipe *recipe, const qd_tensor *tensor) {
    bool is_included = recipe->includes.count == 0 || matches_one_of(&recipe->includes, tensor);
    return is_included && !matches_one_of(&recipe->excludes, tensor);
}

static qd_status check_glob(const char *option, const char *glob, const qd_model *model) {
    for (size_t i = 0; i < model->tensors.count; i++)
        if (matches(glob, &model->tensors.items[i])) return QD_OK;
    for (size_t i = 0; i < model->replaced.count; i++)
        if (model->replaced.items[i].is_scales && matches(glob, &model->replaced.items[i])) return QD_OK;
    for (size_t i = 0; i < model->dropped_names.count; i++)
        if (matches_name(glob, model->dropped_names.items[i])) return QD_OK;
    return qd_fail_usage("%s '%s' matches no tensor; a glob must match the whole name, and `qdist inspect` "
                         "lists the names",
                         option, glob);
}

qd_status qd_recipe_check_globs(const qd_recipe *recipe, const qd_model *model) {
    for (size_t i = 0; i < recipe->rules.count; i++)
        QD_TRY(check_glob("--rule", recipe->rules.items[i].glob, model));
    for (size_t i = 0; i < recipe->includes.count; i++)
        QD_TRY(check_glob("--include", recipe->includes.items[i], model));
    for (size_t i = 0; i < recipe->excludes.count; i++)
        QD_TRY(check_glob("--exclude", recipe->excludes.items[i], model));
    return QD_OK;
}

static size_t first_rule(const qd_recipe *recipe, const qd_tensor *tensor) {
    size_t rule = 0;
    while (rule < recipe->rules.count && !matches(recipe->rules.items[rule].glob, tensor)) rule++;
    return rule;
}

static bool is_none(const qd_spec *scheme) {
    return !scheme || qd_is_none(scheme);
}

static const qd_spec *scheme_of(const qd_recipe *recipe, size_t rule) {
    if (rule < recipe->rules.count) return recipe->rules.items[rule].scheme;
    return recipe->float_scheme ? recipe->float_scheme : recipe->scheme;
}

bool qd_recipe_has_rule(const qd_recipe *recipe, const qd_tensor *tensor) {
    return first_rule(recipe, tensor) < recipe->rules.count;
}

bool qd_recipe_names_scheme(const qd_recipe *recipe, const qd_tensor *tensor) {
    return !is_none(scheme_of(recipe, first_rule(recipe, tensor)));
}

/* Loaders keep the bias that chooses experts in F32. */
static bool is_cast_master(const qd_model *model, const qd_tensor *tensor, const qd_spec *scheme) {
    qd_identity identity = tensor->identity;
    return model->has_masters && tensor->dtype == QD_F32 && qd_scheme_of(scheme)->is_plain && !scheme->next &&
           !identity.is_optimizer_state && identity.role != QD_ROLE_CHOICE_BIAS &&
           identity.parameter != QD_PARAMETER_SCALE && identity.parameter != QD_PARAMETER_BUFFER;
}

static void choose_scheme(const qd_recipe *recipe, const qd_model *model, const qd_tensor *tensor,
                          size_t rule, qd_choice *choice) {
    bool has_rule = rule < recipe->rules.count;
    const qd_spec *scheme = scheme_of(recipe, rule);
    choice->scheme = &qd_spec_none;
    choice->has_rule = has_rule;
    choice->glob = has_rule ? recipe->rules.items[rule].glob : NULL;
    if (choice->decision) scheme = choice->decision;
    if (scheme == &qd_nothing_will_do) choice->reason = "no scheme meets the error bound";
    if (is_none(scheme) || choice->reason) return;
    if (!has_rule && !recipe->float_scheme && !is_cast_master(model, tensor, scheme))
        choice->reason = qd_reason_to_spare(tensor);
    if (!choice->reason && (has_rule || qd_dtype_is_wide_float(tensor->dtype))) choice->scheme = scheme;
}

qd_status qd_recipe_choose(const qd_recipe *recipe, const qd_model *model, qd_choice *choices) {
    QD_TRY(qd_recipe_check_globs(recipe, model));
    const qd_tensor *tensors = model->tensors.items;
    size_t n_kept = 0;
    /* What an owner's tied names have in common: the first rule, and the name that tells the role. */
    struct {
        size_t rule, telling;
    } *groups = calloc(model->tensors.count + 1, sizeof *groups);
    QD_NEED(groups);
    for (size_t i = 0; i < model->tensors.count; i++) {
        choices[i].is_kept = qd_recipe_keeps(recipe, &tensors[i]);
        n_kept += choices[i].is_kept;
        groups[i].rule = choices[i].is_kept ? first_rule(recipe, &tensors[i]) : recipe->rules.count;
        groups[i].telling = i;
        size_t owner = tensors[i].tied_to;
        if (owner == QD_UNTIED) continue;
        if (groups[i].rule < groups[owner].rule) groups[owner].rule = groups[i].rule;
        /* A pickled optimizer lists the model's own parameters. */
        if (tensors[groups[owner].telling].identity.is_optimizer_state) groups[owner].telling = i;
    }
    for (size_t i = 0; i < model->tensors.count; i++) {
        size_t owner = tensors[i].tied_to == QD_UNTIED ? i : tensors[i].tied_to;
        choose_scheme(recipe, model, &tensors[groups[owner].telling], groups[owner].rule, &choices[i]);
    }
    free(groups);
    if (n_kept == 0 && model->tensors.count > 0)
        return qd_fail_usage("--include and --exclude leave no tensor; widen them");
    return QD_OK;
}

/* The user will paste this into a shell. */
void qd_describe_rule(qd_text *out, const char *name, size_t n_bytes, const char *rest, const char *scheme) {
    qd_text_add(out, "--rule '");
    for (const char *c = name; c < name + n_bytes; c++) {
        if (*c == '\'') {
            qd_text_add(out, "'\\''");
        } else if ((unsigned char)*c < 0x20 || *c == 0x7F) {
            qd_text_add(out, "?");
        } else {
            if (strchr("*?[\\", *c)) qd_text_add(out, "\\");
            qd_text_append(out, c, 1);
        }
    }
    qd_text_format(out, "%s=%s'", rest, scheme);
}

void qd_recipe_suggest_sparing(const qd_recipe *recipe, const char *name) {
    if (recipe->way_out || recipe->float_scheme) {
        qd_set_message("%s; %s", qd_message(),
                       recipe->way_out ? recipe->way_out : "choose a wider --dtype, or none");
        return;
    }
    qd_text rule = {0};
    qd_describe_rule(&rule, name, strlen(name), "", qd_scheme_none.name);
    if (!rule.failed)
        qd_set_message("%s; to leave it alone, add %s%s", qd_message(), rule.data,
                       recipe->rules.count ? " before the other rules" : "");
    qd_text_free(&rule);
}
