/* Splitting a source's fused experts, for a runtime that takes them one by one. See fused.h. */
#ifndef QD_EXPERTS_H
#define QD_EXPERTS_H

#include "model.h"

/* Replaces each X.experts.gate_up_proj and X.experts.down_proj with
 * X.experts.N.gate_proj.weight and so on, or with the family's own names. Those stored as inputs by outputs
 * stay as they are. */
qd_status qd_split_fused_experts(qd_model *model);

/* The same for those stored as inputs by outputs, as Llama 4 has them. */
qd_status qd_split_transposed_experts(qd_model *model);

#endif
