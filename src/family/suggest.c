/* Writing a config. */
#include "settings.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static qd_status add_value(json_object *object, const char *key, const char *listed) {
    json_object *list;
    QD_TRY(qd_json_parse_list(listed, strlen(listed), &list));
    json_object *value = json_object_get(json_object_array_get_idx(list, 0));
    json_object_put(list);
    if (json_object_object_add(object, key, value) == 0) return QD_OK;
    json_object_put(value);
    return qd_fail_memory();
}

qd_status qd_suggest(const qd_settings *settings, const char *key, const char *format, ...) {
    json_object *object = settings->config;
    for (const char *dot; (dot = strchr(key, '.')); key = dot + 1) {
        char name[64];
        snprintf(name, sizeof name, "%.*s", (int)(dot - key), key);
        if (!json_object_object_get_ex(object, name, NULL)) QD_TRY(add_value(object, name, "[{}]"));
        if (!(object = qd_json_get(object, name, json_type_object))) return QD_OK;
    }
    if (json_object_object_get_ex(object, key, NULL)) return QD_OK;
    char *value;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&value, format, arguments);
    va_end(arguments);
    QD_NEED(length >= 0);
    qd_text listed = {0};
    qd_text_format(&listed, "[%s]", value);
    qd_status status = qd_text_status(&listed);
    if (status == QD_OK) status = add_value(object, key, listed.data);
    free(value);
    qd_text_free(&listed);
    return status;
}

qd_status qd_suggest_layers(const qd_settings *settings, const char *key, qd_layer_value *value,
                            const json_object *entries) {
    qd_text list = {0};
    for (uint32_t i = 0; i < qd_count_of(settings, QD_N_LAYERS); i++)
        qd_text_format(&list, "%s%s", i ? "," : "", value(settings, entries, i));
    qd_status status = qd_text_status(&list);
    if (status == QD_OK) status = qd_suggest(settings, key, "[%s]", list.data ? list.data : "");
    qd_text_free(&list);
    return status;
}

double qd_layer_entry(const json_object *entries, const char *key, uint32_t index) {
    json_object *value = json_object_object_get(entries, key);
    return json_object_get_double(qd_json_length(value) ? json_object_array_get_idx(value, index) : value);
}

qd_figure qd_float_figure(double number) {
    qd_figure figure;
    for (int n_digits = 1; n_digits <= 9; n_digits++) {
        snprintf(figure.text, sizeof figure.text, "%.*g", n_digits, number);
        if (strtof(figure.text, NULL) == (float)number) break;
    }
    double rounded = strtod(figure.text, NULL);
    if (rounded >= 1 && rounded < 1e15) snprintf(figure.text, sizeof figure.text, "%.15g", rounded);
    if (!strpbrk(figure.text, ".en")) snprintf(figure.text, sizeof figure.text, "%.1f", rounded);
    return figure;
}
