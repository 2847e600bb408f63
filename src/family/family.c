/* Finding a family, and reading a dialect's rows in both directions. */
#include "family.h"

#include "json_text.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DIGITS = 6, FIELD_BYTES = sizeof "{L}" - 1 };

#define FAMILY(name) extern const qd_family qd_family_##name;
#include "family_table.h"
#undef FAMILY

const qd_family *const qd_families[] = {
#define FAMILY(name) &qd_family_##name,
#include "family_table.h"
    NULL};

const char *const qd_silu[] = {"silu", "swish", NULL};
const char *const qd_tanh_gelu[] = {"gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", NULL};

const qd_family *qd_family_of(const json_object *config) {
    const char *type = qd_json_get_string(config, "model_type");
    for (const qd_family *const *family = qd_families; type && *family; family++)
        if (strcmp((*family)->model_type, type) == 0) return *family;
    return NULL;
}

size_t qd_match_pattern(const char *pattern, const char *name, qd_identity *identity) {
    const char *start = name;
    while (*pattern) {
        if (*pattern != '{') {
            if (*pattern++ != *name++) return 0;
            continue;
        }
        size_t n_digits = strspn(name, "0123456789");
        if (n_digits == 0 || n_digits > MAX_DIGITS) return 0;
        bool is_layer = pattern[1] == 'L';
        *(is_layer ? &identity->layer : &identity->expert) = (uint32_t)strtoul(name, NULL, 10);
        *(is_layer ? &identity->has_layer : &identity->has_expert) = true;
        pattern += FIELD_BYTES;
        name += n_digits;
    }
    return (size_t)(name - start);
}

static const char *skip(const char *prefix, const char *text) {
    return prefix && qd_starts_with(text, prefix) ? text + strlen(prefix) : text;
}

static const char *ending_of(const qd_tensor_row *row, qd_parameter parameter) {
    return parameter == QD_PARAMETER_BIAS ? ".bias" : row->is_bare ? "" : ".weight";
}

qd_identity qd_parse_name(const qd_dialect *dialect, const char *name) {
    const char *prefix = NULL;
    for (const qd_dialect *d = dialect; d && !prefix; d = d->base) prefix = d->optional_prefix;
    name = skip(prefix, name);
    qd_parameter parameter = qd_ends_with(name, ".bias") ? QD_PARAMETER_BIAS : QD_PARAMETER_WEIGHT;
    for (; dialect; dialect = dialect->base) {
        for (const qd_tensor_row *row = dialect->tensors; row && row->pattern; row++) {
            qd_identity identity = {.role = row->role, .parameter = parameter, .is_known = true};
            size_t length = qd_match_pattern(skip(prefix, row->pattern), name, &identity);
            if (length && strcmp(name + length, ending_of(row, parameter)) == 0) return identity;
        }
    }
    return (qd_identity){0};
}

const qd_tensor_row *qd_row_for(const qd_dialect *dialect, qd_role role) {
    for (; dialect; dialect = dialect->base)
        for (const qd_tensor_row *row = dialect->tensors; row && row->pattern; row++)
            if (row->role == role) return row;
    return NULL;
}

qd_spelling qd_spell(const qd_dialect *dialect, qd_identity identity) {
    qd_spelling name = {0};
    const qd_tensor_row *row = qd_row_for(dialect, identity.role);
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

void qd_identify_by_family(const json_object *config, qd_model *model) {
    const qd_family *family = qd_family_of(config);
    for (size_t i = 0; family && i < model->tensors.count; i++) {
        qd_tensor *tensor = &model->tensors.items[i];
        qd_identity identity = qd_parse_name(family->hf, tensor->name);
        /* A tensor may have been renamed since it was known. */
        if (identity.is_known || tensor->identity.is_known) tensor->identity = identity;
    }
}
