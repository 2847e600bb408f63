/* The quantization_config in a Hugging Face config.json. */
#ifndef QD_QUANTIZATION_CONFIG_H
#define QD_QUANTIZATION_CONFIG_H

#include "model.h"

/* Sets the model's scale_block, if it has FP8 tensors and the config gives one. */
qd_status qd_read_scale_block(qd_model *model);

/* Cuts the object out of the config's text, and leaves the rest as it was written. */
qd_status qd_drop_quantization_config(qd_model *model);

#endif
