/* Choices that depend on the data: which scheme of a list meets --max-error, and what a search settles on.
 *
 * A first plan stands in for each such tensor with its largest candidate. Rounds of trials, which write
 * nothing, then decide, and a second plan is made from the decisions. */
#ifndef QD_TRIALS_H
#define QD_TRIALS_H

#include "plan.h"

/* The next candidate of each tensor that is still undecided; no tasks once none is. */
qd_status qd_plan_trials(qd_plan *round, qd_plan *plan, uint64_t memory_bytes);

/* After the round has run, with each task's finding filled in. */
void qd_judge_trials(qd_plan *plan);

#endif
