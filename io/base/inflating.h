/* How a reader gets the bytes of a deflate store. io/inflate does that work, and also makes all such stores.
 * The functions are weak, so that a program without them, as libqdist is, links neither that folder nor
 * ISA-L. */
#ifndef QD_INFLATING_H
#define QD_INFLATING_H

#include "reader.h"

/* A place from which a gzip file can be inflated. */
typedef struct {
    uint64_t compressed_bytes, offset_bytes; /* that come before it */
    size_t n_state_bytes;                    /* 0 if it is not set */
    void *state;                             /* ISA-L's */
} qd_access_point;

/* Some of a gzip file's content, kept in memory. */
typedef struct {
    uint64_t offset_bytes, size_bytes;
    const char *bytes;
} qd_excerpt;

/* Both lists are in the order of their offsets. Only the rank that made the index has more than the points.
 */
typedef struct qd_gzip_index {
    const qd_access_point *points;
    const qd_excerpt *excerpts; /* which do not overlap */
    size_t n_excerpts;
    qd_access_point *bookmark; /* where the last side file ended, since the next often starts there */
} qd_gzip_index;

/* The streams that one reader has open. They start as NULL. */
typedef struct qd_streams qd_streams;

#define QD_OPTIONAL __attribute__((weak, visibility("hidden")))

QD_OPTIONAL qd_status qd_streams_read(qd_streams **streams, qd_reader *reader, qd_range range, void *bytes);

/* Moves the store's bookmark to where the last read of it ended. */
QD_OPTIONAL void qd_streams_bookmark(const qd_streams *streams, const qd_store *store);

QD_OPTIONAL void qd_streams_free(qd_streams *streams);

#endif
