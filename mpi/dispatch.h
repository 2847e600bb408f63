/* Sharing slices among the ranks, by messages. Rank 0 deals runs of slices to whoever has finished one, and
 * each worker holds one run ahead, so that it never waits for rank 0. */
#ifndef QD_DISPATCH_H
#define QD_DISPATCH_H

#include "plan.h"
#include "slice.h"
#include "stage.h"
#include "world.h"

/* All ranks call it. It leaves out shared tasks. `plan`, `progress` and `results` matter on rank 0 only,
 * where `results` receives one entry for each slice of each task, in order. The status is this rank's own:
 * the ranks must agree afterwards. */
qd_status qd_dispatch(const qd_world *world, qd_worker *worker, const qd_plan *plan, qd_progress progress,
                      qd_slice_result *results);

#endif
