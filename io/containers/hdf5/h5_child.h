/* HDF5 trusts what it parses: a damaged file can make it crash, corrupt its heap, loop or allocate gigabytes.
 * So it sees an input's bytes only in a child process, where each of these becomes a plain failure. */
#ifndef QD_H5_CHILD_H
#define QD_H5_CHILD_H

#include "text.h"

/* Values that are taken in the order in which they were put. It starts as zeros. Taking too much gives zeros
 * or an empty string, and sets `is_short`. */
typedef struct {
    qd_text bytes;
    size_t n_taken;
    bool is_short;
} qd_parcel;

void qd_parcel_put(qd_parcel *parcel, const void *bytes, size_t n_bytes);
void qd_parcel_put_string(qd_parcel *parcel, const char *string);
void qd_parcel_take(qd_parcel *parcel, void *bytes, size_t n_bytes);
const char *qd_parcel_take_string(qd_parcel *parcel);

typedef struct {
    qd_parcel request, reply;
    int fds[2]; /* the task is lent copies */
    size_t n_fds;
    void *data; /* the caller says where this many bytes go, and the task where they come from */
    uint64_t n_data_bytes;
} qd_h5_call;

typedef qd_status (*qd_h5_task)(qd_h5_call *call);

/* Forks the child, which sleeps until it is needed. Call it before MPI starts: some fabrics do not survive a
 * fork. A failure shows at the first call. */
void qd_h5_child_start(void);

/* Runs the task in the child. Messages give the cause alone. The caller frees the call in any case. */
qd_status qd_h5_child_run(qd_h5_task task, qd_h5_call *call);
void qd_h5_call_free(qd_h5_call *call);

/* For tasks. Allows the memory, and the CPU time between two steps, that a sound file of this size may take,
 * and `n_buffer_bytes` besides. */
void qd_h5_child_allow(uint64_t file_bytes, uint64_t n_buffer_bytes);

/* For tasks. Says that HDF5 is not going in circles. */
void qd_h5_child_step(void);

#endif
