#include "megatron_runtime.h"

#include "hf_config.h"
#include "megatron_names.h"

/* A Hugging Face folder with such names has code of its own that loads them. */
static bool is_in_dialect(const qd_model *model) {
    bool is_served = qd_starts_with(model->source_format, "hf") && qd_model_find_file(model, QD_HF_CONFIG);
    return !is_served && qd_has_megatron_names(model);
}

const qd_runtime qd_runtime_megatron = {
    .is_in_dialect = is_in_dialect,
    .lift = qd_megatron_lift,
    .is_trainer = true,
};
