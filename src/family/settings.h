/* What a config.json means to transformers. */
#ifndef QD_SETTINGS_H
#define QD_SETTINGS_H

#include "family.h"
#include "rope.h"

enum { QD_MAX_LAYERS = 1 << 14 };

/* Those of a model, or of one of its layers. */
struct qd_settings {
    const qd_family *family;
    json_object *config; /* the caller's, with the family's defaults, and with any text_config brought up */
    double values[QD_N_SETTINGS];
    qd_rope rope;
};

/* Adds the family's default and fixed settings to the config. Messages give the key; callers add the file. */
qd_status qd_read_settings(qd_settings *settings, const qd_family *family, json_object *config);

/* One of its steps. A family with sections presets transformers' default ones, or QD_INTERLEAVES_SECTIONS. */
qd_status qd_read_rope_sections(qd_settings *settings);

/* Reads further rows, which may be NULL. Each is the only one of its setting. */
qd_status qd_read_setting_rows(qd_settings *settings, const qd_setting_row *rows);

qd_settings qd_settings_of_layer(const qd_settings *settings, uint32_t index);

/* Sets QD_QUERIES, QD_KEYS, QD_QKV and QD_GATE_AND_UP. */
void qd_count_heads_rows(qd_settings *settings);

/* Those of each layer, and then the model's. */
qd_status qd_list_layers(qd_arena *arena, const qd_settings *settings, const qd_settings **layers);

static inline uint64_t qd_count_of(const qd_settings *settings, qd_setting_id id) {
    return (uint64_t)settings->values[id];
}

static inline bool qd_has(const qd_settings *settings, qd_setting_id id) {
    return settings->values[id] != 0;
}

/* llama.cpp has one epsilon for all norms. Released models' own differ from that by up to 1e-5. */
static inline bool qd_is_near_epsilon(const qd_settings *settings, double epsilon) {
    double gap = settings->values[QD_NORM_EPSILON] - epsilon;
    return gap >= -1.01e-5 && gap <= 1.01e-5;
}

/* The condition of a row, which may have none. */
static inline bool qd_holds(const qd_settings *settings, qd_setting_id when) {
    return when == QD_NO_SETTING || qd_has(settings, when);
}

/* Whether a layer's flag is on in all layers but the last of each so many. */
bool qd_has_period(const qd_settings *settings, qd_setting_id flag, uint64_t period);

/* A `derive` for QD_PERIODIC_WINDOWS: the period ends with the first layer that does not slide. Where none
 * slides, there is no window. */
qd_status qd_derive_window_period(qd_settings *settings);

/* A layer's word in a list of the config such as layer_types, or "". */
const char *qd_layer_word(const qd_settings *settings, const char *key, uint32_t index);

/* Whether a list of the config such as mlp_only_layers has this number. */
bool qd_lists_layer(const json_object *object, const char *key, uint32_t index);

/* NULL if the config names none. */
const char *qd_class_of(const qd_settings *settings);

/* Whether it was saved from the class that has no head. */
bool qd_is_base_model(const qd_settings *settings);

/* Whether it names no class, that one, or the one that predicts tokens. */
bool qd_has_usual_class(const qd_settings *settings);

/* The class in auto_map that may compute something else than the family does, or NULL. */
const char *qd_own_code_of(const qd_settings *settings);

/* For a member of a family's `demands`. */
bool qd_meets_demand(const json_object *config, const qd_json_member *demand);

/* Whether per_layer_config says more than the family has read. */
bool qd_has_layer_overrides(const qd_settings *settings);

/* Most families' unscaled rope turns the whole head, whatever the config says. A scaled one would not. */
bool qd_has_stray_rotary_factor(const qd_settings *settings);

/* NULL if the family knows all of layer_types. */
const char *qd_find_unknown_layer_type(const qd_settings *settings);

/* The sliding window, or 0 if no layer has one that a text within the context could outgrow. */
qd_status qd_find_window(const qd_settings *settings, uint64_t *window);

/* Replaces the config's own members, but for those whose keys match one of the `kept` globs. */
qd_status qd_add_members(json_object *config, json_object *members, const char *const *kept);

/* These write a config from GGUF's `entries`, whose keys lack the architecture's name. */

/* Gives the key this JSON, unless the config has the key. Dots in it lead into objects. */
QD_PRINTF(3) qd_status qd_suggest(const qd_settings *settings, const char *key, const char *format, ...);

/* The same for a list with some JSON for each layer. */
typedef const char *qd_layer_value(const qd_settings *settings, const json_object *entries, uint32_t index);
qd_status qd_suggest_layers(const qd_settings *settings, const char *key, qd_layer_value *value,
                            const json_object *entries);

/* An entry that is a number, or a list with one for each layer. */
double qd_layer_entry(const json_object *entries, const char *key, uint32_t index);

/* The shortest JSON that is the same F32, and that Python takes for a float. */
qd_figure qd_float_figure(double number);

/* These read one key. A value of the wrong type must not pass for one that is absent, as a null does. */

/* NaN if it is there and is no number, such as one in quotes. */
double qd_setting(const json_object *object, const char *key, double otherwise);

/* These keep *value if it is absent. A number must fit a float. */
qd_status qd_read_positive(const json_object *object, const char *key, double *value);
qd_status qd_read_count(const json_object *object, const char *key, double *value);
qd_status qd_read_flag(const json_object *object, const char *key, bool *value);

#endif
