/* Reading an input's datasets whose bytes only HDF5 can find or decode, such as chunked ones. */
#ifndef QD_H5_READ_H
#define QD_H5_READ_H

#include "model.h"

typedef struct {
    uint64_t offset_bytes, n_bytes; /* of the dataset's elements in C order */
    uint64_t n_ahead_bytes; /* how much to fetch at once and keep for the next reads, if that is more */
    uint64_t chunk_cache_bytes;
} qd_h5_reading;

/* `fd` is of the array's store. Messages give the cause alone. */
qd_status qd_h5_read(int fd, const qd_array *array, qd_h5_reading reading, void *bytes);

#endif
