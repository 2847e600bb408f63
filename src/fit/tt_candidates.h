/* The factors that a search tries. They depend on the request alone. */
#ifndef QD_TT_CANDIDATES_H
#define QD_TT_CANDIDATES_H

#include "tt.h"

enum { QD_TT_MAX_CANDIDATES = 24 };

typedef struct {
    size_t count;
    qd_tt_layout items[QD_TT_MAX_CANDIDATES]; /* of rank 1 */
} qd_tt_candidates;

/* At least one. They keep the request's p and q, and may be larger than `max_bytes`. */
void qd_tt_list_candidates(const qd_tt_request *request, uint64_t max_bytes, qd_tt_candidates *candidates);

#endif
