/* What a search for a tensor train's shape wants and can afford, and the best ranks for given factors. */
#ifndef QD_TT_RANKS_H
#define QD_TT_RANKS_H

#include "fitter.h"
#include "train.h"

#define QD_TT_MAX_SEARCHED_BYTES ((uint64_t)1 << 40)

/* The fewest bytes that meet `error`. Where nothing does, as with an error of 0, the least error. */
typedef struct {
    uint64_t max_bytes, memory_bytes;
    double error;
} qd_tt_goal;

typedef struct {
    qd_tt_layout layout;
    uint64_t n_bytes; /* 0 if nothing was affordable */
    double error;
} qd_tt_estimate;

bool qd_tt_is_better(const qd_tt_goal *goal, const qd_tt_estimate *a, const qd_tt_estimate *b);

/* The memory of the parts and their decoder, and that with the fit's on top. Both saturate. */
uint64_t qd_tt_loaded_bytes(const qd_tt_layout *layout);
uint64_t qd_tt_memory_bytes(const qd_tt_layout *layout);

bool qd_tt_is_affordable(const qd_tt_goal *goal, const qd_tt_layout *layout);

/* For a team of one. Its table, of the shape `sample`, stands for the one that `layout` describes. */
qd_status qd_tt_choose_ranks(qd_fitting fitting, const qd_tt_shape *sample, const qd_tt_layout *layout,
                             const qd_tt_goal *goal, qd_tt_estimate *best);

#endif
