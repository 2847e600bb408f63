/* TT-SVD of a table that no member holds whole: cuts off one core after another, from the last. */
#ifndef QD_TT_SWEEP_H
#define QD_TT_SWEEP_H

#include "fitter.h"
#include "train.h"

/* The ranks are within qd_tt_limit_ranks. Saturates. */
uint64_t qd_tt_sweep_bytes(const qd_tt_shape *shape);

double qd_tt_sweep_passes(const qd_tt_shape *shape);

/* Collective. The cores start as zeros. All but the first get orthonormal rows. */
qd_status qd_tt_sweep(qd_fitting fitting, const qd_tt_shape *shape, bool is_sampled, float *const cores[]);

#endif
