#include "stop.h"

#include <stdatomic.h>
#include <time.h>

static const char *_Atomic requested_cause;
static double deadline_seconds;
static bool has_progressed;

double qd_now_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

void qd_request_stop(const char *cause) {
    requested_cause = cause;
}

void qd_request_stop_at(double seconds) {
    deadline_seconds = seconds;
}

void qd_note_progress(void) {
    has_progressed = true;
}

bool qd_has_progressed(void) {
    return has_progressed;
}

qd_status qd_check_stop(void) {
    const char *cause = requested_cause;
    if (!cause && deadline_seconds > 0 && qd_now_seconds() >= deadline_seconds)
        cause = "ahead of --time-limit";
    if (!cause) return QD_OK;
    qd_set_message("%s", cause);
    return QD_STOPPED;
}
