/* What each layer of a model does, by the keys that transformers has for that. */
#include "settings.h"

#include <math.h>
#include <string.h>

#define LAYER_TYPES "layer_types"
#define SLIDING "sliding_attention"

const char *qd_layer_word(const qd_settings *settings, const char *key, uint32_t index) {
    json_object *words = qd_json_get(settings->config, key, json_type_array);
    const char *word = words ? qd_json_as_string(json_object_array_get_idx(words, index)) : NULL;
    return word ? word : "";
}

bool qd_lists_layer(const json_object *object, const char *key, uint32_t index) {
    json_object *list = qd_json_get(object, key, json_type_array);
    for (size_t i = 0; i < qd_json_length(list); i++)
        if (json_object_get_int64(json_object_array_get_idx(list, i)) == index) return true;
    return false;
}

static bool slides(const qd_settings *settings, uint32_t index) {
    if (!qd_json_get_flag(settings->config, "use_sliding_window", false)) return false;
    if (qd_json_get(settings->config, LAYER_TYPES, json_type_array))
        return strcmp(qd_layer_word(settings, LAYER_TYPES, index), SLIDING) == 0;
    uint64_t period = qd_count_of(settings, QD_WINDOW_PERIOD);
    if (period && (index + 1) % period == 0) return false;
    double border = qd_setting(settings->config, "max_window_layers", 0);
    return !(settings->family->slides_first_layers ? index >= border : index < border);
}

static bool is_routed(const qd_settings *settings, uint32_t index) {
    return qd_has(settings, QD_HAS_EXPERTS) && index >= settings->values[QD_N_DENSE_LAYERS] &&
           strcmp(qd_layer_word(settings, "mlp_layer_types", index), "dense") != 0 &&
           !qd_lists_layer(settings->config, "mlp_only_layers", index) &&
           fmod(index + 1, qd_setting(settings->config, "decoder_sparse_step", 1)) == 0;
}

qd_settings qd_settings_of_layer(const qd_settings *settings, uint32_t index) {
    qd_settings layer = *settings;
    layer.values[QD_ATTENDS] = true;
    layer.values[QD_SLIDES] = slides(settings, index);
    layer.values[QD_IS_ROUTED] = is_routed(settings, index);
    layer.values[QD_IS_DENSE] = !qd_has(&layer, QD_IS_ROUTED);
    if (settings->family->describe_layer) settings->family->describe_layer(&layer, index);
    qd_count_heads_rows(&layer);
    return layer;
}

qd_status qd_list_layers(qd_arena *arena, const qd_settings *settings, const qd_settings **layers) {
    uint32_t n_layers = (uint32_t)qd_count_of(settings, QD_N_LAYERS);
    qd_settings *list;
    QD_NEW(arena, list, n_layers + 1);
    for (uint32_t i = 0; i < n_layers; i++) list[i] = qd_settings_of_layer(settings, i);
    list[n_layers] = *settings;
    *layers = list;
    return QD_OK;
}

bool qd_has_period(const qd_settings *settings, qd_setting_id flag, uint64_t period) {
    for (uint32_t i = 0; i < qd_count_of(settings, QD_N_LAYERS); i++) {
        qd_settings layer = qd_settings_of_layer(settings, i);
        if (qd_has(&layer, flag) != ((i + 1) % period != 0)) return false;
    }
    return true;
}

qd_status qd_derive_window_period(qd_settings *settings) {
    uint32_t n_sliding = 0;
    while (n_sliding < qd_count_of(settings, QD_N_LAYERS) && slides(settings, n_sliding)) n_sliding++;
    settings->values[QD_WINDOW_PERIOD] = n_sliding + 1;
    if (n_sliding == 0) settings->values[QD_WINDOW] = 0;
    return QD_OK;
}

const char *qd_find_unknown_layer_type(const qd_settings *settings) {
    const char *const *own = settings->family->layer_types;
    for (uint32_t i = 0; i < qd_json_length(qd_json_get(settings->config, LAYER_TYPES, json_type_array));
         i++) {
        const char *type = qd_layer_word(settings, LAYER_TYPES, i);
        if (qd_matches_any(type, QD_WORDS(SLIDING, "full_attention", "attention"))) continue;
        if (!own || !qd_matches_any(type, own)) return type;
    }
    return NULL;
}

qd_status qd_find_window(const qd_settings *settings, uint64_t *window) {
    QD_TRY(qd_read_flag(settings->config, "use_sliding_window", &(bool){false}));
    if (qd_find_unknown_layer_type(settings))
        return qd_fail(LAYER_TYPES
                       " has '%s', which qdist does not know for %s; serve this model with --to hf",
                       qd_find_unknown_layer_type(settings), settings->family->model_type);
    bool has_window = !qd_has_period(settings, QD_SLIDES, 1);
    double length = 0;
    if (has_window &&
        !(qd_setting(settings->config, "sliding_window", INFINITY) >= settings->values[QD_CONTEXT]))
        QD_TRY(qd_read_count(settings->config, "sliding_window", &length));
    *window = (uint64_t)length;
    return QD_OK;
}
