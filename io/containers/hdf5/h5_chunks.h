#ifndef QD_H5_CHUNKS_H
#define QD_H5_CHUNKS_H

#include "h5.h"

/* HDF5 believes a header's chunk shape, and reads past the end of a chunk that holds less. This fails unless
 * the dataset's first stored chunk has `chunk_bytes`. It passes filters whose sizes it cannot know. */
qd_status qd_h5_check_chunk_size(hid_t dataset, uint64_t chunk_bytes);

#endif
