/* Megatron Core as a runtime. Messages give the cause; callers add the path. */
#ifndef QD_MEGATRON_RUNTIME_H
#define QD_MEGATRON_RUNTIME_H

#include "runtime.h"

#endif
