/* An HDF5 file driver that reads a range of a store, such as a member of a zip. */
#ifndef QD_H5_RANGE_H
#define QD_H5_RANGE_H

#include "h5.h"
#include "reader.h"

typedef struct {
    qd_range range;
    qd_reader reader;
} qd_h5_range;

/* Serial and read-only. `file` must outlive the scope. */
hid_t qd_h5_open_range(qd_h5_scope *scope, qd_h5_range *file);

#endif
