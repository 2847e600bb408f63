/* A conversion's steps, from a path to a plan. `pair`, at the end, lists them. The engine then
 * lays the output out, streams the weights and commits. */
#include "catalog.h"

#include "adapters.h"
#include "gguf.h"
#include "hf_config.h"
#include "imatrix.h"
#include "prequantized.h"
#include "side_file_choice.h"
#include "stop.h"

static qd_status find_format(const qd_conversion *conversion, const qd_model *source,
                             qd_destination *destination) {
    const qd_format *format =
        conversion->format ? conversion->format : qd_format_named(source->source_format);
    *destination = (qd_destination){.format = format, .origins = qd_formats};
    if (!format || !format->lay_out)
        return qd_fail_usage(
            "%s: it came from the %s format, which this qdist does not write; choose one with --to",
            source->path, source->source_format);
    if (conversion->shard_bytes && !format->is_sharded)
        return qd_fail_usage("--shard-size does not apply to the %s format; drop it, or use --to hf",
                             format->name);
    return QD_OK;
}

static qd_status find_runtime(const qd_model *source, const qd_recipe *recipe, qd_destination *destination) {
    const qd_format *format = destination->format;
    const qd_runtime *runtime = destination->runtime = qd_runtime_for(format, source, recipe);
    const qd_format_options *options = &recipe->format_options;
    if (options->activations && !runtime->takes_activations)
        return qd_fail_usage("--activations is for compressed-tensors; add --to hf and --scheme %s",
                             options->activations);
    if (options->is_for_vllm && !runtime->takes_activations)
        return qd_fail_usage(
            "--runtime is for compressed-tensors; add --to hf and --scheme int4, int8, fp8, nvfp4 or mxfp4");
    if ((options->pre_tokenizer || options->entries.count) && !runtime->takes_entries)
        return qd_fail_usage("%s does not apply to the %s format; drop it",
                             options->pre_tokenizer ? "--pre-tokenizer" : "--set", format->name);
    if (options->types_from && !runtime->takes_entries)
        return qd_fail_usage("--types-from is for a GGUF output; drop it, or add --to gguf");
    if (options->keeps_shapes && !runtime->pads)
        return qd_fail_usage("--no-pad does not apply to the %s format; drop it", format->name);
    return QD_OK;
}

/* A weight that gets no scheme stays the tensors that it is. */
static qd_wish ask_recipe(const void *recipe, const qd_tensor *weight) {
    if (!qd_recipe_keeps(recipe, weight)) return QD_JOIN_IF_SOUND;
    return qd_recipe_names_scheme(recipe, weight) ? QD_JOIN : QD_LEAVE_PACKED;
}

static qd_wishes choose_wishes(const qd_model *source, const qd_recipe *recipe, const qd_format *format) {
    qd_wishes by_recipe = {.all = QD_JOIN_IF_WHOLE, .ask = ask_recipe, .context = recipe};
    /* GGUF's blocks stay beside their factors only where they stay blocks. */
    if (qd_is_from_gguf(source)) {
        bool stays =
            format->holds_schemes & QD_BLOCK_SCHEMES || (format->holds_any_scheme && !recipe->decodes);
        return stays ? by_recipe : (qd_wishes){.all = QD_JOIN};
    }
    const qd_runtime *runtime = qd_runtime_for(format, source, recipe);
    if (!qd_recipe_converts(recipe) && !runtime->needs_values) return (qd_wishes){.all = QD_LEAVE_PACKED};
    /* A runtime with rules of its own takes values, never bare codes. */
    return runtime->amend ? (qd_wishes){.all = QD_JOIN} : by_recipe;
}

/* Joins codes with their scales. A plain copy leaves them as the tensors that they are. Which runtime the
 * output is for depends on what this finds. */
static qd_status unpack(qd_model *source, const qd_recipe *recipe, qd_destination *destination) {
    qd_wishes wishes = choose_wishes(source, recipe, destination->format);
    if (wishes.all != QD_LEAVE_PACKED) QD_TRY(qd_source_unpack(source, wishes));
    if (qd_recipe_may_round(recipe))
        QD_TRY_IN(qd_refuse_codes_in_floats(source, recipe->float_scheme || recipe->rules.count), "%s",
                  source->path);
    return find_runtime(source, recipe, destination);
}

/* transformers applies an adapter that lies beside the weights, so an output carries it or has it merged. */
static qd_status keep_adapter_beside(qd_model *source, const qd_recipe *recipe, qd_destination *destination) {
    const qd_runtime *runtime = destination->runtime;
    if (destination->format->holds_any_form || (runtime->applies_adapter && runtime->applies_adapter(recipe)))
        return QD_OK;
    bool is_found;
    QD_TRY(qd_has_adapter_beside(source, &is_found));
    if (!is_found) return QD_OK;
    QD_TRY(qd_source_lift(source, destination->format, &(qd_source_options){.merges_adapter_beside = true},
                          recipe));
    return unpack(source, recipe, destination);
}

/* A runtime with a dialect of its own lifts the source's tensors by their family, and spells them anew. For
 * any other they keep the dialect that they have. */
static qd_status lower(qd_model *source, const qd_recipe *recipe, const qd_destination *destination) {
    const qd_runtime *runtime = destination->runtime;
    QD_TRY(qd_rename_for_lowering(source, recipe, runtime, destination->format->name));
    if (runtime->lower) {
        QD_TRY_IN(runtime->lower(source, &recipe->format_options), "%s",
                  source->path ? source->path : "the model");
        return QD_OK;
    }
    for (const qd_runtime *const *owner = qd_runtimes; *owner; owner++)
        if ((*owner)->keep_readable) QD_TRY((*owner)->keep_readable(source, destination->format));
    return QD_OK;
}

/* This comes after every step that adds tensors to the source, and a plain copy does without it. */
static qd_status identify(qd_model *source, const qd_recipe *recipe, const qd_runtime *runtime) {
    return qd_recipe_needs_identities(recipe) || runtime->amend ? qd_identify_by_config(source) : QD_OK;
}

static qd_status translate(const qd_conversion *conversion, qd_model *source, qd_destination *destination) {
    const qd_recipe *recipe = conversion->recipe;
    /* A restore in the source's own form gives back what was archived. */
    if (conversion->format) QD_TRY(qd_source_lift(source, conversion->format, &conversion->options, recipe));
    QD_TRY(qd_check_stop());
    QD_TRY(unpack(source, recipe, destination));
    QD_TRY(keep_adapter_beside(source, recipe, destination));
    QD_TRY(qd_check_stop());
    return lower(source, recipe, destination);
}

/* Rank folders hold what they are given, so no runtime has anything to add. */
static qd_status split(const qd_conversion *conversion, qd_model *source, qd_destination *destination) {
    QD_TRY(qd_source_split(source, conversion, &destination->format));
    QD_TRY(find_runtime(source, conversion->recipe, destination));
    destination->runtime = &qd_no_demands;
    return QD_OK;
}

static const qd_format *find_own_sink(const qd_model *source, const qd_format *read_as) {
    const qd_format *sink = NULL;
    for (const qd_runtime *const *runtime = qd_runtimes; *runtime && !sink; runtime++)
        if ((*runtime)->find_own_sink) sink = (*runtime)->find_own_sink(source, read_as);
    return sink;
}

/* For rank folders the inputs keep their names if they can, so that the average is resharded as one of them
 * would be. An average that has to leave the first input's dialect is lowered to that again. */
static qd_status average(qd_conversion *conversion, qd_model *source, qd_destination *destination) {
    if (conversion->average.n_paths == 0) return QD_OK;
    const qd_format *target = conversion->parallel ? qd_format_named("nemo-dir") : conversion->format;
    const qd_format *own =
        conversion->average.keeps_format ? find_own_sink(source, conversion->format) : NULL;
    QD_TRY(qd_source_average(source, &conversion->average, target, &conversion->options, conversion->recipe));
    if (own && (conversion->options.adapters.count || !find_own_sink(source, conversion->format)))
        destination->format = conversion->format = own;
    return QD_OK;
}

static qd_status pair(qd_conversion *conversion, uint64_t memory_bytes, qd_model *source,
                      qd_destination *destination, qd_plan *plan) {
    const qd_recipe *recipe = conversion->recipe;
    QD_TRY(conversion->open_source(conversion->context, source));
    QD_TRY(qd_check_stop());
    QD_TRY(find_format(conversion, source, destination));
    QD_TRY(average(conversion, source, destination));
    QD_TRY(conversion->parallel ? split(conversion, source, destination)
                                : translate(conversion, source, destination));
    QD_TRY(qd_check_stop());
    if (recipe->imatrix) QD_TRY(qd_read_imatrix(source, recipe->imatrix, recipe));
    QD_TRY(identify(source, recipe, destination->runtime));
    QD_TRY(qd_check_stop());
    if (recipe->awaits_imatrix) QD_TRY(qd_expect_imatrix(source));
    QD_TRY(qd_choose_side_files(source, conversion, destination));
    return qd_choose_schemes(conversion, memory_bytes, source, destination, NULL, plan);
}

qd_status qd_pair_with_sink(const qd_conversion *conversion, uint64_t memory_bytes, qd_model *source,
                            qd_destination *destination, qd_plan *plan) {
    qd_conversion remaining = *conversion;
    return qd_unless_stopped(pair(&remaining, memory_bytes, source, destination, plan));
}
