#include "megatron_runtime.h"

const qd_runtime qd_runtime_megatron = {
    .is_trainer = true,
};
