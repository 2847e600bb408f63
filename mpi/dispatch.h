/* Shares the slices of a pass among the ranks, and gathers their results on rank 0. */
#ifndef QD_DISPATCH_H
#define QD_DISPATCH_H

#include "pass.h"
#include "stage.h"
#include "world.h"

/* All ranks call it. The arguments after `worker` matter on rank 0 only. It fills in the pass's results, or
 * rechecks those of an earlier run. The status is this rank's own: the ranks must agree afterwards. If all
 * succeed, all that they wrote is synced. */
qd_status qd_dispatch(const qd_world *world, qd_worker *worker, qd_pass *pass, bool rechecks,
                      qd_progress progress);

#endif
