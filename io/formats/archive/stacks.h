/* An HDF5 object costs a hundred times what the rest of a tensor's metadata does. So an archive of very many
 * tensors shows HDF5 only *stacks*, each of all tensors that have one dtype, shape and scheme, and an index.
 */
#ifndef QD_STACKS_H
#define QD_STACKS_H

#include "h5_layout.h"

/* Above any dense model's count, so that those keep an object for each tensor. */
enum { QD_MAX_UNSTACKED_TENSORS = 4096 };

/* In place of qd_h5_lay_out. A part's dataset is then that of its stack. */
qd_status qd_lay_out_stacks(qd_model *model, qd_output_file *file, qd_h5_layout layout, uint64_t *size_bytes);

#endif
