/* What a config.json means to transformers. */
#ifndef QD_SETTINGS_H
#define QD_SETTINGS_H

#include "family.h"
#include "rope.h"

struct qd_settings {
    const qd_family *family;
    json_object *config;          /* the caller's, with the family's defaults */
    unsigned groups;              /* of the tensors that it may have */
    double values[QD_N_SETTINGS]; /* 0 for one that it lacks */
    qd_rope rope;
    bool is_tied;
};

/* Adds the family's default and fixed settings to the config. Messages give the key; callers add the file. */
qd_status qd_read_settings(qd_settings *settings, const qd_family *family, json_object *config);

static inline uint64_t qd_count_of(const qd_settings *settings, qd_setting_id id) {
    return (uint64_t)settings->values[id];
}

/* NULL if the config names none. */
const char *qd_class_of(const qd_settings *settings);

/* Whether it was saved from the class that has no head. */
bool qd_is_base_model(const qd_settings *settings);

bool qd_has_dense_layers(const qd_settings *settings);
bool qd_layer_slides(const qd_settings *settings, uint64_t layer);

/* The sliding window, or 0 if no layer has one that a text within the context could outgrow. */
qd_status qd_find_window(const qd_settings *settings, uint64_t *window);

/* These read one key. A value of the wrong type must not pass for one that is absent, as a null does. */

/* NaN if it is there and is no number, such as one in quotes. */
double qd_setting(const json_object *object, const char *key, double otherwise);

/* These keep *value if it is absent. A number must fit a float. */
qd_status qd_read_positive(const json_object *object, const char *key, double *value);
qd_status qd_read_flag(const json_object *object, const char *key, bool *value);

#endif
