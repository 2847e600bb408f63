/* Entering the results of a pass's slices in the plan's tasks and tensors: errors, peaks, checksums and CRCs.
 * Rank 0 only. */
#ifndef QD_RESULTS_H
#define QD_RESULTS_H

#include "pass.h"

/* The relative error of a task's slices together. */
double qd_slices_error(const qd_slice_result *results, uint64_t n_slices);

/* Enters the first tasks, as far as all their slices are marked, and gives their results' memory back. */
void qd_pass_record_marked(qd_pass *pass);

/* Enters the rest, once the pass is over. Fails if the source's CRCs are wrong. */
qd_status qd_pass_record(qd_pass *pass);

#endif
