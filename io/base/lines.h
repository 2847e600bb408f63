/* Text files, a line at a time: plain or gzip, from a file or a pipe. */
#ifndef QD_LINES_H
#define QD_LINES_H

#include "status.h"

#include <stddef.h>

/* The line has no LF, CRLF or byte-order mark, and may be changed. */
typedef qd_status (*qd_line_visitor)(void *context, char *line);

/* A visitor's failure is given the path and the line's number. */
qd_status qd_each_line(const char *path, qd_line_visitor visit, void *context);

/* Cuts a line at white space. Returns the number of fields, of which the first `capacity` are stored. */
size_t qd_split_fields(char *line, char **fields, size_t capacity);

#endif
