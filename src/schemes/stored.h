/* Between a model's tensors and their codecs. */
#ifndef QD_STORED_H
#define QD_STORED_H

#include "model.h"
#include "scheme.h"

/* The codec that the tensor is stored with. */
qd_status qd_tensor_codec(const qd_tensor *tensor, qd_codec *codec);

/* Copies the spec only if it has options and the tensor points to another. So a caller that first points the
 * tensor to its neighbour's spec has them share it. */
qd_status qd_tensor_set_spec(qd_tensor *tensor, const qd_spec *spec, qd_arena *arena);

/* Gives the tensor the codec's scheme and new parts, which lie nowhere yet. A part with one element for each
 * value has the tensor's own shape; the others are matrices. */
qd_status qd_tensor_set_codec(qd_tensor *tensor, const qd_codec *codec, qd_arena *arena);

#endif
