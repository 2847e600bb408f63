#include "megatron_runtime.h"

#include "hf_config.h"
#include "layout_mark.h"
#include "megatron_names.h"
#include "megatron_write.h"
#include "nemo.h"

/* A Hugging Face folder with such names has code of its own that loads them. */
static bool is_in_dialect(const qd_model *model) {
    bool is_served = qd_starts_with(model->source_format, "hf") && qd_model_find_file(model, QD_HF_CONFIG);
    return !is_served && qd_has_megatron_names(model);
}

/* Megatron's folders are read as NeMo's, but lack its config. */
static const qd_format *find_own_sink(const qd_model *model, const qd_format *read_as) {
    bool is_megatrons = qd_has_megatron_names(model) && !qd_model_find_file(model, QD_NEMO_CONFIG);
    return is_megatrons && read_as == &qd_format_nemo_folder ? &qd_format_megatron : NULL;
}

const qd_runtime qd_runtime_megatron = {
    .is_in_dialect = is_in_dialect,
    .lift = qd_megatron_lift,
    .keep_readable = qd_megatron_mark_layout,
    .find_own_sink = find_own_sink,
    .is_trainer = true,
};
