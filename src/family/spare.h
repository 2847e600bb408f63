/* The tensors of a checkpoint that its language model does without. */
#ifndef QD_SPARE_H
#define QD_SPARE_H

#include "settings.h"

typedef enum { QD_NOT_SPARE, QD_IN_TOWER, QD_IN_PREDICTION_LAYER, QD_UNUSED } qd_spare_kind;

/* For one that lifting has not made known. */
qd_spare_kind qd_spare_kind_of(const qd_settings *settings, const qd_tensor *tensor);

#endif
