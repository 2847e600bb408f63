#include "megatron_runtime.h"

#include "megatron_names.h"

const qd_runtime qd_runtime_megatron = {
    .is_in_dialect = qd_has_megatron_names,
    .lift = qd_megatron_lift,
    .is_trainer = true,
};
