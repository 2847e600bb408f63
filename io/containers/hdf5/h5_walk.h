/* The child process's walk through an HDF5 source.
 *
 *   descriptors   the source, and an empty scratch file that becomes its skeleton
 *   request       the source's qd_h5_range
 *   reply         for each tensor a QD_H5_TENSOR, its qd_h5_entry, shape, name and path; for each note a
 *                 QD_H5_NOTE and its text; and last QD_H5_SKELETON, if that is worth keeping */
#ifndef QD_H5_WALK_H
#define QD_H5_WALK_H

#include "h5_child.h"
#include "model.h"

typedef enum { QD_H5_END, QD_H5_TENSOR, QD_H5_NOTE, QD_H5_SKELETON } qd_h5_item;

typedef struct {
    size_t tied_to; /* an earlier entry, which makes the other fields 0; or QD_UNTIED */
    qd_dtype dtype;
    uint32_t n_dims;
    uint64_t n_points;                     /* of the dataset, which are bytes if the dtype is narrower */
    uint64_t offset_bytes, n_stored_bytes; /* if it is in one piece */
    bool is_in_one_piece, is_little_endian;
    qd_chunking chunk;
} qd_h5_entry;

qd_status qd_h5_walk(qd_h5_call *call);

#endif
