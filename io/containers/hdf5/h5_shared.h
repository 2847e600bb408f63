/* An HDF5 output that all ranks hold open through MPI-IO. Each writes its own hyperslabs independently.
 *
 * No weights are read this way, because OMPIO reports a failed read as a short one, which HDF5 fills with
 * zeros. HDF5 does check a write's length, and the signature and checksum of all metadata that qdist lays
 * out.
 */
#ifndef QD_H5_SHARED_H
#define QD_H5_SHARED_H

#include "model.h"

#include <mpi.h>
#include <stdint.h>

typedef struct qd_h5_shared qd_h5_shared;

/* Local. The descriptor must outlive *file, which the caller frees with free. */
qd_status qd_h5_shared_new(qd_h5_shared **file, int fd);

/* These two are collective. */
qd_status qd_h5_shared_open(qd_h5_shared *file, MPI_Comm comm, MPI_Info hints);
qd_status qd_h5_shared_close(qd_h5_shared *file);

/* Local. The range is of the file, and lies within the dataset of that address. */
qd_status qd_h5_shared_write(qd_h5_shared *file, uint64_t dataset, uint64_t offset_bytes, uint64_t n_bytes,
                             const void *bytes);

#endif
