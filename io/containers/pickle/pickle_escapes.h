/* The escapes with which protocol 0 writes strings, and the UTF-8 that stands for them. */
#ifndef QD_PICKLE_ESCAPES_H
#define QD_PICKLE_ESCAPES_H

#include "text.h"

void qd_text_add_code_point(qd_text *text, uint32_t code);

/* Python's raw-unicode-escape, to UTF-8. These two return false if the line is malformed. */
bool qd_unescape_unicode(const qd_text *line, qd_text *out);

/* Python 2's repr of a string, with its quotes. */
bool qd_unescape_quoted(const qd_text *line, qd_text *out);

#endif
