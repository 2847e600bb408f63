/* Sources that are quantized already, in ways that qdist does not decode. They may be copied, but their codes
 * must never pass for values. */
#ifndef QD_PREQUANTIZED_H
#define QD_PREQUANTIZED_H

#include "model.h"

struct json_object;

/* Whether some tensors are the bare codes or scales of quantized weights. */
bool qd_has_bare_codes(const qd_model *model);

/* For an output that loses the source's quantization_config. Fails unless the tensors are values, or FP8
 * weights whose scales a plan applies. */
qd_status qd_refuse_packed_tensors(const qd_model *model);

/* The part of that which a quantization_config tells. It may be NULL. */
qd_status qd_check_quantization_method(struct json_object *quantization);

/* For a recipe that rounds matrices, and perhaps vectors. Fails if some hold codes under a float type. */
qd_status qd_refuse_codes_in_floats(const qd_model *model, bool casts_vectors);

#endif
