/* The engine: plan, lay out, stream, commit. Every function here is collective, takes the same
 * arguments on all ranks and returns the same status and message on all. Only rank 0 has the models and the
 * results. */
#ifndef QD_JOB_H
#define QD_JOB_H

#include "dispatch.h"
#include "ends.h"
#include "hints.h"
#include "results.h"
#include "watch.h"

/* Starts as zeros, but for the first five fields. */
typedef struct {
    const qd_world *world;
    uint64_t memory_bytes;
    qd_progress progress;
    const qd_hints *hints;
    uint64_t command_stamp; /* of the words that may decide which values are read from the inputs */

    qd_model source;
    qd_model original; /* what `verify` compares with */
    qd_plan plan;
    qd_output *output;
    qd_output_mode output_mode;
    qd_journal journal;
    qd_pass pass; /* the last one */
    uint64_t output_bytes;
    uint64_t input_stamp;   /* as qd_watch_stamp gave it when the plan was made */
    bool has_measured;      /* every tensor's error is known, even if the job failed afterwards */
    bool is_stale;          /* it failed because an earlier run's work or output is of no use */
    bool is_afresh;         /* this is the second attempt, after such a failure */
    qd_change input_change; /* that made it fail */
} qd_job;

/* Afterwards plan.target describes the output. */
qd_status qd_job_convert(qd_job *job, const qd_conversion *conversion);

/* Without an `original`, it takes only checkpoints with checksums. Afterwards `source` describes what was
 * verified, with any errors just measured. */
qd_status qd_job_verify(qd_job *job, const qd_verification *verification);

/* The main pass has the number 0, and rounds of trials count from 1. A pass's survey adds this. */
#define QD_SURVEY_PASS ((uint64_t)1 << 32)

/* Runs a plan's tasks and fills in `pass`, whose number this is. When it succeeds, all that was written is
 * synced. */
qd_status qd_job_stream(qd_job *job, qd_plan *plan, uint64_t number, const qd_recipe *recipe);

/* Finds the peaks that a plan's tasks need, before the pass of that number. */
qd_status qd_job_survey(qd_job *job, qd_plan *plan, uint64_t number, const qd_recipe *recipe);

/* Local. Frees the job, and leaves it as it started. */
void qd_job_reset(qd_job *job);

/* Local. */
void qd_job_free(qd_job *job);

#endif
