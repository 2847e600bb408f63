/* The sampling that llama.cpp's programs start from. */
#ifndef QD_GGUF_SAMPLING_H
#define QD_GGUF_SAMPLING_H

#include "json_text.h"
#include "model.h"

/* Appends general.sampling.* from generation_config.json, or from `config` if there is no such file. */
qd_status qd_describe_sampling(const qd_model *model, const json_object *config, uint64_t context,
                               qd_text *entries);

#endif
