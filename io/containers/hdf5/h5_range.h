/* An HDF5 file driver that reads a range of an open file, such as a member of a zip. It ignores names, so no
 * other file can be reached through it. */
#ifndef QD_H5_RANGE_H
#define QD_H5_RANGE_H

#include "h5.h"

typedef struct {
    int fd;
    uint64_t offset_bytes, size_bytes;
} qd_h5_range;

/* Serial and read-only, and only for the child process. The descriptor must outlive the scope. */
hid_t qd_h5_open_range(qd_h5_scope *scope, qd_h5_range range);

/* Likewise for all of a file. */
hid_t qd_h5_open_whole(qd_h5_scope *scope, int fd);

#endif
