/* Checkpoints that hold only a share of a model, as the ranks of a parallel job save them. */
#ifndef QD_PARTIAL_H
#define QD_PARTIAL_H

#include "model.h"

/* For a sink whose runtime takes what it finds for a whole model. `model` is what would be written. */
qd_status qd_refuse_partial(qd_model *model, const qd_model *source);

#endif
