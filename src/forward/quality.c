#include "quality.h"

#include "arithmetic.h"

#include <math.h>

/* Neighbouring tokens are alike, so taking them for independent would understate the error. It comes from the
 * means of whole sequences, or of this many stretches if there are fewer sequences. */
enum { LEAST_STRETCHES = 16 };

typedef double figure_of(qd_score own, qd_score reference);

static double divergence_of(qd_score own, qd_score reference) {
    (void)reference;
    return own.divergence;
}

static double agreement_of(qd_score own, qd_score reference) {
    return own.top == reference.top;
}

static double surprise_of(qd_score own, qd_score reference) {
    (void)reference;
    return own.surprise;
}

static qd_estimate estimate(figure_of *figure, const qd_score *scores, const qd_score *reference,
                            uint64_t count, uint64_t n_stretches) {
    double mean = 0, spread = 0;
    for (uint64_t i = 0; i < count; i++) mean += figure(scores[i], reference[i]);
    mean /= (double)count;
    for (uint64_t stretch = 0, i = 0; stretch < n_stretches; stretch++) {
        double excess = 0;
        for (; i < (stretch + 1) * count / n_stretches; i++) excess += figure(scores[i], reference[i]) - mean;
        spread += excess * excess;
    }
    double variance = n_stretches > 1 ? spread * (double)n_stretches / (double)(n_stretches - 1) : NAN;
    return (qd_estimate){.mean = mean, .error = sqrt(variance) / (double)count};
}

qd_quality qd_sum_up(const qd_score *scores, const qd_score *reference, uint64_t n_sequences,
                     uint64_t n_each) {
    uint64_t count = n_sequences * n_each, n_stretches = qd_min(qd_max(n_sequences, LEAST_STRETCHES), count);
    qd_estimate surprise = estimate(surprise_of, scores, reference, count, n_stretches);
    qd_quality quality = {
        .divergence = estimate(divergence_of, scores, reference, count, n_stretches),
        .agreement = estimate(agreement_of, scores, reference, count, n_stretches),
        .perplexity = {.mean = exp(surprise.mean), .error = exp(surprise.mean) * surprise.error}};
    /* Between equal models, rounding may leave a trace below 0. */
    if (quality.divergence.mean < 0) quality.divergence.mean = 0;
    return quality;
}
