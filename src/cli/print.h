/* Writing to the terminal or the log. */
#ifndef QD_PRINT_H
#define QD_PRINT_H

#include "model.h"
#include "stop.h"
#include "text.h"

void qd_print_error(const char *message);
void qd_print_stop(const char *message);
void qd_print_notes(const qd_model *model);

/* Writes the text to stdout and empties it, once it is long enough to be worth it. */
void qd_print_some(qd_text *out);

/* Writes the rest and frees the text. Fails if any of it was lost. */
qd_status qd_print_rest(qd_text *out);

#endif
