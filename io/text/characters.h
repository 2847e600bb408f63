/* Runs of UTF-8, which may hold a NUL. */
#ifndef QD_CHARACTERS_H
#define QD_CHARACTERS_H

#include "text.h"

typedef struct {
    const char *data;
    size_t length;
} qd_chars;

static inline qd_chars qd_chars_of(const qd_text *text) {
    return (qd_chars){.data = text->data ? text->data : "", .length = text->length};
}

static inline qd_chars qd_chars_between(qd_chars text, size_t start, size_t end) {
    return (qd_chars){.data = text.data + start, .length = end - start};
}

/* How many bytes at the start are valid UTF-8. */
size_t qd_count_valid_bytes(const qd_text *text);

/* The rest is for valid text. These give the character that starts, or ends, at *at, and move over it. */
int32_t qd_next_character(qd_chars text, size_t *at);
int32_t qd_previous_character(qd_chars text, size_t *at);

/* Where the white space that starts at `at` ends, and where that at the text's end starts. */
size_t qd_skip_spaces(qd_chars text, size_t at);
size_t qd_find_last_spaces(qd_chars text);

/* Unicode's \w. */
bool qd_is_word_character(int32_t code);

#endif
