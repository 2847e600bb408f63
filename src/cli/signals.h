/* SIGUSR1, SIGTERM and SIGINT ask a job to stop where it can be resumed. */
#ifndef QD_SIGNALS_H
#define QD_SIGNALS_H

void qd_catch_signals(void);

/* Ends the process by SIGTERM or SIGINT if one came, as shells and schedulers expect. */
void qd_pass_on_signal(void);

#endif
