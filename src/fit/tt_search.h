/* Settles the factors and ranks of a request with a ratio or an error. */
#ifndef QD_TT_SEARCH_H
#define QD_TT_SEARCH_H

#include "fitter.h"
#include "tt.h"
#include "tt_ranks.h"

/* The size of the smallest candidate, at rank 1. The candidates depend on `max_bytes`, but may pass it. */
uint64_t qd_tt_smallest_train_bytes(const qd_tt_request *request, uint64_t max_bytes);

/* Local. The memory covers the search, and the parts and fit of what it settles on. It is UINT64_MAX if no
 * candidate can be solved. */
qd_fit_needs qd_tt_search_needs(const qd_tt_request *request, uint64_t max_bytes);

/* Collective. Gives every member the best estimate, which may miss the goal's error. */
qd_status qd_tt_search(qd_fitting fitting, const qd_tt_request *request, const qd_tt_goal *goal,
                       qd_tt_estimate *best);

#endif
