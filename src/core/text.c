#include "text.h"

#include "arena.h"
#include "arithmetic.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

char *qd_text_extend(qd_text *text, size_t n_bytes) {
    bool has_room = n_bytes < text->capacity - text->length;
    if (text->failed ||
        (!has_room && qd_reserve(&text->data, &text->capacity, text->length + n_bytes + 1, 1) != QD_OK)) {
        text->failed = true;
        return NULL;
    }
    text->length += n_bytes;
    text->data[text->length] = '\0';
    return text->data + text->length - n_bytes;
}

/* There is usually room already, and one pass does. */
void qd_text_format(qd_text *text, const char *format, ...) {
    if (!qd_text_extend(text, 0)) return;
    size_t n_spare = text->capacity - text->length;
    va_list arguments;
    va_start(arguments, format);
    size_t length = (size_t)vsnprintf(text->data + text->length, n_spare, format, arguments);
    va_end(arguments);
    if (length >= n_spare) text->data[text->length] = '\0';
    char *room = qd_text_extend(text, length);
    if (!room || length < n_spare) return;
    va_start(arguments, format);
    vsnprintf(room, length + 1, format, arguments);
    va_end(arguments);
}

void qd_text_add_count(qd_text *text, uint64_t count) {
    char digits[20], *first = digits + sizeof digits;
    do *--first = (char)('0' + count % 10);
    while ((count /= 10) > 0);
    qd_text_append(text, first, (size_t)(digits + sizeof digits - first));
}

void qd_text_repeat(qd_text *text, char byte, size_t count) {
    char *room = qd_text_extend(text, count);
    if (room) memset(room, byte, count);
}

void qd_text_add_shape(qd_text *text, const uint64_t *shape, size_t n_dims) {
    qd_text_add(text, "[");
    for (size_t i = 0; i < n_dims; i++) {
        if (i) qd_text_add(text, ",");
        qd_text_add_count(text, shape[i]);
    }
    qd_text_add(text, "]");
}

static bool is_control(const unsigned char *c) {
    bool is_c1 = c[0] == 0xC2 && c[1] < 0xA0;
    bool changes_direction = c[0] == 0xE2 && ((c[1] == 0x80 && c[2] >= 0xA8 && c[2] <= 0xAE) ||
                                              (c[1] == 0x81 && c[2] >= 0xA6 && c[2] <= 0xA9));
    return c[0] < 0x20 || c[0] == 0x7F || is_c1 || changes_direction;
}

void qd_text_add_printable(qd_text *text, const char *string) {
    qd_text_add(text, "");
    while (*string) {
        size_t length = qd_utf8_length(string);
        if (length && !is_control((const unsigned char *)string)) {
            qd_text_append(text, string, length);
            string += length;
        } else {
            qd_text_format(text, "\\x%02x", (unsigned char)*string++);
        }
    }
}

qd_status qd_text_status(const qd_text *text) {
    return text->failed ? qd_fail_memory() : QD_OK;
}

void qd_text_free(qd_text *text) {
    free(text->data);
    *text = (qd_text){0};
}

size_t qd_utf8_length(const char *string) {
    const unsigned char *c = (const unsigned char *)string;
    if (c[0] < 0x80) return 1;
    if (c[0] < 0xC2 || c[0] > 0xF4) return 0;
    /* The second byte's range rules out overlong forms, surrogates and code points past U+10FFFF. */
    unsigned low = c[0] == 0xE0 ? 0xA0 : c[0] == 0xF0 ? 0x90 : 0x80;
    unsigned high = c[0] == 0xED ? 0x9F : c[0] == 0xF4 ? 0x8F : 0xBF;
    if (c[1] < low || c[1] > high) return 0;
    size_t length = c[0] < 0xE0 ? 2 : c[0] < 0xF0 ? 3 : 4;
    for (size_t i = 2; i < length; i++)
        if ((c[i] & 0xC0) != 0x80) return 0;
    return length;
}

bool qd_is_utf8(const char *string) {
    for (size_t length; *string; string += length)
        if ((length = qd_utf8_length(string)) == 0) return false;
    return true;
}

bool qd_starts_with(const char *string, const char *prefix) {
    return strncmp(string, prefix, strlen(prefix)) == 0;
}

bool qd_ends_with(const char *string, const char *suffix) {
    size_t length = strlen(string), n = strlen(suffix);
    return length >= n && strcmp(string + length - n, suffix) == 0;
}

bool qd_has_suffix(const char *path, const char *suffix) {
    size_t length = strlen(path), n = strlen(suffix);
    return length >= n && strcasecmp(path + length - n, suffix) == 0;
}

bool qd_matches_any(const char *name, const char *const *globs) {
    for (; *globs; globs++)
        if (fnmatch(*globs, name, 0) == 0) return true;
    return false;
}

qd_figure qd_size_figure(uint64_t n_bytes) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB", "PB", "EB"};
    double size = (double)n_bytes;
    size_t unit = 0;
    for (; size >= 999.5; unit++) size /= 1000;
    qd_figure figure;
    int n_decimals = unit == 0 || size >= 99.95 ? 0 : size >= 9.995 ? 1 : 2;
    snprintf(figure.text, sizeof figure.text, "%.*f %s", n_decimals, size, units[unit]);
    return figure;
}
