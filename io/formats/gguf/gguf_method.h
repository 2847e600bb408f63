/* GGUF's record of how its codes were chosen (method.h). */
#ifndef QD_GGUF_METHOD_H
#define QD_GGUF_METHOD_H

#include "model.h"

/* A flag, which llama.cpp ignores. Without it, an imatrix may still have guided the codes. */
#define QD_GGUF_COMPENSATED "quantize.compensated"

bool qd_gguf_has_blocks(const qd_model *model);

#endif
