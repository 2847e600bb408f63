/* Reading a config's settings, and naming GGUF's. One of the wrong type must not pass for one that is absent,
 * as a null does. */
#ifndef QD_GGUF_SETTINGS_H
#define QD_GGUF_SETTINGS_H

#include "entries.h"
#include "json_text.h"

#include <math.h>
#include <stdio.h>

#define QD_SERVE_AS_HF "serve this model with --to hf"

/* NaN if the setting is there and is no number, such as one in quotes. */
static inline double qd_setting(const json_object *object, const char *key, double otherwise) {
    return qd_json_get_number(object, key, json_object_object_get(object, key) ? NAN : otherwise);
}

/* These keep *value if the setting is absent. A number must fit a float, as GGUF stores it. */
static inline qd_status qd_read_positive(const json_object *object, const char *key, double *value) {
    *value = qd_setting(object, key, *value);
    if (*value > 0x1p-126 && *value < 0x1p127) return QD_OK;
    return qd_fail("%s is missing, or not a number above 0, without quotes; mend it", key);
}

static inline qd_status qd_read_flag(const json_object *object, const char *key, bool *value) {
    if (json_object_object_get(object, key) && !qd_json_get(object, key, json_type_boolean))
        return qd_fail("%s is not true or false, without quotes; mend it", key);
    *value = qd_json_get_flag(object, key, *value);
    return QD_OK;
}

typedef struct {
    char text[96];
} qd_key;

static inline qd_key qd_key_for(const char *architecture, const char *setting) {
    qd_key key;
    snprintf(key.text, sizeof key.text, "%s.%s", architecture, setting);
    return key;
}

#endif
