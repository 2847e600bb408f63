/* Megatron Core as a runtime. Messages give the cause; callers add the path. */
#ifndef QD_MEGATRON_RUNTIME_H
#define QD_MEGATRON_RUNTIME_H

#include "runtime.h"

qd_status qd_megatron_lift(qd_model *model, const qd_model *like);

#endif
