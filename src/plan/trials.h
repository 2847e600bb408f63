/* Passes that write nothing, and learn from the data what a plan needs to know.
 *
 * A survey finds the largest magnitude of each tensor whose scheme needs that before it encodes any of it.
 *
 * Trials decide which scheme of a list meets --max-error, and what a search settles on. A first plan
 * stands in for each such tensor with its largest candidate. Rounds of trials then decide, and a second
 * plan is made from the decisions. */
#ifndef QD_TRIALS_H
#define QD_TRIALS_H

#include "plan.h"

/* A task for each of the plan's that needs a peak, in their order. It takes over their checking of CRCs,
 * which is cheaper for rows than for columns. */
qd_status qd_plan_survey(qd_plan *survey, qd_plan *plan, uint64_t memory_bytes);

/* Once the survey's tasks have their peaks: passes them on, and refuses a tensor that would be clipped. */
qd_status qd_adopt_peaks(qd_plan *plan, const qd_plan *survey);

/* The next candidate of each tensor that is still undecided; no tasks once none is. */
qd_status qd_plan_trials(qd_plan *round, qd_plan *plan, uint64_t memory_bytes);

/* After the round has run, with each task's finding filled in. */
void qd_judge_trials(qd_plan *plan);

#endif
