#include "pairing.h"

#include "hf_adapter.h"
#include "hf_config.h"
#include "imatrix.h"
#include "prequantized.h"
#include "rename.h"
#include "scale_tensors.h"

#include <string.h>

static qd_status choose_format(const qd_model *source, bool wants_shards, const qd_format **format) {
    if (!*format) *format = qd_format_named(source->source_format);
    if (!*format || !(*format)->lay_out)
        return qd_fail_usage(
            "%s: it came from the %s format, which this qdist does not write; choose one with --to",
            source->path, source->source_format);
    if (wants_shards && !(*format)->is_sharded)
        return qd_fail_usage("--shard-size does not apply to the %s format; drop it, or use --to hf",
                             (*format)->name);
    return QD_OK;
}

static qd_status check_format_options(const qd_format *format, const qd_format_options *options) {
    if (options->activations && !format->takes_activations)
        return qd_fail_usage("--activations is for compressed-tensors; add --to hf and --scheme %s",
                             options->activations);
    if (options->pre_tokenizer && !format->takes_pre_tokenizer)
        return qd_fail_usage("--pre-tokenizer does not apply to the %s format; drop it", format->name);
    if (options->keeps_shapes && !format->pads)
        return qd_fail_usage("--no-pad does not apply to the %s format; drop it", format->name);
    return QD_OK;
}

qd_status qd_pair_with_sink(qd_model *source, const qd_recipe *recipe, bool wants_shards,
                            const qd_format **format) {
    QD_TRY(choose_format(source, wants_shards, format));
    if (qd_recipe_converts(recipe) || (*format)->adapt) {
        QD_TRY(qd_source_join_parts(source));
        QD_TRY(qd_require_scales(source));
    }
    if (qd_recipe_may_round(recipe))
        QD_TRY_IN(qd_refuse_codes_in_floats(source, recipe->float_scheme || recipe->rules.count), "%s",
                  source->path);
    const qd_format *variant = (*format)->find_variant ? (*format)->find_variant(source, recipe) : NULL;
    if (variant) *format = variant;
    QD_TRY(check_format_options(*format, &recipe->format_options));
    QD_TRY_IN(qd_check_adapter(source, recipe, *format), "%s", source->path);
    if ((*format)->adapts_new_names && strcmp(source->source_format, (*format)->name) != 0)
        QD_TRY(qd_rename_source(recipe, source));
    if ((*format)->adapt)
        QD_TRY_IN((*format)->adapt(source, &recipe->format_options), "%s",
                  source->path ? source->path : "the model");
    /* A runtime with rules of its own takes values, never bare codes. */
    QD_TRY_IN(qd_unpack_fp8(source, (*format)->amend ? NULL : recipe), "%s", source->path);
    /* Splitting experts may have parted a weight from its scales. */
    if ((*format)->adapt) QD_TRY(qd_require_scales(source));
    return recipe->imatrix ? qd_read_imatrix(source, recipe->imatrix) : QD_OK;
}

qd_holds qd_holds_of(const qd_format *format) {
    return (qd_holds){.format = format->name,
                      .any_scheme = format->holds_any_scheme,
                      .tied_names = format->holds_tied_names,
                      .checksums = format->holds_checksums,
                      .crcs = format->needs_crcs,
                      .refuses_nan = format->refuses_nan,
                      .schemes = format->holds_schemes,
                      .amend = format->amend};
}

/* The config would have loaders look for scales that are gone. */
static qd_status revise_quantization(qd_plan *plan) {
    if (!plan->n_scales_applied) return QD_OK;
    QD_TRY(qd_refuse_packed_tensors(&plan->target));
    bool had_config = false;
    QD_TRY(qd_set_quantization_config(&plan->target, NULL, &had_config));
    if (!had_config) return QD_OK;
    if (plan->n_scales_kept)
        return qd_fail_usage("only %zu of its %zu FP8 weights would be decoded, and " QD_HF_CONFIG
                             " cannot describe such a mix; give the others a scheme too, such as bf16",
                             plan->n_scales_applied, plan->n_scales_applied + plan->n_scales_kept);
    return qd_model_note(&plan->target,
                         "the FP8 scales are applied, so config.json loses its quantization_config");
}

/* The float type of most values. For codes it is the type that they decode to. */
static qd_dtype find_main_dtype(const qd_model *model) {
    uint64_t n_elements[QD_N_DTYPES] = {0};
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        bool is_cast = t->n_parts == 1 && qd_dtype_is_wide_float(t->parts->dtype);
        if (t->tied_to == QD_UNTIED)
            n_elements[is_cast ? t->parts->dtype : t->dtype] += qd_tensor_elements(t);
    }
    qd_dtype most = QD_F16;
    for (qd_dtype dtype = QD_F16; qd_dtype_is_wide_float(dtype); dtype++)
        if (n_elements[dtype] > n_elements[most]) most = dtype;
    return most;
}

static bool has_cast(const qd_plan *plan, qd_dtype dtype) {
    for (const qd_task *task = plan->tasks.items; task < plan->tasks.items + plan->tasks.count; task++)
        if (task->target && task->target->parts->dtype == dtype && task->source->dtype != dtype) return true;
    return false;
}

qd_status qd_revise_side_files(qd_plan *plan, const qd_format *format) {
    if (!format->holds_side_files) return QD_OK;
    QD_TRY(revise_quantization(plan));
    /* An archive is restored to its source's types. */
    if (format->holds_any_scheme) return QD_OK;
    qd_dtype dtype = find_main_dtype(&plan->target);
    return has_cast(plan, dtype) ? qd_set_config_dtype(&plan->target, dtype) : QD_OK;
}
