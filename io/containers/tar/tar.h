/* Uncompressed POSIX tar: listing members in place, and headers for members whose data comes later. */
#ifndef QD_TAR_H
#define QD_TAR_H

#include "reader.h"

enum { QD_TAR_BLOCK_BYTES = 512, QD_TAR_END_BYTES = 2 * QD_TAR_BLOCK_BYTES };

typedef struct {
    const char *name;
    uint64_t offset_bytes, size_bytes;
} qd_member;

typedef QD_LIST(qd_member) qd_members;

bool qd_is_tar(const unsigned char *head, size_t n_bytes);

/* Appends the regular files, with their names in `arena` and offsets from the range's start. A hard link is
 * listed with its target's data. After a failure, those before it are listed. It heeds a request to stop. */
qd_status qd_tar_list(qd_reader *reader, qd_range range, qd_arena *arena, qd_members *members);

/* The same, but a sparse member whose only hole is at its end is listed too, with the size of its data. */
qd_status qd_tar_list_sparse(qd_reader *reader, qd_range range, qd_arena *arena, qd_members *members);

/* A tar that can only be read from start to end. */
typedef struct {
    qd_status (*next)(void *context, const void **bytes, size_t *n_bytes); /* none at the end */
    qd_status (*meet)(void *context, const qd_member *member);             /* before its data is passed */
    void *context;
} qd_tar_stream;

/* Like qd_tar_list. It does not read past the end mark. */
qd_status qd_tar_list_stream(qd_tar_stream stream, qd_arena *arena, qd_members *members);

/* Appends a file's header, or a folder's if the name ends in a slash, with a pax header before it if the name
 * or size needs one. If `padded_bytes` is not 0, a pax comment brings the two to exactly that size. No time
 * or owner is recorded. */
void qd_tar_add_header(qd_text *out, const char *name, uint64_t size_bytes, size_t padded_bytes);

/* Likewise for a file with a short name, to which extracting adds a hole, up to `extracted_bytes`. */
void qd_tar_add_sparse_header(qd_text *out, const char *name, uint64_t size_bytes, uint64_t extracted_bytes,
                              size_t padded_bytes);

#endif
