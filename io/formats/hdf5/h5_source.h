#ifndef QD_H5_SOURCE_H
#define QD_H5_SOURCE_H

#include "model.h"

/* Adds each numeric dataset as a tensor, and the rest of the file as its skeleton. */
qd_status qd_h5_source_open(const char *path, qd_model *model);

/* Likewise for an HDF5 file that is part of another. Its datasets must be
 * contiguous, and become boxes of `content` under `crc`, which may be NULL. Messages give the cause alone. */
qd_status qd_h5_source_open_range(qd_model *model, qd_range content, qd_crc *crc);

#endif
