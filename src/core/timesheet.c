#include "timesheet.h"

#include "stop.h"

#include <string.h>

static double spent_seconds[QD_N_ACTIVITIES], since_seconds;
static qd_activity current;

qd_activity qd_turn_to(qd_activity activity) {
    qd_activity ended = current;
    double now = qd_now_seconds();
    if (since_seconds > 0) spent_seconds[ended] += now - since_seconds;
    since_seconds = now;
    current = activity;
    return ended;
}

void qd_read_timesheet(double seconds[QD_N_ACTIVITIES]) {
    qd_turn_to(current);
    memcpy(seconds, spent_seconds, sizeof spent_seconds);
}
