/* What the layouts of integer codes share. Failures give the cause alone. */
#ifndef QD_GROUPS_H
#define QD_GROUPS_H

#include "codes.h"
#include "packed.h"

#define QD_DOWNLOAD_AGAIN "the checkpoint is damaged or was edited, so download it again"

/* Fails unless the part is there with this shape and type. QD_F32 admits any float of 16 or 32 bits. */
qd_status qd_require_part(const qd_tensor *part, const char *label, qd_dtype dtype, const uint64_t *shape,
                          size_t n_dims);

/* Reads g_idx, to tell whether it names runs of `group` columns. One that is too long to load does not. If it
 * may be unset, it is then all -1. */
qd_status qd_is_in_order(const qd_tensor *g_idx, uint64_t group, bool may_be_unset, bool *is_in_order);

/* Makes the weight these F32 values, which stand for values of `dtype`. Reports call its scheme `packing`. */
qd_status qd_compute_weight(qd_unpacker *unpacker, const qd_array *values, qd_dtype dtype,
                            const char *packing, qd_tensor *weight);

/* The same for the values of codes in groups, in the type of their scales. */
qd_status qd_decode_groups(qd_unpacker *unpacker, const qd_grouped *grouped, const char *packing,
                           qd_tensor *weight);

/* GPTQ, AWQ and bitsandbytes put a linear module in the place of GPT-2's Conv1D, whose own weight is the
 * transpose. This turns such a weight back, and leaves any other alone. */
qd_status qd_restore_conv1d(qd_unpacker *unpacker, qd_tensor *weight);

/* Takes the bias of the weight of this name, if it is zeros and the model has none. */
qd_status qd_take_idle_bias(qd_unpacker *unpacker, const char *weight);

#endif
