/* The work on slices: read, check, decode, encode, measure, checksum and write. Local. */
#ifndef QD_SLICE_H
#define QD_SLICE_H

#include "access.h"
#include "recipe.h"
#include "wire.h"

typedef struct {
    qd_slice_checksums checksums;
    qd_error_sums error;
    uint32_t crc_read;       /* a share: those of all slices XOR to the whole task's */
    uint32_t crc_written[2]; /* likewise, of the even and the odd piece that the slice meets */
} qd_slice_result;

/* Starts as zeros, but for the first three fields. */
typedef struct {
    qd_access *access;
    const qd_recipe *recipe; /* for the way out of a failed encoding; may be NULL if nothing is encoded */
    uint64_t memory_bytes;
    const qd_store *indexed; /* see qd_wire */
    char *buffer;
    uint64_t buffer_bytes;
} qd_worker;

/* Fills in one result for each slice. */
qd_status qd_worker_run(qd_worker *worker, const qd_span *span, qd_slice_result *results);

void qd_worker_free(qd_worker *worker);

#endif
