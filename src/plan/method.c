#include "method.h"

#include "arithmetic.h"

#include <string.h>

#define NAMED(text)                                                                                          \
    { .name = (text), .recipe_json = "{\"" QD_METHOD_KEY "\":\"" text "\"}" }

static const struct {
    const char *name, *recipe_json;
} methods[] = {
    [QD_ROUNDED] = NAMED("round-to-nearest"),
    [QD_GUIDED] = NAMED("guided"),
    [QD_POSSIBLY_GUIDED] = NAMED("possibly-guided"),
    [QD_COMPENSATED] = NAMED("compensated"),
};

const char *qd_method_name(qd_method method) {
    return methods[method].name;
}

/* What follows the string, or NULL if the text starts otherwise. */
static const char *skip_string(const char *json, const char *string) {
    size_t length = strlen(string);
    bool is_there = json[0] == '"' && strncmp(json + 1, string, length) == 0 && json[length + 1] == '"';
    return is_there ? json + length + 2 : NULL;
}

static qd_method parse_method(const char *value) {
    for (size_t i = 0; i < QD_COUNT(methods); i++)
        if (methods[i].name && skip_string(value, methods[i].name)) return (qd_method)i;
    return QD_FOREIGN;
}

/* Quotes inside a string are escaped, so only a key can match. */
qd_method qd_find_method(const char *json, const char *key) {
    for (const char *at = json; at && (at = strchr(at, '"')); at++) {
        const char *rest = skip_string(at, key);
        if (rest && *rest == ':') return parse_method(rest + strspn(rest, ": "));
    }
    return QD_FOREIGN;
}

qd_method qd_method_of(const qd_model *model) {
    return qd_find_method(model->recipe_json, QD_METHOD_KEY);
}

void qd_set_method(qd_model *model, qd_method method) {
    model->recipe_json = methods[method].recipe_json;
}
