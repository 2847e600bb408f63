/* A model that all ranks compute with. Rank 0 alone opens it, and sends the others its config, and the
 * descriptions of one layer's weights at a time. Every function is collective unless it says otherwise. */
#ifndef QD_SHARED_NETWORK_H
#define QD_SHARED_NETWORK_H

#include "job.h"
#include "probes.h"
#include "team.h"

/* What rank 0 calls to get the inputs of a forward pass. */
typedef struct {
    /* Gives a lifted model, and appends the text of its config. */
    qd_status (*open)(const void *context, const char *path, bool is_reference, qd_model *model,
                      qd_text *config);
    /* The ids live in the model's arena. */
    qd_status (*read_text)(const void *context, qd_model *model, const qd_settings *settings,
                           qd_passages *passages);
    const void *context;
} qd_forward_inputs;

/* What a forward pass takes, of the rank that has most to do. */
typedef struct {
    uint64_t length, n_sequences;
    uint64_t buffer_bytes, token_bytes; /* within --memory, and beyond it */
    uint64_t batch_rows;
    double seconds; /* a projection, for a dry run */
    uint32_t n_stages, n_resumed;
} qd_forward_figures;

/* Starts as zeros, but for the job's first four fields. */
typedef struct {
    qd_job job; /* its source is the model */
    qd_network network;
    const qd_operands *lists; /* on rank 0 */
    qd_rehearsal rehearsal;   /* only rank 0 has its sites */
    uint64_t fingerprint;     /* of the config and of every weight, once they are checked */
    qd_access *access;
    qd_indexed_stores indexed;
    qd_text config, stores, outer, inner;
} qd_shared_network;

qd_status qd_open_shared_network(qd_shared_network *shared, qd_forward_inputs inputs, const char *path,
                                 bool is_reference);

/* Gives every rank the passages, whose ids lie in `room`. */
qd_status qd_share_text(qd_shared_network *shared, qd_forward_inputs inputs, qd_text *room,
                        qd_passages *passages);

/* Local. Fails if the model cannot take sequences of this length. */
qd_status qd_check_length(const qd_shared_network *shared, uint64_t length);

/* Reads every weight once, for its checksums and the fingerprint, and prepares the ranks to read them. */
qd_status qd_check_weights(qd_shared_network *shared);

/* At the end, as qd_check_inputs for the first model's job. If a file was only touched or replaced, the
 * weights are read again, since that is quicker than the pass that would be lost. */
qd_status qd_confirm_inputs(qd_shared_network *models, size_t n_models);

qd_status qd_fetch_stage(qd_shared_network *shared, uint32_t stage);

/* Local. */
qd_weight_source qd_weights_of(qd_shared_network *shared);
void qd_shared_network_free(qd_shared_network *shared);

/* The rest are local. */
qd_share qd_own_passages(const qd_world *world, qd_passages passages);

/* The first `length` tokens of some passages. */
qd_status qd_start_sequences(qd_shared_network *shared, qd_passages passages, qd_share some, uint64_t length,
                             qd_sequences *sequences);

/* `probes` has its `disturb` and `context`, and `all` holds the sensitivities. */
qd_status qd_start_probes(qd_shared_network *shared, qd_passages passages, const qd_text *all,
                          qd_probes *probes);

/* Fills in the figures' memory and batch, for `n_rows` of `n_cols` beside a panel and `fixed_bytes`. A batch
 * has one sequence at least, or all rows if it `takes_all`. Fails if --memory cannot hold even the fixed
 * part. */
qd_status qd_fit_batch(const qd_shared_network *shared, uint64_t fixed_bytes, uint64_t n_cols,
                       uint64_t n_rows, bool takes_all, qd_forward_figures *figures);

/* For a rank that makes so many products, and reads the weights so often. */
qd_status qd_project_seconds(const qd_shared_network *shared, double n_products, uint64_t n_batches,
                             double *seconds);

#endif
