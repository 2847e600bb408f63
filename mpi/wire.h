/* Descriptions of work as bytes. Workers hold no model: each assignment carries the tensors that it is about,
 * so neither their memory nor the traffic grows with ranks times tensors. All ranks run one binary, so
 * structs travel as they are, and each pointer is followed by what it points to. */
#ifndef QD_WIRE_H
#define QD_WIRE_H

#include "network.h"
#include "route.h"
#include "text.h"

/* Unpacked stores that have access points. */
typedef QD_LIST(const qd_store *) qd_indexed_stores;

/* Packs into `out` if that is set. Otherwise it unpacks in place from `in`, which must outlive the results.
 */
typedef struct {
    qd_text *out;
    char *in;
    bool carries_points; /* of a gzip file, which are sent once */
    qd_indexed_stores indexed;
} qd_wire;

/* Consecutive slices of one task. */
typedef struct {
    qd_task task;
    uint64_t first_slice, n_slices;
    const qd_slice_checksums *expected; /* of those slices, if the source has checksums and the same slices */
    bool rechecks;                      /* only reads the source, for the slices' fingerprints */
    uint64_t first_step;                /* in its rank's forecast, or 0 */
} qd_span;

/* Each packs its argument and returns it, or ignores its argument and returns the next thing unpacked. */
void *qd_wire_bytes(qd_wire *wire, const void *bytes, size_t n_bytes);
const qd_store *qd_wire_store(qd_wire *wire, const qd_store *original);
const qd_span *qd_wire_span(qd_wire *wire, const qd_span *original);
qd_operands qd_wire_operands(qd_wire *wire, qd_operands original);

#endif
