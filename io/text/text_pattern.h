/* The regular expressions of a tokenizer. They are written for Oniguruma, and run by PCRE2. */
#ifndef QD_TEXT_PATTERN_H
#define QD_TEXT_PATTERN_H

#include "characters.h"

/* Appends PCRE2's way to say the same, or fails if it is not sure of one. */
qd_status qd_translate_oniguruma(const char *pattern, qd_text *out);

typedef struct qd_text_pattern qd_text_pattern;

/* Close it after a failure too. */
qd_status qd_text_pattern_open(const char *source, bool is_literal, qd_text_pattern **pattern);
void qd_text_pattern_close(qd_text_pattern *pattern);

/* Starts as zeros. */
typedef struct {
    size_t start, end;
    bool is_found;
} qd_text_match;

/* Goes on to the next match in a valid text. */
qd_status qd_text_pattern_next(qd_text_pattern *pattern, qd_chars text, qd_text_match *match);

#endif
