/* Chooses the ranks for given factors, from the singular values that a TT-SVD meets.
 *
 * Each cut drops the energy beyond its rank, and the errors add in squares. One solution of a cut serves all
 * its ranks, so only the cuts after it are repeated. */
#ifndef QD_TT_RANKS_H
#define QD_TT_RANKS_H

#include "fitter.h"
#include "tt_goal.h"

/* For a team of one. Its table, of the shape `sample`, stands for the one that `layout` describes. */
qd_status qd_tt_choose_ranks(qd_fitting fitting, const qd_tt_shape *sample, const qd_tt_layout *layout,
                             const qd_tt_goal *goal, qd_tt_estimate *best);

#endif
