#include "transformers.h"

#include "hf_adapter.h"
#include "hf_folder.h"
#include "partial.h"
#include "wrappers.h"

#include <string.h>

qd_status qd_check_adapter(const qd_model *source, const qd_recipe *recipe, const qd_format *format,
                           const qd_runtime *runtime) {
    const qd_side_file *adapter = qd_find_adapter(source);
    if (!adapter || format->holds_any_form) return QD_OK;
    qd_hf_name name;
    QD_TRY(qd_hf_original_name(source, &name));
    /* Then that file is only the same adapter in its other form. */
    if (strcmp(name.stem, QD_HF_ADAPTER_STEM) == 0) return QD_OK;
    bool looks_for_it = runtime->applies_adapter != NULL;
    if (looks_for_it && runtime->applies_adapter(recipe)) return QD_OK;
    return qd_fail(
        "transformers applies the adapter beside its weights, %s, and %s%s%s; merge it with PEFT's "
        "merge_and_unload, or, for the weights without it, %smove " QD_HF_ADAPTER_CONFIG " away",
        adapter->name, looks_for_it ? "cannot apply it to a folder quantized like this" : "the ",
        looks_for_it ? "" : format->name, looks_for_it ? "" : " format would drop it",
        source->format_version ? "restore the archive and " : "");
}

qd_status qd_check_loadable(const qd_sink *sink) {
    if (sink->restores_form) return QD_OK;
    const qd_model *source = qd_output_input(sink->output);
    QD_TRY_IN(qd_refuse_partial(sink->model, source), "%s", source->path);
    QD_TRY_IN(qd_refuse_wrappers_in_folder(sink->model), "%s", source->path);
    return QD_OK;
}

static bool applies_adapter(const qd_recipe *recipe) {
    (void)recipe;
    return true;
}

const qd_runtime qd_runtime_transformers = {
    .format = &qd_format_hf,
    .applies_adapter = applies_adapter,
    .configure = qd_check_loadable,
};

const qd_runtime qd_runtime_transformers_bin = {
    .format = &qd_format_hf_bin,
    .applies_adapter = applies_adapter,
    .configure = qd_check_loadable,
};
