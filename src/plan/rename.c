#include "rename.h"

#include "names.h"

#include <ctype.h>
#include <string.h>

enum { MAX_GROUPS = 10 };

typedef struct {
    regex_t regex;
    const char *replacement;
} renamer;

static qd_status translate_escape(char c, bool is_in_brackets, qd_text *pattern) {
    const char *class = c == 'd' ? "0-9" : c == 'w' ? "[:alnum:]_" : c == 's' ? "[:space:]" : NULL;
    /* They are not POSIX's, and some overflow the stack of the C library's matcher. */
    if (c >= '1' && c <= '9') return qd_fail_usage("only the TEXT of REGEX=TEXT may cite a group as \\%c", c);
    if (class)
        qd_text_format(pattern, is_in_brackets ? "%s" : "[%s]", class);
    else if (isalpha((unsigned char)c) && (is_in_brackets || c != 'b'))
        return qd_fail_usage("the expression has \\%c, and only \\d, \\w, \\s and \\b are known; "
                             "write a class in brackets, such as [^0-9]",
                             c);
    else
        qd_text_format(pattern, is_in_brackets ? "[.%c.]" : c == '=' ? "%c" : "\\%c", c);
    return QD_OK;
}

/* POSIX's extended syntax, and the escapes that everyone types. The rest of Perl's and Python's is refused,
 * because regcomp would give it another meaning without complaint. */
static qd_status translate(const char *text, qd_text *pattern, const char **end) {
    const char *first_member = NULL; /* of the open brackets */
    qd_text_add(pattern, "");
    for (; *text && *text != '='; text++) {
        if (text[0] == '\\' && text[1]) {
            QD_TRY(translate_escape(*++text, first_member != NULL, pattern));
            continue;
        }
        if (!first_member && strchr("(*+?}", text[0]) && text[1] == '?')
            return qd_fail_usage("POSIX extended regular expressions have no '%.2s'; use a plain group, or "
                                 "[^.]* for a match that stops at a dot",
                                 text);
        size_t length = first_member && qd_starts_with(text, "[:") ? strcspn(text, "]=") : 0;
        if (text[length] != ']') length = 0;
        if (!first_member && *text == '[')
            first_member = text + 1 + (text[1] == '^');
        else if (*text == ']' && text != first_member)
            first_member = NULL;
        qd_text_append(pattern, text, length + 1);
        text += length;
    }
    *end = text;
    return qd_text_status(pattern);
}

static qd_status check_replacement(const renamer *r) {
    for (const char *c = r->replacement; *c; c++) {
        if (qd_starts_with(c, "\\g<") || (c[0] == '$' && (c[1] == '{' || isdigit((unsigned char)c[1]))))
            return qd_fail_usage("TEXT cites a group as \\1, not as $1 or \\g<1>; a dollar sign is \\$");
        if (c[0] != '\\' || !c[1]) continue;
        if (isdigit((unsigned char)*++c) && (size_t)(*c - '0') > r->regex.re_nsub)
            return qd_fail_usage("the expression has no group \\%c; put one in parentheses", *c);
    }
    return QD_OK;
}

qd_status qd_compile_regex(const char *text, regex_t *regex, const char **end) {
    qd_text pattern = {0};
    qd_status status = translate(text, &pattern, end);
    int error = status == QD_OK ? regcomp(regex, pattern.data, REG_EXTENDED) : 0;
    qd_text_free(&pattern);
    QD_TRY(status);
    if (!error) return QD_OK;
    char cause[128];
    regerror(error, regex, cause, sizeof cause);
    return qd_fail_usage("not a POSIX extended regular expression (%s)", cause);
}

static qd_status compile(const char *text, renamer *r) {
    const char *end;
    QD_TRY(qd_compile_regex(text, &r->regex, &end));
    r->replacement = end + 1;
    qd_status status = !*end || end == text
                           ? qd_fail_usage("a rename has the form REGEX=TEXT, such as '^module\\.='")
                           : check_replacement(r);
    if (status != QD_OK) regfree(&r->regex);
    return status;
}

qd_status qd_recipe_add_rename(qd_recipe *recipe, const char *text) {
    renamer r;
    QD_TRY(compile(text, &r));
    regfree(&r.regex);
    QD_APPEND(recipe->renames, text);
    return QD_OK;
}

static void add_replacement(qd_text *out, const char *replacement, const char *name,
                            const regmatch_t *groups) {
    for (const char *c = replacement; *c; c++) {
        bool is_escape = c[0] == '\\' && c[1];
        c += is_escape;
        const regmatch_t *group = is_escape && isdigit((unsigned char)*c) ? &groups[*c - '0'] : NULL;
        if (!group) qd_text_append(out, c, 1);
        if (group && group->rm_so >= 0)
            qd_text_append(out, name + group->rm_so, (size_t)(group->rm_eo - group->rm_so));
    }
}

/* Replaces every match, as sed's g flag does. Returns whether there was one. */
static bool substitute(const renamer *r, const char *name, qd_text *out) {
    out->length = 0;
    regoff_t length = (regoff_t)strlen(name), n_copied = 0;
    bool has_matched = false;
    for (regoff_t at = 0; at <= length;) {
        regmatch_t groups[MAX_GROUPS] = {{.rm_so = at, .rm_eo = length}};
        if (regexec(&r->regex, name, MAX_GROUPS, groups, REG_STARTEND) != 0) break;
        bool is_empty = groups[0].rm_so == groups[0].rm_eo;
        at = groups[0].rm_eo + is_empty;
        if (is_empty && has_matched && groups[0].rm_so == n_copied) continue;
        qd_text_append(out, name + n_copied, (size_t)(groups[0].rm_so - n_copied));
        add_replacement(out, r->replacement, name, groups);
        n_copied = groups[0].rm_eo;
        has_matched = true;
    }
    qd_text_add(out, name + n_copied);
    return has_matched;
}

static qd_status apply(const renamer *r, qd_model *model, qd_text *name) {
    size_t n_renamed = 0;
    for (qd_tensor *tensor = model->tensors.items; tensor < model->tensors.items + model->tensors.count;
         tensor++) {
        if (!substitute(r, tensor->name, name)) continue;
        QD_TRY(qd_text_status(name));
        QD_TRY(qd_check_name(name->data));
        QD_NEED(tensor->name = qd_arena_string(&model->arena, name->data));
        tensor->identity = (qd_identity){0};
        n_renamed++;
    }
    return n_renamed ? QD_OK : qd_fail_usage("it matches no tensor; `qdist inspect` lists the names");
}

static qd_status apply_all(const qd_recipe *recipe, qd_model *model) {
    for (size_t i = 0; i < recipe->renames.count; i++) {
        renamer r;
        qd_text name = {0};
        QD_TRY(compile(recipe->renames.items[i], &r));
        qd_status status = apply(&r, model, &name);
        regfree(&r.regex);
        qd_text_free(&name);
        QD_TRY_IN(status, "--rename '%s'", recipe->renames.items[i]);
    }
    QD_TRY_IN(qd_names_check_unique(model), "--rename makes names collide");
    return QD_OK;
}

/* A pickled object tree knows the tensors by their old names. */
static qd_status log_renames(qd_model *model, const char *const *old_names) {
    size_t n_logs = 0;
    bool has_tree = false;
    for (size_t i = 0; i < model->files.count; i++) {
        const qd_side_file *file = &model->files.items[i];
        n_logs += qd_starts_with(file->name, QD_RENAMES_PREFIX);
        has_tree |= qd_is_form_file(file) && qd_ends_with(file->name, ".pkl");
    }
    if (!has_tree) return QD_OK;
    qd_text log = {0};
    for (size_t i = 0; i < model->tensors.count; i++)
        qd_text_format(&log, "%s%c%s%c", old_names[i], '\0', model->tensors.items[i].name, '\0');
    qd_side_file file = {.name = qd_arena_format(&model->arena, QD_RENAMES_PREFIX "%zu", n_logs + 1),
                         .size_bytes = log.length,
                         .bytes = log.failed ? NULL : qd_arena_copy(&model->arena, log.data, log.length)};
    qd_text_free(&log);
    QD_NEED(file.name && file.bytes);
    return qd_model_add_file(model, file);
}

qd_status qd_rename_tensors(const qd_recipe *recipe, qd_model *model) {
    if (recipe->renames.count == 0) return QD_OK;
    const char **old_names;
    QD_NEW(&model->arena, old_names, model->tensors.count);
    for (size_t i = 0; i < model->tensors.count; i++) old_names[i] = model->tensors.items[i].name;
    QD_TRY(apply_all(recipe, model));
    return log_renames(model, old_names);
}

qd_status qd_rename_source(const qd_recipe *recipe, qd_model *source) {
    if (recipe->renames.count == 0 || source->is_renamed) return QD_OK;
    for (size_t i = 0; i < source->tensors.count; i++)
        source->tensors.items[i].former_name = source->tensors.items[i].name;
    source->is_renamed = true;
    return apply_all(recipe, source);
}
