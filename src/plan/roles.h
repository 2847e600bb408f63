/* What a tensor is for, guessed from its name, type and shape. */
#ifndef QD_ROLES_H
#define QD_ROLES_H

#include "stored.h"

bool qd_is_optimizer_state(const char *name);

/* NULL for a weight matrix. */
const char *qd_reason_to_spare(const qd_tensor *tensor);

/* Whether the model stores its projections as GPT-2's Conv1D does: inputs by outputs. */
bool qd_uses_conv1d(const qd_model *model);

/* The tensor as a matrix, with what its role says about scales. */
qd_matrix qd_matrix_of(const qd_tensor *tensor, bool uses_conv1d);

#endif
