/* A tensor that is really metadata, read by rank 0 alone. */
#ifndef QD_SMALL_TENSOR_H
#define QD_SMALL_TENSOR_H

#include "model.h"
#include "text.h"

/* Appends the bytes of a tensor of scheme `none` and at most 1 MiB, and checks its checksum or CRC. */
qd_status qd_load_small_tensor(const qd_tensor *tensor, qd_text *bytes);

#endif
