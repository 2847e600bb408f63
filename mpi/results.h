/* What rank 0 makes of the slices' results once a pass is over. Local. */
#ifndef QD_RESULTS_H
#define QD_RESULTS_H

#include "plan.h"
#include "slice.h"

/* The relative error of a task's slices together. */
double qd_slices_error(const qd_slice_result *results, uint64_t n_slices);

/* Enters errors, peaks, checksums and CRCs in the plan's tasks and tensors. Fails if the source's CRCs are
 * wrong. */
qd_status qd_record_results(qd_plan *plan, const qd_slice_result *results);

#endif
