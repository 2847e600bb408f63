/* What --report adds to a command's JSON. Each function appends members, every one after a comma. */
#ifndef QD_FINDINGS_H
#define QD_FINDINGS_H

#include "model.h"
#include "text.h"
#include "timesheet.h"

/* `source` is what the tensor was made from, or NULL if that is not known. */
void qd_add_tensor_findings(qd_text *out, const qd_tensor *tensor, const qd_tensor *source);

/* `sources` has one such for each tensor. */
void qd_add_worst_tensors(qd_text *out, const qd_model *model, const qd_tensor *const *sources);

/* `seconds` has QD_N_ACTIVITIES figures for each rank. */
void qd_add_rank_times(qd_text *out, const double *seconds, size_t n_ranks);

#endif
