/* Fits a tensor train of a settled shape, and fills in its parts. */
#ifndef QD_TT_FIT_H
#define QD_TT_FIT_H

#include "fitter.h"
#include "tt.h"

/* The ranks are within qd_tt_limit_ranks. The memory is UINT64_MAX if a Gram matrix is too large to solve. */
qd_fit_needs qd_tt_fit_needs(const qd_tt_layout *layout);

/* Collective. See qd_fitter. */
qd_status qd_tt_fit(qd_fitting fitting, const qd_tt_request *request, void *const parts[]);

#endif
