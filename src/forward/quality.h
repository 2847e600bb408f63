/* What a model's scores over a text come to. Local. */
#ifndef QD_QUALITY_H
#define QD_QUALITY_H

#include "divergence.h"

typedef struct {
    double mean, error; /* the second is the standard error, or NaN if there are too few tokens */
} qd_estimate;

typedef struct {
    qd_estimate divergence, agreement, perplexity;
} qd_quality;

/* Both have `n_sequences` runs of `n_each` scores. */
qd_quality qd_sum_up(const qd_score *scores, const qd_score *reference, uint64_t n_sequences,
                     uint64_t n_each);

#endif
