/* An HDF5 file that all ranks hold open through MPI-IO. Each reads or writes its own hyperslabs
 * independently. */
#ifndef QD_H5_SHARED_H
#define QD_H5_SHARED_H

#include "model.h"

#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct qd_h5_shared qd_h5_shared;

/* Local. The caller frees *file with free. */
qd_status qd_h5_shared_new(qd_h5_shared **file, uint64_t chunk_cache_bytes);

/* These two are collective. */
qd_status qd_h5_shared_open(qd_h5_shared *file, int fd, bool is_output, MPI_Comm comm, MPI_Info hints);
qd_status qd_h5_shared_close(qd_h5_shared *file);

/* Local. The range is of the dataset's elements in C order. */
qd_status qd_h5_shared_read(qd_h5_shared *file, const qd_array *array, uint64_t offset_bytes,
                            uint64_t n_bytes, void *bytes);
qd_status qd_h5_shared_write(qd_h5_shared *file, const qd_array *array, uint64_t offset_bytes,
                             uint64_t n_bytes, const void *bytes);

#endif
