/* Questions about a config that any code must ask which computes a model as its family does. */
#include "settings.h"

static bool is_same_value(json_object *a, json_object *b) {
    bool are_numbers = json_object_is_type(a, json_type_double) || json_object_is_type(b, json_type_double);
    return json_object_equal(a, b) || (are_numbers && !qd_json_as_string(a) && !qd_json_as_string(b) &&
                                       json_object_get_double(a) == json_object_get_double(b));
}

bool qd_meets_demand(const json_object *config, const qd_json_member *demand) {
    json_object *given = json_object_object_get(config, demand->key);
    /* transformers takes a null flag for false. */
    bool is_met = given ? is_same_value(given, demand->value)
                        : !json_object_is_type(demand->value, json_type_boolean) ||
                              !json_object_get_boolean(demand->value) ||
                              !json_object_object_get_ex(config, demand->key, NULL);
    for (size_t i = 0; !is_met && i < qd_json_length(demand->value); i++)
        is_met = is_same_value(given, json_object_array_get_idx(demand->value, i));
    return is_met;
}

const char *qd_own_code_of(const qd_settings *settings) {
    if (settings->family->is_released_with_code) return NULL;
    json_object *classes = qd_json_get(settings->config, "auto_map", json_type_object);
    const char *base = qd_json_get_string(classes, "AutoModel");
    return base ? base : qd_json_get_string(classes, "AutoModelForCausalLM");
}

bool qd_has_usual_class(const qd_settings *settings) {
    const char *name = qd_class_of(settings);
    const char *ending =
        qd_is_wrapper(settings->config) ? "ForConditionalGeneration" : settings->family->model_class;
    return !name || qd_ends_with(name, "ForCausalLM") || qd_ends_with(name, ending) ||
           qd_is_base_model(settings);
}

bool qd_has_layer_overrides(const qd_settings *settings) {
    json_object *overrides = qd_json_get(settings->config, "per_layer_config", json_type_object);
    return overrides && json_object_object_length(overrides) > 0;
}

bool qd_has_stray_rotary_factor(const qd_settings *settings) {
    return settings->rope.type != QD_ROPE_DEFAULT && settings->rope.share != 1 &&
           !qd_has(settings, QD_TURNS_PART);
}
