/* What ties a conversion to the work of earlier runs. Rank 0 only, but for the pause. */
#ifndef QD_RESUME_H
#define QD_RESUME_H

#include "job.h"

/* Once the job has its first plan and its output. Fails if the journal is another job's. */
qd_status qd_resume_open(qd_job *job, const qd_conversion *conversion);

/* Begins the output in the mode that earlier runs call for. */
qd_status qd_resume_begin(qd_job *job, const qd_conversion *conversion);

/* Once the output is laid out and reserved: records that, or checks it against the record and mends the
 * files that were kept. */
qd_status qd_resume_lay_out(qd_job *job);

/* Collective, after a stop. Lets the next run go on without a recheck, if it finds the input and the output
 * untouched. Otherwise each run would read all that was done so far, until that took all its time. */
void qd_resume_pause(qd_job *job);

/* Fails with the message as the reason why earlier work cannot be used, and with the way out. */
qd_status qd_resume_refuse(qd_job *job);

/* Adds to the message what a failed or stopped run leaves on disk, if anything. */
void qd_resume_describe_leftovers(const qd_job *job, qd_status status);

#endif
