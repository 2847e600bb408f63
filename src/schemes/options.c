#include "options.h"

#include "arithmetic.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static qd_status refuse(const qd_options *options, const qd_option *option, const char *problem) {
    const qd_scheme *scheme = options->scheme;
    return qd_fail_usage("option '%.*s' of %s %s; the form is %s%s", (int)option->length, option->text,
                         scheme->name, problem, scheme->name,
                         *scheme->options_help ? scheme->options_help : ", with no options");
}

static qd_option *find(qd_options *options, const char *key, size_t key_length) {
    for (size_t i = 0; i < options->n_given; i++) {
        qd_option *option = &options->given[i];
        if (option->key_length == key_length && memcmp(option->text, key, key_length) == 0) return option;
    }
    return NULL;
}

qd_status qd_options_split(qd_options *options, const qd_scheme *scheme, const char *text) {
    *options = (qd_options){.scheme = scheme};
    while (*text == ':') {
        text++;
        qd_option option = {.text = text, .length = strcspn(text, ":"), .key_length = strcspn(text, ":=")};
        if (option.key_length == 0) return refuse(options, &option, "has no name");
        if (find(options, text, option.key_length)) return refuse(options, &option, "is given twice");
        if (options->n_given == QD_MAX_OPTIONS) return refuse(options, &option, "is one too many");
        options->given[options->n_given++] = option;
        text += option.length;
    }
    return QD_OK;
}

bool qd_option_is_given(qd_options *options, const char *key) {
    return find(options, key, strlen(key)) != NULL;
}

static bool parse_value(const qd_option *option, uint64_t *value) {
    *value = 0;
    for (size_t i = option->key_length + 1; i < option->length; i++) {
        char digit = option->text[i];
        if (digit < '0' || digit > '9') return false;
        if (!qd_multiply(*value, 10, value) || !qd_add(*value, (uint64_t)(digit - '0'), value)) return false;
    }
    return option->length > option->key_length + 1;
}

qd_status qd_option_number(qd_options *options, const char *key, uint64_t least, uint64_t most,
                           uint64_t *value) {
    qd_option *option = find(options, key, strlen(key));
    if (!option) return QD_OK;
    option->was_read = true;
    if (parse_value(option, value) && *value >= least && *value <= most) return QD_OK;
    char problem[96];
    snprintf(problem, sizeof problem, "needs a whole number from %" PRIu64 " to %" PRIu64, least, most);
    return refuse(options, option, problem);
}

qd_status qd_option_flag(qd_options *options, const char *key, bool *value) {
    qd_option *option = find(options, key, strlen(key));
    if (!option) return QD_OK;
    option->was_read = true;
    if (option->length > option->key_length) return refuse(options, option, "takes no value");
    *value = true;
    return QD_OK;
}

qd_status qd_options_finish(const qd_options *options) {
    for (size_t i = 0; i < options->n_given; i++)
        if (!options->given[i].was_read) return refuse(options, &options->given[i], "is unknown");
    return QD_OK;
}

void qd_describe_option(qd_codec *codec, const char *format, ...) {
    size_t length = strlen(codec->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(codec->text + length, sizeof codec->text - length, format, arguments);
    va_end(arguments);
}
