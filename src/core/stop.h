/* Asking a job to stop where it can be resumed. */
#ifndef QD_STOP_H
#define QD_STOP_H

#include "status.h"

#include <stdbool.h>

/* On a clock that never goes back. */
double qd_now_seconds(void);

/* Safe in a signal handler. `cause` is a literal, such as "on SIGUSR1". */
void qd_request_stop(const char *cause);

void qd_request_stop_at(double seconds);

/* QD_STOPPED once a stop is due. Work that may take over a second calls this on the way. */
qd_status qd_check_stop(void);

/* Whether this process has finished something that the next run need not do again. */
void qd_note_progress(void);
bool qd_has_progressed(void);

#endif
