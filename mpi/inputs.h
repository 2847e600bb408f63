/* Keeps a job from mixing two versions of its input. Every rank watches the files that it opens (watch.h),
 * and all look again before the result counts. */
#ifndef QD_INPUTS_H
#define QD_INPUTS_H

#include "job.h"

/* How often a job starts over because its input was touched. */
enum { QD_MAX_REREADINGS = 3 };

/* Collective. Fails if any rank finds a change, and sets the job's `input_change`. */
qd_status qd_check_inputs(qd_job *job);

/* Collective, after a failure. A changed input looks like a damaged one, so this gives the true cause. */
void qd_blame_changed_inputs(qd_job *job);

#endif
