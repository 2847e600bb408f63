/* Tasks of the action QD_FIT: search, fit, measure and write, alone or with every other rank. */
#ifndef QD_FIT_H
#define QD_FIT_H

#include "dispatch.h"

/* Local. Fills in a result for each of the task's slices, and the finding. */
qd_status qd_fit_alone(qd_worker *worker, const qd_task *task, qd_slice_result *results, qd_finding *finding);

/* Collective. Runs and syncs the shared tasks that are left, in turn. The last two arguments matter on rank 0
 * only. */
qd_status qd_fit_together(const qd_world *world, qd_worker *worker, qd_pass *pass, qd_progress progress);

#endif
