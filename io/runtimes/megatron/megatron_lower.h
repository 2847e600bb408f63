/* From a Hugging Face model to Megatron's tensors. Messages give the cause; callers add the path. */
#ifndef QD_MEGATRON_LOWER_H
#define QD_MEGATRON_LOWER_H

#include "choice.h"

/* Whether it has the config and the names of a Hugging Face model whose family Megatron has. */
bool qd_megatron_can_lower(const qd_model *model);

/* Gives the whole model the names that it has in Megatron's memory, with Transformer Engine's norms, and with
 * no padding. What Megatron does without is dropped. A tensor that it has no place for keeps its name, and is
 * the only kind whose identity is not known. */
qd_status qd_megatron_lower_whole(qd_model *model);

/* Refuses to keep such a tensor, or to leave out any other. */
qd_status qd_megatron_check_choices(const qd_proposal *proposal);

#endif
