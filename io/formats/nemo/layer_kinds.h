/* A rank file has the names of the modules in memory, which depend on who implements the layers. */
#ifndef QD_LAYER_KINDS_H
#define QD_LAYER_KINDS_H

#include "model_config.h"
#include "parallel.h"

/* By the settings, or else by the names. */
qd_layer_kind qd_layer_kind_of(const qd_model *model, const qd_model_config *config);

/* QD_ANY_EXPERTS if it has none. */
qd_expert_kind qd_expert_kind_of(const qd_model *model);

/* These rename the tensors of a whole model. */
qd_status qd_respell_norms(qd_model *model, qd_layer_kind kind);
qd_status qd_respell_experts(qd_model *model, qd_expert_kind kind);

#endif
