/* Progress on stderr: a bar on a terminal, plain lines in a log. */
#ifndef QD_PROGRESS_H
#define QD_PROGRESS_H

#include "command.h"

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
