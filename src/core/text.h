/* Building and examining text. */
#ifndef QD_TEXT_H
#define QD_TEXT_H

#include "status.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* A growing buffer of text or bytes, kept NUL-terminated. It starts as zeros. A failure to grow sticks, so
 * that a writer asks qd_text_status once, at the end. */
typedef struct {
    char *data;
    size_t length, capacity;
    bool failed;
} qd_text;

/* Adds room for so many bytes, and returns it; or NULL after a failure. */
char *qd_text_extend(qd_text *text, size_t n_bytes);

/* Inline, since a manifest is millions of short literals. */
static inline void qd_text_append(qd_text *text, const void *bytes, size_t n_bytes) {
    char *room = qd_text_extend(text, n_bytes);
    if (room && n_bytes) memcpy(room, bytes, n_bytes);
}

static inline void qd_text_add(qd_text *text, const char *string) {
    qd_text_append(text, string, strlen(string));
}

QD_PRINTF(2) void qd_text_format(qd_text *text, const char *format, ...);
/* In decimal, for text that is made for every tensor: printf takes ten times as long. */
void qd_text_add_count(qd_text *text, uint64_t count);
void qd_text_repeat(qd_text *text, char byte, size_t count);

/* "[2,3]" */
void qd_text_add_shape(qd_text *text, const uint64_t *shape, size_t n_dims);

/* Users' text made safe for a terminal: controls, direction overrides and bytes that are not UTF-8 become
 * \xNN escapes. */
void qd_text_add_printable(qd_text *text, const char *string);

qd_status qd_text_status(const qd_text *text);
void qd_text_free(qd_text *text);

/* The length of the valid UTF-8 sequence that starts `string`, or 0. */
size_t qd_utf8_length(const char *string);
bool qd_is_utf8(const char *string);

bool qd_starts_with(const char *string, const char *prefix);
bool qd_ends_with(const char *string, const char *suffix);

/* For a path that the user gave, whose suffix may be in either case. */
bool qd_has_suffix(const char *path, const char *suffix);

/* Whether `name` matches one of the globs, which end with NULL. */
bool qd_matches_any(const char *name, const char *const *globs);

typedef struct {
    char text[32];
} qd_figure;

/* "2.20 GB", in powers of 1000. */
qd_figure qd_size_figure(uint64_t n_bytes);

#endif
