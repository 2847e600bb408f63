/* Writing Megatron's and NeMo's distributed checkpoints from a Hugging Face model. */
#ifndef QD_MEGATRON_WRITE_H
#define QD_MEGATRON_WRITE_H

#include "format.h"

extern const qd_format qd_format_megatron, qd_format_nemo, qd_format_nemo_folder;

/* For `verify`: whether the copy was lowered from the original, and not copied under the same names. */
qd_status qd_megatron_was_lowered(const qd_model *copy, const qd_model *original, bool *was_lowered);

#endif
