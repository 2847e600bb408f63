/* DeepSeek's mixture, which GLM, Kimi and Mistral have taken over: a few dense layers, and then layers with
 * shared experts and with routed ones, which are chosen from the best groups. */
#ifndef QD_GROUPED_EXPERTS_H
#define QD_GROUPED_EXPERTS_H

#include "formula.h"

/* For a family's values: V3's router. */
#define QD_SIGMOID_ROUTER [QD_HAS_EXPERTS] = true, [QD_HAS_CHOICE_BIAS] = true, [QD_GATING] = QD_SIGMOID

extern const qd_dialect qd_grouped_experts_hf, qd_grouped_experts_gguf;

qd_status qd_derive_grouped_experts(qd_settings *settings);

/* Its last step, which checks the groups alone. */
qd_status qd_derive_groups(qd_settings *settings);

#endif
