/* The many spellings of a Megatron checkpoint, and the one that its dialect reads. Messages give the cause.
 */
#ifndef QD_MEGATRON_NAMES_H
#define QD_MEGATRON_NAMES_H

#include "model.h"

/* Whether it has Megatron Core's layers, under any prefix. */
bool qd_has_megatron_names(const qd_model *model);

/* Drops the trainer's state, takes the prefix off the model's names, and gives each layer tensors of its own.
 * An expert is `local_experts.<j>`, but those that were stacked stay so unless `parts_experts`. The ranks
 * must have been merged. */
qd_status qd_normalize_megatron_names(qd_model *model, bool parts_experts);

/* Gives a tensor this name. Globs still match the one that it had in the checkpoint. */
QD_PRINTF(3) qd_status qd_respell(qd_model *model, qd_tensor *tensor, const char *format, ...);

#endif
