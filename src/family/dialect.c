/* Reading a dialect's rows, in both directions. */
#include "settings.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DIGITS = 6, FIELD_BYTES = sizeof "{L}" - 1 };

size_t qd_match_pattern(const char *pattern, const char *name, qd_identity *identity) {
    const char *start = name;
    while (*pattern) {
        if (*pattern != '{') {
            if (*pattern++ != *name++) return 0;
            continue;
        }
        size_t n_digits = strspn(name, "0123456789");
        if (n_digits == 0 || n_digits > MAX_DIGITS) return 0;
        uint32_t number = 0;
        for (size_t i = 0; i < n_digits; i++) number = number * 10 + (uint32_t)(*name++ - '0');
        bool is_layer = pattern[1] == 'L';
        *(is_layer ? &identity->layer : &identity->expert) = number;
        *(is_layer ? &identity->has_layer : &identity->has_expert) = true;
        pattern += FIELD_BYTES;
    }
    return (size_t)(name - start);
}

static const char *skip(const char *const *prefixes, const char *text) {
    for (; prefixes && *prefixes; prefixes++)
        if (**prefixes == *text && qd_starts_with(text, *prefixes)) return text + strlen(*prefixes);
    return text;
}

static const char *ending_of(const qd_tensor_row *row, qd_parameter parameter) {
    if (row->is_bare) return parameter == QD_PARAMETER_BIAS ? "_bias" : "";
    return parameter == QD_PARAMETER_BIAS ? ".bias" : ".weight";
}

static bool fits(qd_match *match) {
    const qd_tensor_row *row = match->row;
    qd_identity identity = {.role = (qd_role)row->role, .is_known = true};
    size_t length = qd_match_pattern(skip(match->prefixes, row->pattern), match->name, &identity);
    if (length == 0) return false;
    const char *ending = match->name + length;
    /* As the first BERTs have them. */
    if (strcmp(ending, ".gamma") == 0 && qd_ends_with(row->pattern, "LayerNorm")) ending = ".weight";
    if (strcmp(ending, ".beta") == 0 && qd_ends_with(row->pattern, "LayerNorm")) ending = ".bias";
    bool is_bias = strcmp(ending, ending_of(row, QD_PARAMETER_BIAS)) == 0;
    identity.parameter = is_bias ? QD_PARAMETER_BIAS : QD_PARAMETER_WEIGHT;
    match->identity = identity;
    return is_bias || strcmp(ending, ending_of(row, QD_PARAMETER_WEIGHT)) == 0;
}

bool qd_next_match(qd_match *match) {
    if (!match->row) {
        for (const qd_dialect *d = match->dialect; d && !match->prefixes; d = d->base)
            match->prefixes = d->prefixes;
        match->name = skip(match->prefixes, match->name);
    }
    for (; match->dialect; match->dialect = match->dialect->base) {
        match->row = match->row ? match->row + 1 : match->dialect->tensors;
        for (; match->row && match->row->pattern; match->row++)
            if (fits(match)) return true;
        match->row = NULL;
    }
    return false;
}

qd_identity qd_parse_name(const qd_dialect *dialect, const char *name) {
    qd_match match = {.dialect = dialect, .name = name};
    return qd_next_match(&match) ? match.identity : (qd_identity){0};
}

size_t qd_count_roles(const qd_tensor_row *row) {
    size_t count = 1;
    while (count < QD_MAX_FUSED_ROLES && qd_role_in(row, count)) count++;
    return count;
}

const qd_tensor_row *qd_row_for(const qd_dialect *dialect, const qd_settings *layer, unsigned role) {
    for (; dialect; dialect = dialect->base)
        for (const qd_tensor_row *row = dialect->tensors; row && row->pattern; row++)
            for (size_t i = 0; i < qd_count_roles(row); i++)
                if (qd_role_in(row, i) == role && (!layer || qd_holds(layer, row->when))) return row;
    return NULL;
}

const qd_tensor_row *qd_own_row_for(const qd_dialect *dialect, unsigned role) {
    for (; dialect; dialect = dialect->base)
        for (const qd_tensor_row *row = dialect->tensors; row && row->pattern; row++)
            if (row->role == role && qd_count_roles(row) == 1 && !row->is_stacked) return row;
    return NULL;
}

qd_spelling qd_spell_row(const qd_tensor_row *row, qd_identity identity) {
    qd_spelling name = {0};
    if (!row) return name;
    size_t n = 0;
    for (const char *at = row->pattern; *at && n + sizeof "4294967295.weight" < sizeof name.text;) {
        bool is_layer = *at == '{' && at[1] == 'L';
        if (is_layer || (*at == '{' && identity.has_expert)) {
            n += (size_t)snprintf(name.text + n, sizeof name.text - n, "%" PRIu32,
                                  is_layer ? identity.layer : identity.expert);
            at += FIELD_BYTES;
        } else {
            name.text[n++] = *at++;
        }
    }
    snprintf(name.text + n, sizeof name.text - n, "%s", ending_of(row, identity.parameter));
    return name;
}

static bool is_hidden(const qd_dialect *top, const qd_dialect *owner, const char *key) {
    for (; top != owner; top = top->base)
        for (const qd_setting_row *row = top->settings; row && row->key; row++)
            if (strcmp(row->key, key) == 0) return true;
    return false;
}

static qd_status visit_entry_rows(const qd_dialect *top, const qd_dialect *dialect,
                                  qd_status (*visit)(void *, const qd_setting_row *), void *context) {
    if (dialect->base) QD_TRY(visit_entry_rows(top, dialect->base, visit, context));
    for (const qd_setting_row *row = dialect->settings; row && row->key; row++)
        if (row->setting && !is_hidden(top, dialect, row->key)) QD_TRY(visit(context, row));
    return QD_OK;
}

qd_status qd_each_entry_row(const qd_dialect *dialect, qd_status (*visit)(void *, const qd_setting_row *),
                            void *context) {
    return visit_entry_rows(dialect, dialect, visit, context);
}

const qd_setting_row *qd_config_rows_for(const qd_dialect *dialect, qd_setting_id setting) {
    for (; dialect; dialect = dialect->base)
        for (const qd_setting_row *row = dialect->settings; row && (row->key || row->setting); row++)
            if (row->setting == setting) return row->key ? row : NULL;
    return NULL;
}
