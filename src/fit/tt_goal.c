#include "tt_goal.h"

#include "arithmetic.h"
#include "rows.h"
#include "tt_fit.h"

bool qd_tt_is_better(const qd_tt_goal *goal, const qd_tt_estimate *a, const qd_tt_estimate *b) {
    if (!a->n_bytes || !b->n_bytes) return a->n_bytes > 0;
    bool both_do = a->error <= goal->error && b->error <= goal->error;
    return both_do || a->error == b->error ? a->n_bytes < b->n_bytes : a->error < b->error;
}

uint64_t qd_tt_loaded_bytes(const qd_tt_layout *layout) {
    uint64_t n_bytes = qd_tt_stored_bytes(layout);
    if (n_bytes > QD_TT_MAX_SEARCHED_BYTES) return UINT64_MAX;
    return n_bytes + qd_tt_state_bytes(layout) + qd_tt_scratch_bytes(layout);
}

uint64_t qd_tt_memory_bytes(const qd_tt_layout *layout) {
    uint64_t n_bytes = qd_tt_loaded_bytes(layout);
    if (n_bytes == UINT64_MAX) return UINT64_MAX;
    return qd_add(n_bytes, qd_tt_fit_needs(layout).memory_bytes, &n_bytes) ? n_bytes : UINT64_MAX;
}

bool qd_tt_is_affordable(const qd_tt_goal *goal, const qd_tt_layout *layout) {
    return qd_tt_stored_bytes(layout) <= goal->max_bytes && qd_tt_memory_bytes(layout) < UINT64_MAX &&
           qd_tt_memory_bytes(layout) <= goal->memory_bytes;
}
