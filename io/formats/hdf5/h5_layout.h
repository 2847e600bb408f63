/* Creating an HDF5 file whose datasets all have their final place and no data yet. */
#ifndef QD_H5_LAYOUT_H
#define QD_H5_LAYOUT_H

#include "output.h"

typedef struct {
    uint64_t user_block_bytes;
    bool describes_schemes;       /* every tensor gets the attributes scheme, dtype and shape */
    const qd_side_file *skeleton; /* to rebuild around the tensors, or NULL */
    uint64_t stripe_bytes;        /* on whose boundaries large datasets start, or 0 */
} qd_h5_layout;

/* Gives each part its dataset's address and its offset. A tensor of several parts is a group of datasets. */
qd_status qd_h5_lay_out(qd_model *model, qd_output_file *file, qd_h5_layout layout, uint64_t *size_bytes);

#endif
