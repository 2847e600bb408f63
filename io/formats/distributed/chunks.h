/* How the sinks cut a tensor. A loading rank reads each chunk that it needs any part of, and Megatron does so
 * once for every layer, so a stack of layers must not be one chunk. */
#ifndef QD_CHUNKS_H
#define QD_CHUNKS_H

#include "model.h"

/* Gives the tensor's array at least one piece. The caller places each. */
qd_status qd_cut_into_chunks(qd_model *model, qd_tensor *tensor);

#endif
