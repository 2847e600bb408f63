/* Takes all ranks through a forward pass stage by stage, and keeps checkpoints between stages. */
#ifndef QD_WALK_H
#define QD_WALK_H

#include "job.h"
#include "probes.h"

/* Bytes of this rank that a later run needs, on whichever rank then has that part of the work. */
typedef struct {
    void *bytes;
    uint64_t n_bytes, offset_bytes;
    bool is_own; /* or else another rank has the same, and saves them */
} qd_kept_bytes;

typedef struct {
    uint64_t magic, fingerprint, next_stage, slot, checksum;
} qd_checkpoint;

/* The caller sets the fields up to `context`, and the rest start as zeros. */
typedef struct {
    qd_job *job; /* the checkpoints lie in its output's staging folder; without an output there are none */
    const char *activity;
    uint32_t n_stages;
    uint64_t fingerprint;                                  /* of all that decides the result */
    qd_status (*run_stage)(void *context, uint32_t stage); /* collective */
    void *context;

    qd_access *access; /* for all that the stages write, which a checkpoint then syncs */
    qd_checkpoint last;
    uint32_t n_resumed;
    QD_LIST(qd_kept_bytes) kept;
    uint64_t slot_bytes;
} qd_walk;

/* Local, and in the same order on all ranks. The first is for what all have, or rank 0 alone cares about. The
 * second is for this rank's share of `n_all` sequences, from the number `first`. */
qd_status qd_walk_keep(qd_walk *walk, void *bytes, uint64_t n_bytes);
qd_status qd_walk_keep_sequences(qd_walk *walk, const qd_sequences *sequences, uint64_t first,
                                 uint64_t n_all);
qd_status qd_walk_keep_probes(qd_walk *walk, const qd_probes *probes);

/* Rank 0. Sets `last` to an earlier run's checkpoint, if there is one. Another job's fails, unless `force`
 * lets it be dropped. */
qd_status qd_walk_find_checkpoint(qd_walk *walk, bool force);

/* Rank 0. For a stage that finds an earlier run's results to be wrong. */
qd_status qd_walk_refuse_damaged(const qd_walk *walk);

/* Collective. After success all that was written is synced. */
qd_status qd_walk_run(qd_walk *walk);

/* Collective, afterwards. Gives every rank the findings of all probes. */
void qd_gather_probes(const qd_world *world, const qd_probes *probes);

/* Collective. Runs a whole job, from opening its inputs on, while those are watched. The staging folder is
 * then kept if the same command could go on from it, and the message says so. */
qd_status qd_walk_attempt(qd_walk *walk, qd_status (*attempt)(void *context), void *context);

void qd_walk_free(qd_walk *walk);

#endif
