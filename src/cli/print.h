/* Writing to the terminal or the log: results, diagnostics and progress. */
#ifndef QD_PRINT_H
#define QD_PRINT_H

#include "command.h"
#include "stop.h"
#include "text.h"

void qd_print_error(const char *message);
void qd_print_stop(const char *message);
void qd_print_note(const char *note);
/* All but the warning, which came before the work. */
void qd_print_notes(const qd_model *model);

/* Writes the text to stdout and empties it, once it is long enough to be worth it. */
void qd_print_some(qd_text *out);

/* Writes the rest and frees the text. Fails if any of it was lost. */
qd_status qd_print_rest(qd_text *out);

/* "1:05", "2:30:00" */
qd_figure qd_duration_figure(double seconds);

/* Progress on stderr: a bar on a terminal, plain lines in a log. */
typedef struct {
    qd_progress_mode mode;
    double start_seconds, next_seconds;
    bool is_started, has_open_line;
    char label[24];
} qd_meter;

qd_progress qd_meter_start(qd_meter *meter, const qd_arguments *arguments);

/* Ends a bar's line, so that what follows starts on its own. */
void qd_meter_stop(qd_meter *meter);

#endif
