/* How sentence-transformers makes one vector of a text's hidden states. */
#ifndef QD_GGUF_POOLING_H
#define QD_GGUF_POOLING_H

#include "json_text.h"
#include "model.h"

/* The values are those of GGUF's pooling_type. */
typedef enum { QD_POOLING_NONE, QD_POOLING_MEAN, QD_POOLING_CLS, QD_POOLING_LAST } qd_pooling;

/* Refuses the modules and poolings that llama.cpp would not apply. */
qd_status qd_read_pooling(const qd_model *model, const json_object *config, qd_pooling *pooling);

#endif
