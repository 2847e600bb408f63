/* The ranks of a job, and how they agree. Waiting ranks sleep, so that they leave the cores to working ones.
 */
#ifndef QD_WORLD_H
#define QD_WORLD_H

#include "launcher.h"
#include "text.h"
#include "timesheet.h"

#include <mpi.h>

typedef struct qd_world {
    MPI_Comm comm;
    int rank, size;
    int signalled_status; /* for qd_world_stop: the exit status if this rank has caught a signal, or 0 */
    bool is_thread_safe;  /* any thread may call MPI */
    bool has_no_launcher;
    /* Shows a failure that the other ranks can no longer be told of. It may run on another thread. */
    void (*report_fatal)(const char *message);
} qd_world;

/* Starts MPI, with or without a launcher. After a failure MPI is not running, and rank 0 should report it. */
qd_status qd_world_start(qd_world *world);
void qd_world_stop(qd_world *world);

/* Collective. Gives every rank the status and message of the lowest rank that failed, or else stopped. */
qd_status qd_agree(const qd_world *world, qd_status status);

/* Collective. Gives every rank the bytes that rank 0 has. */
qd_status qd_broadcast(const qd_world *world, qd_text *bytes);

/* Collective. The same for bytes whose number all ranks know, from any rank. */
void qd_broadcast_bytes(const qd_world *world, void *bytes, uint64_t n_bytes, int root);

/* Collective. Gives one rank the sums, in place. */
void qd_sum_at(const qd_world *world, int32_t *values, uint64_t n_values, int root);

/* Collective. */
uint64_t qd_largest(const qd_world *world, uint64_t value);

/* Collective. Gives every rank the reduction of all ranks' values, in place. */
void qd_combine(const qd_world *world, void *values, uint64_t n_values, MPI_Datatype type, MPI_Op operation);

/* Collective. Gives every rank the QD_N_ACTIVITIES figures of each. The caller frees them, after a failure
 * too. */
qd_status qd_gather_timesheets(const qd_world *world, double **seconds);

void qd_wait(MPI_Request *request);

/* One turn of a polling loop. *n_turns starts at 0; the longer the wait, the longer the sleep. */
void qd_pause(unsigned *n_turns);

/* Reports the message and ends the whole job with status 1. Any thread may call it. Where the launcher
 * ends the other ranks, the process just exits. */
_Noreturn void qd_abandon(const qd_world *world, const char *message);

#endif
