/* How far other models' predictions are from a reference's. Local. */
#ifndef QD_DIVERGENCE_H
#define QD_DIVERGENCE_H

#include "batch.h"

/* What one model's head multiplies. */
typedef struct {
    qd_batch batch;
    qd_rows hidden;
} qd_ending;

/* Of one model, at one token. */
typedef struct {
    float divergence; /* KL(reference || it), in nats */
    float surprise;   /* -ln p of the target */
    uint32_t top;     /* its likeliest token */
} qd_score;

/* The columns of activations that scoring takes. */
static inline uint64_t qd_scoring_cols(const qd_operand *head) {
    return 3 * qd_panel_rows(head);
}

/* The first ending is the reference. All have the same sequences and vocabulary, and share a workspace.
 * `targets` has an id for each row, or is NULL. `scores` gets all rows of one ending after another. */
qd_status qd_score_endings(const qd_ending *endings, size_t n_endings, const uint32_t *targets,
                           qd_score *scores);

#endif
