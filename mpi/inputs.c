#include "inputs.h"

#include <stdio.h>

static qd_status describe(qd_change change, const char *path) {
    static const char *const events[] = {[QD_TOUCHED] = "its times keep changing",
                                         [QD_MODIFIED] = "it was written to or touched",
                                         [QD_REPLACED] = "it was replaced",
                                         [QD_CHANGED] = "it was changed or removed"};
    return qd_fail("%s: %s during the run, so what was read may be a mix of two checkpoints; run again once "
                   "nothing writes to it",
                   path, events[change]);
}

qd_status qd_check_inputs(qd_job *job) {
    qd_change change = QD_UNCHANGED;
    const char *path = NULL;
    QD_TRY(qd_agree(job->world, qd_watch_check(&change, &path)));
    job->input_change = (qd_change)qd_largest(job->world, change);
    if (job->input_change == QD_UNCHANGED) return QD_OK;
    return qd_agree(job->world, change == job->input_change ? describe(change, path) : QD_OK);
}

void qd_blame_changed_inputs(qd_job *job) {
    if (job->input_change != QD_UNCHANGED) return;
    char cause[QD_MESSAGE_BYTES];
    snprintf(cause, sizeof cause, "%s", qd_message());
    if (qd_check_inputs(job) == QD_OK || job->input_change == QD_UNCHANGED) qd_set_message("%s", cause);
    if (job->input_change != QD_TOUCHED) return;
    job->input_change = QD_UNCHANGED;
    qd_set_message("%s. An input's times changed during the run, so it may have been rewritten", cause);
}
