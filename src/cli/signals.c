#include "signals.h"

#include "stop.h"

#include <signal.h>
#include <stddef.h>

static volatile sig_atomic_t fatal_signal, has_caught;

static void on_signal(int number) {
    has_caught = true;
    if (number != SIGUSR1) fatal_signal = number;
    qd_request_stop(number == SIGUSR1 ? "on SIGUSR1" : number == SIGTERM ? "on SIGTERM" : "on SIGINT");
}

void qd_catch_signals(void) {
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART}, earlier;
    sigaction(SIGUSR1, &action, NULL);
    /* A second one ends the process at once. */
    action.sa_flags |= SA_RESETHAND;
    sigaction(SIGTERM, &action, NULL);
    /* A shell has its background jobs ignore Ctrl-C. */
    if (sigaction(SIGINT, NULL, &earlier) == 0 && earlier.sa_handler != SIG_IGN)
        sigaction(SIGINT, &action, NULL);
}

int qd_status_after_signal(qd_status status) {
    if (!has_caught) return 0;
    return status == QD_STOPPED && fatal_signal ? 128 + fatal_signal : (int)status;
}

void qd_pass_on_signal(void) {
    if (fatal_signal) raise(fatal_signal);
}
