/* Sequences of one length on their way through a model. They go by *stages*: stage 0 embeds them, each layer
 * is one, and the last gives what the head multiplies. Local. */
#ifndef QD_SEQUENCES_H
#define QD_SEQUENCES_H

#include "batch.h"

/* The ids of sequences that were cut from a text. */
typedef struct {
    uint64_t length, count;
    const uint32_t *ids;
} qd_passages;

/* The caller sets the first two fields, and the rest start as zeros. */
typedef struct {
    const qd_network *network;
    qd_weight_source weights;

    uint64_t length, width; /* in tokens; and of a token's state */
    size_t count, n_joined; /* see qd_rows */
    uint32_t *ids;
    float *states;
    uint64_t *starts;
} qd_sequences;

/* The caller then fills in the ids. Free it after a failure too. */
qd_status qd_sequences_open(qd_sequences *sequences, uint64_t length, size_t count);
void qd_sequences_free(qd_sequences *sequences);

static inline uint32_t qd_last_stage(const qd_network *network) {
    return network->n_layers + 1;
}

static inline uint64_t qd_state_bytes(const qd_sequences *sequences) {
    return sequences->length * sequences->width * sizeof(float);
}

/* For the sequences from `first` on. It has no observer. */
qd_batch qd_batch_at(const qd_sequences *sequences, size_t first, uint32_t stage, qd_workspace *workspace);
qd_rows qd_states_of(const qd_sequences *sequences, size_t first, size_t count);

/* The last stage sets *hidden, and leaves it to the caller to unwind the stack. */
qd_status qd_run_stage(const qd_batch *batch, uint32_t stage, qd_rows states, qd_rows *hidden);

#endif
