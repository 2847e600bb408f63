/* Finding a config's family, and a family's weights. */
#include "settings.h"

#include <string.h>

#define FAMILY(name) extern const qd_family qd_family_##name;
#include "family_table.h"
#undef FAMILY

const qd_family *const qd_families[] = {
#define FAMILY(name) &qd_family_##name,
#include "family_table.h"
    NULL};

const char *const qd_silu[] = {"silu", "swish", NULL};
const char *const qd_tanh_gelu[] = {"gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", NULL};

static bool is_listed(const char *type, const char *const *types) {
    return type && types && qd_matches_any(type, types);
}

static const qd_family *family_named(const char *type) {
    for (const qd_family *const *family = qd_families; type && *family; family++)
        if (strcmp((*family)->model_type, type) == 0 || is_listed(type, (*family)->synonyms)) return *family;
    return NULL;
}

static const qd_family *family_wrapped_by(const char *type) {
    for (const qd_family *const *family = qd_families; *family; family++)
        if (is_listed(type, (*family)->wrappers)) return *family;
    return NULL;
}

bool qd_is_wrapper(const json_object *config) {
    return family_wrapped_by(qd_json_get_string(config, "model_type")) != NULL;
}

const qd_family *qd_family_of(const json_object *config) {
    const char *type = qd_json_get_string(config, "model_type");
    const qd_family *usual = family_wrapped_by(type);
    if (!usual) return family_named(type);
    const char *inner =
        qd_json_get_string(qd_json_get(config, "text_config", json_type_object), "model_type");
    return inner && strcmp(inner, type) != 0 ? family_named(inner) : usual;
}

static bool has_shape(const qd_settings *settings, const qd_weight *weight) {
    for (size_t i = 0; i < QD_MAX_AXES && weight->shape[i]; i++)
        if (!qd_has(settings, weight->shape[i])) return false;
    return weight->shape[0] != QD_NO_SETTING;
}

const qd_weight *qd_weight_for(const qd_settings *settings, unsigned role) {
    for (size_t i = 0; i <= QD_MAX_WEIGHT_LISTS; i++) {
        const qd_weight *weight =
            i < QD_MAX_WEIGHT_LISTS ? settings->family->weights[i] : qd_standard_weights;
        for (; weight && weight->role; weight++)
            if (weight->role == role && qd_holds(settings, weight->when))
                return has_shape(settings, weight) ? weight : NULL;
    }
    return NULL;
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
