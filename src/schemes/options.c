#include "options.h"

#include "arithmetic.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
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

static qd_option *take(qd_options *options, const char *key) {
    qd_option *option = find(options, key, strlen(key));
    if (option) option->was_read = true;
    return option;
}

/* *at is on the character before the digits, and ends on the one after them. */
static bool parse_digits(const qd_option *option, size_t *at, uint64_t *value) {
    size_t first = ++*at;
    for (*value = 0; *at < option->length && option->text[*at] >= '0' && option->text[*at] <= '9'; ++*at)
        if (!qd_multiply(*value, 10, value) || !qd_add(*value, (uint64_t)(option->text[*at] - '0'), value))
            return false;
    return *at > first;
}

qd_status qd_option_number(qd_options *options, const char *key, uint64_t least, uint64_t most,
                           uint64_t *value) {
    qd_option *option = take(options, key);
    if (!option) return QD_OK;
    size_t at = option->key_length;
    if (parse_digits(option, &at, value) && at == option->length && *value >= least && *value <= most)
        return QD_OK;
    char problem[96];
    snprintf(problem, sizeof problem, "needs a whole number from %" PRIu64 " to %" PRIu64, least, most);
    return refuse(options, option, problem);
}

qd_status qd_option_list(qd_options *options, const char *key, uint64_t most, size_t max_values,
                         uint64_t *values, size_t *n_values) {
    qd_option *option = take(options, key);
    if (!option) return QD_OK;
    size_t at = option->key_length;
    for (*n_values = 0; *n_values < max_values;) {
        uint64_t *value = &values[(*n_values)++];
        if (!parse_digits(option, &at, value) || *value == 0 || *value > most) break;
        if (at == option->length) return QD_OK;
        if (option->text[at] != 'x' && option->text[at] != 'X') break;
    }
    char problem[96];
    snprintf(problem, sizeof problem, "needs up to %zu numbers from 1 to %" PRIu64 ", joined by x",
             max_values, most);
    return refuse(options, option, problem);
}

qd_status qd_option_real(qd_options *options, const char *key, double above, double most, double *value) {
    qd_option *option = take(options, key);
    if (!option) return QD_OK;
    char *end = NULL;
    if (option->length > option->key_length) *value = strtod(option->text + option->key_length + 1, &end);
    if (end == option->text + option->length && *value > above && *value <= most) return QD_OK;
    char problem[96];
    snprintf(problem, sizeof problem, "needs a number above %g and at most %g", above, most);
    return refuse(options, option, problem);
}

qd_status qd_option_word(qd_options *options, const char *key, const char *const *words, size_t *value) {
    qd_option *option = take(options, key);
    if (!option) return QD_OK;
    for (*value = 0; words[*value]; ++*value) {
        size_t length = strlen(words[*value]), start = option->key_length + 1;
        if (option->length == start + length && memcmp(option->text + start, words[*value], length) == 0)
            return QD_OK;
    }
    return refuse(options, option, "has an unknown value");
}

qd_status qd_option_flag(qd_options *options, const char *key, bool *value) {
    qd_option *option = take(options, key);
    if (!option) return QD_OK;
    if (option->length > option->key_length) return refuse(options, option, "takes no value");
    *value = true;
    return QD_OK;
}

qd_status qd_options_finish(const qd_options *options) {
    for (size_t i = 0; i < options->n_given; i++)
        if (!options->given[i].was_read) return refuse(options, &options->given[i], "is unknown");
    return QD_OK;
}

void qd_leave_open(qd_codec *codec, uint64_t max_bytes, double max_error) {
    codec->is_open = true;
    codec->max_error = max_error;
    codec->n_parts = 1;
    codec->parts[0] = (qd_part_layout){.name = "open", .dtype = QD_U8, .extent = {1, max_bytes}};
}

void qd_print_option(qd_scheme_text *text, const char *format, ...) {
    size_t length = strlen(text->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text->text + length, sizeof text->text - length, format, arguments);
    va_end(arguments);
}
