/* One rank's way to the bytes of arrays, wherever they lie. Files are opened when first needed. */
#ifndef QD_ACCESS_H
#define QD_ACCESS_H

#include "model.h"

#include <mpi.h>

typedef struct qd_access qd_access;

/* With `is_comparing`, outputs are only read, and a write fails unless they hold its bytes already. Unless it
 * `is_alone`, other ranks write the same files. */
qd_status qd_access_open(qd_access **access, uint64_t memory_bytes, bool is_comparing, bool is_alone);

/* How a rank that streams a job overlaps its reading and writing with its work. */
typedef struct {
    uint64_t buffer_bytes; /* for both together; 0 for no threads */
    bool spares_cache;     /* the job is too large to leave what it reads and writes in the page cache */
    bool is_mpi_thread_safe;
} qd_overlap;

/* Once any shared output is open. From now on, a write may wait in a buffer until the next sync, and so fail
 * in a later call. */
qd_status qd_access_overlap(qd_access *access, qd_overlap overlap);

/* Whether a forecast for this array is worth making. */
qd_status qd_access_is_far(qd_access *access, const qd_array *array, bool *is_far);

/* These two are those of read_ahead.h, for bytes of an array. */
qd_status qd_access_forecast(qd_access *access, uint64_t step, const qd_array *array, uint64_t offset_bytes,
                             uint64_t n_bytes);
qd_status qd_access_reach(qd_access *access, uint64_t step);

/* Says that the reads which follow go through this array, up to the horizon. It holds until the next call,
 * whose array may be NULL. */
void qd_access_expect(qd_access *access, const qd_array *array, uint64_t horizon_bytes);

/* Offsets count from the array's start and fall on whole elements. `crc` is as in qd_gatherer. */
qd_status qd_access_read(qd_access *access, const qd_array *array, uint64_t offset_bytes, uint64_t n_bytes,
                         void *bytes, uint32_t *crc);
qd_status qd_access_write(qd_access *access, const qd_array *array, uint64_t offset_bytes, uint64_t n_bytes,
                          const void *bytes);

/* Reads from an output. */
qd_status qd_access_read_back(qd_access *access, const qd_array *array, uint64_t offset_bytes,
                              uint64_t n_bytes, void *bytes);

/* Syncs every file that this rank wrote. */
qd_status qd_access_sync(qd_access *access);

/* A job has at most one output for which this holds. To write it, all ranks open it together, in two steps
 * with an agreement between them: a rank that cannot see the file would otherwise hang the rest. The first is
 * local, the second collective. */
bool qd_access_is_shared(const qd_store *store);
qd_status qd_access_prepare_shared(qd_access *access, const qd_store *store);
qd_status qd_access_open_shared(qd_access *access, MPI_Comm comm, MPI_Info hints);

/* Collective. */
qd_status qd_access_close_shared(qd_access *access);

/* Local. Accepts NULL. */
void qd_access_close(qd_access *access);

/* Call before MPI starts, since it forks. */
void qd_access_start_libraries(void);

#endif
