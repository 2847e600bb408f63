#include "pairing.h"

#include "hf_config.h"
#include "imatrix.h"
#include "scale_tensors.h"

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
    const qd_format *variant = (*format)->find_variant ? (*format)->find_variant(source, recipe) : NULL;
    if (variant) *format = variant;
    QD_TRY(check_format_options(*format, &recipe->format_options));
    if ((*format)->adapt)
        QD_TRY_IN((*format)->adapt(source, &recipe->format_options), "%s",
                  source->path ? source->path : "the model");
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

qd_status qd_revise_side_files(qd_plan *plan) {
    bool had_config = false;
    if (plan->n_scales_applied && !plan->n_scales_kept)
        QD_TRY(qd_set_quantization_config(&plan->target, NULL, &had_config));
    if (!had_config) return QD_OK;
    return qd_model_note(&plan->target,
                         "the FP8 scales are applied, so config.json loses its quantization_config");
}

qd_status qd_pair_with_original(qd_model *copy, qd_model *original) {
    /* An archive of packed tensors as they were is compared with those. */
    if (!copy->format_version) QD_TRY(qd_source_join_parts(copy));
    if (!qd_has_bare_codes(copy)) QD_TRY(qd_source_join_parts(original));
    const qd_format *format = qd_format_named(copy->format);
    if (format->align) QD_TRY_IN(format->align(copy, original), "%s", copy->path);
    return QD_OK;
}
