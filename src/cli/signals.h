/* SIGUSR1, SIGTERM and SIGINT ask a job to stop where it can be resumed. */
#ifndef QD_SIGNALS_H
#define QD_SIGNALS_H

#include "status.h"

void qd_catch_signals(void);

/* What a shell should see of a run with this outcome; or 0 if no signal came. */
int qd_status_after_signal(qd_status status);

/* Ends the process by SIGTERM or SIGINT if one came, as shells and schedulers expect. */
void qd_pass_on_signal(void);

#endif
