/* The work on slices: read, check, decode, encode, measure, checksum and write. Local. */
#ifndef QD_SLICE_H
#define QD_SLICE_H

#include "access.h"
#include "gaps.h"
#include "judgement.h"
#include "loaded.h"
#include "recipe.h"
#include "wire.h"

typedef struct {
    qd_slice_checksums checksums;
    qd_error_sums error;
    /* A union, so that a report of a whole run stays small enough to be sent without a handshake. */
    union {
        struct {
            uint64_t fingerprint; /* of the bytes that were read from the source */
            union {
                float peak;       /* of a survey */
                uint32_t written; /* a checksum of the output's bytes; a rereading gives that of what is there
                                     now */
            };
            uint32_t crc_read;       /* a share: those of all slices XOR to the whole task's */
            uint32_t crc_written[2]; /* likewise, of the even and the odd piece that the slice meets */
        };
        qd_evidence evidence; /* of a task that judges */
        qd_gap gap;           /* of one that finds it */
    };
} qd_slice_result;

/* Starts as zeros, but for the first four fields. */
typedef struct {
    qd_access *access;
    const qd_recipe *recipe; /* for the way out of a failed encoding; may be NULL if nothing is encoded */
    uint64_t memory_bytes;
    bool is_comparing; /* the output exists, and is compared instead of written */
    qd_indexed_stores indexed;
    char *buffer;
    uint64_t buffer_bytes;
    qd_loaded loaded[2]; /* a task's source and target, if they are of a whole scheme and are read */
    double *column_sums; /* to which a comparison adds the original's rows, or NULL */
    bool has_large_job;
    uint64_t n_steps;                       /* in its forecast so far */
    qd_status (*look_ahead)(void *context); /* before each slice that was forecast; or NULL */
    void *context;
} qd_worker;

/* Fills in one result for each slice. */
qd_status qd_worker_run(qd_worker *worker, const qd_span *span, qd_slice_result *results);

/* Whole rows of a comparison's original. */
qd_status qd_worker_read_original(qd_worker *worker, const qd_task *comparison, const qd_route *route,
                                  qd_region rows, float *values);

/* Completes the message for values that a scheme cannot take, and fails. */
qd_status qd_worker_refuse(const qd_worker *worker, const qd_tensor *source);

/* Combines slices in their order, so that the sums do not depend on the ranks. */
qd_error_sums qd_slices_sums(const qd_slice_result *results, uint64_t n_slices);

void qd_worker_free(qd_worker *worker);

#endif
