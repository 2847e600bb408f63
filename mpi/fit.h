/* Tasks of the action QD_FIT: search, fit, measure and write, alone or with every other rank. */
#ifndef QD_FIT_H
#define QD_FIT_H

#include "dispatch.h"

/* Local. Fills in a result for each of the task's slices, and the finding. */
qd_status qd_fit_alone(qd_worker *worker, const qd_task *task, qd_slice_result *results, qd_finding *finding);

/* Collective. Runs the plan's shared tasks in turn. The last three arguments are as for qd_dispatch. */
qd_status qd_fit_together(const qd_world *world, qd_worker *worker, const qd_plan *plan, qd_progress progress,
                          qd_slice_result *results);

#endif
