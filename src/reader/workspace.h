/* The memory that a call works in. A reader keeps as many workspaces as it has had calls at once. */
#ifndef QD_WORKSPACE_H
#define QD_WORKSPACE_H

#include "status.h"

#include <stdatomic.h>
#include <stdint.h>

/* Starts as zeros, and is allocated by its first use. */
typedef struct {
    void *allocation;
} qd_buffer;

typedef struct {
    qd_buffer scratch;                                /* the decoder's */
    qd_buffer missed_places, missed_ids, missed_rows; /* of one batch that went through the cache */
    qd_buffer bag_rows;
    uint64_t random_state;
} qd_workspace;

/* Each thread has a lane that it tries first, so that threads do not fight over one cache line. */
typedef struct {
    _Alignas(64) qd_workspace *_Atomic idle;
    _Atomic uint64_t n_hits, n_misses;
} qd_lane;

enum { QD_N_LANES = 64 };

/* Starts as zeros. */
typedef struct {
    qd_lane lanes[QD_N_LANES];
} qd_workspaces;

qd_lane *qd_own_lane(qd_workspaces *workspaces);

/* NULL if memory ran out. */
qd_workspace *qd_workspace_borrow(qd_workspaces *workspaces);
void qd_workspace_return(qd_workspaces *workspaces, qd_workspace *workspace);
void qd_workspaces_free(qd_workspaces *workspaces);

/* Zeros at first, and aligned to 64 bytes; NULL if memory ran out. `n_bytes` is the same each time. */
void *qd_buffer_bytes(qd_buffer *buffer, uint64_t n_bytes);

#endif
