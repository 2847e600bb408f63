/* Making an original fit the copy that `verify` compares with it. */
#include "catalog.h"

#include "adapters.h"
#include "gguf.h"
#include "hf_config.h"
#include "json_text.h"
#include "megatron_write.h"
#include "method.h"
#include "prequantized.h"
#include "rename.h"
#include "tie.h"

#include <string.h>

static qd_status read_texts(const json_object *object, const char *key, qd_arena *arena, qd_globs *texts) {
    json_object *list = qd_json_get(object, key, json_type_array);
    for (size_t i = 0; i < qd_json_length(list); i++) {
        const char *text = qd_json_as_string(json_object_array_get_idx(list, i));
        if (!text) continue;
        QD_NEED(text = qd_arena_string(arena, text));
        QD_APPEND(*texts, text);
    }
    return QD_OK;
}

/* Adds the globs and renames that the copy records, if it does, to an empty recipe. */
static qd_status read_recorded_filter(const qd_model *copy, qd_recipe *recipe) {
    if (!copy->recipe_json) return QD_OK;
    json_object *object;
    QD_TRY_IN(qd_json_parse(copy->recipe_json, strlen(copy->recipe_json), &object), "%s", copy->path);
    qd_status status = read_texts(object, "include", &recipe->arena, &recipe->includes);
    if (status == QD_OK) status = read_texts(object, "exclude", &recipe->arena, &recipe->excludes);
    if (status == QD_OK) status = read_texts(object, "rename", &recipe->arena, &recipe->renames);
    json_object_put(object);
    return status;
}

typedef struct {
    qd_names names;
    bool has_bare_codes;
    const qd_recipe *filter;
} copy_summary;

static bool has_factors_apart(const copy_summary *copy, const qd_tensor *held) {
    const qd_unpacker lookup = {.names = copy->names};
    return qd_same_spec(held->scheme, &qd_spec_nvfp4) &&
           qd_find_part(&lookup, held->name, ".weight", ".scale");
}

/* What the copy holds packed as it was is compared as those tensors. */
static qd_wish ask_copy(const void *context, const qd_tensor *weight) {
    const copy_summary *copy = context;
    const qd_tensor *held = qd_names_find(&copy->names, weight->name);
    if (!held && copy->has_bare_codes) return QD_LEAVE_PACKED;
    if (held && (!qd_dtype_is_wide_float(held->dtype) || has_factors_apart(copy, held)))
        return QD_LEAVE_PACKED;
    return qd_recipe_keeps(copy->filter, weight) ? QD_JOIN : QD_JOIN_IF_SOUND;
}

/* The copy's tensors under the names that they had before the filter renamed them. Whether the renames apply
 * at all is for the comparison to say. */
static qd_status undo_renames(const qd_model *original, const qd_recipe *filter, const qd_names *copy,
                              qd_model *held) {
    for (size_t i = 0; i < original->tensors.count; i++) QD_APPEND(held->tensors, original->tensors.items[i]);
    unsigned long n_failures = qd_count_system_failures();
    bool is_renamed = qd_rename_source(filter, held) == QD_OK;
    size_t n_held = 0;
    for (size_t i = 0; i < original->tensors.count; i++) {
        const char *name = original->tensors.items[i].name;
        const qd_tensor *found = qd_names_find(copy, is_renamed ? held->tensors.items[i].name : name);
        if (!found) continue;
        held->tensors.items[n_held] = *found;
        held->tensors.items[n_held++].name = name;
    }
    held->tensors.count = n_held;
    return qd_unless_system_failed(n_failures, QD_OK);
}

static qd_status unpack_both(qd_model *copy, qd_model *original, const qd_recipe *filter) {
    if (!copy->format_version)
        QD_TRY(
            qd_source_unpack(copy, (qd_wishes){.all = qd_is_from_gguf(copy) ? QD_JOIN : QD_JOIN_IF_WHOLE}));
    copy_summary summary = {.has_bare_codes = qd_has_bare_codes(copy), .filter = filter};
    qd_wishes wishes = {
        .all = summary.has_bare_codes ? QD_LEAVE_PACKED : QD_JOIN, .ask = ask_copy, .context = &summary};
    qd_status status = qd_names_index(copy, &summary.names);
    qd_model held = {0};
    if (status == QD_OK && summary.has_bare_codes && filter->renames.count) {
        status = undo_renames(original, filter, &summary.names, &held);
        qd_names_free(&summary.names);
        if (status == QD_OK) status = qd_names_index(&held, &summary.names);
    }
    if (status == QD_OK) status = qd_source_unpack(original, wishes);
    qd_model_free(&held);
    qd_names_free(&summary.names);
    return status;
}

/* Gives both the same order and kind of tensors. */
static qd_status align(qd_model *copy, qd_model *original, const qd_format *format, const qd_recipe *recipe) {
    QD_TRY(unpack_both(copy, original, recipe));
    const qd_runtime *runtime = qd_runtime_of(format);
    QD_TRY(qd_rename_for_lowering(original, recipe, runtime, copy->format));
    if (runtime->align) QD_TRY_IN(runtime->align(copy, original), "%s", copy->path);
    return QD_OK;
}

static qd_status plan_against(qd_model *copy, qd_model *original, const qd_verification *verification,
                              uint64_t memory_bytes, qd_plan *plan) {
    const qd_recipe *given = verification->recipe;
    bool was_lowered, carries_adapter;
    QD_TRY(qd_check_carried_adapter(copy, original, &carries_adapter));
    QD_TRY(qd_megatron_was_lowered(copy, original, &was_lowered));
    const qd_format *format = was_lowered ? &qd_format_megatron : qd_format_named(copy->format);
    bool was_lifted =
        qd_model_find_file(copy, QD_HF_CONFIG) || format == &qd_format_gguf || verification->options->like;
    qd_recipe recorded = {0};
    bool is_given = given->includes.count || given->excludes.count || given->renames.count;
    qd_filter filter = {.recipe = is_given ? given : &recorded, .is_recorded = !is_given};
    qd_status status = is_given ? QD_OK : read_recorded_filter(copy, &recorded);
    qd_source_options options = *verification->options;
    options.merges_adapter_beside = !carries_adapter;
    if (status == QD_OK && verification->average.n_paths)
        status = qd_source_average(original, &verification->average, was_lifted ? format : NULL, &options,
                                   filter.recipe);
    bool is_split = false;
    if (status == QD_OK) status = qd_split_like(copy, original, &options, filter.recipe, &is_split);
    if (status == QD_OK && !is_split)
        status = qd_source_lift(original, was_lifted ? format : NULL, &options, filter.recipe);
    /* An adapter, or an average with another dialect, takes even Megatron's original out of its names. */
    if (status == QD_OK && !is_split && !was_lowered)
        status = qd_megatron_was_lowered(copy, original, &was_lowered);
    if (status == QD_OK && !is_split)
        status = align(copy, original, was_lowered ? &qd_format_megatron : format, filter.recipe);
    if (status == QD_OK) status = qd_ties_head(original, &filter.ties_head);
    if (status == QD_OK) status = qd_plan_comparison(plan, copy, original, filter, memory_bytes);
    qd_recipe_free(&recorded);
    return status;
}

static bool has_moved_codes(const qd_task *task) {
    qd_codec from, to;
    if (qd_tensor_codec(task->target, &from) != QD_OK || qd_tensor_codec(task->source, &to) != QD_OK)
        return false;
    return qd_same_spec(&from.spec, &to.spec) || qd_repack_between(&from, &to);
}

/* Workers judge tiles, and know only their tensors. Codes that the original has already get no margin for
 * compensation. */
static void spread_method(const qd_plan *plan, qd_model *copy, qd_method method) {
    static const qd_importance some_importance = {0};
    for (const qd_task *task = plan->tasks.items; task < plan->tasks.items + plan->tasks.count; task++) {
        if (!task->judges) continue;
        qd_tensor *stored = &copy->tensors.items[task->source - copy->tensors.items];
        stored->importance = method & QD_GUIDED ? &some_importance : NULL;
        stored->is_compensated = method == QD_COMPENSATED && !has_moved_codes(task);
    }
}

static bool was_only_rounded(const qd_format *format, qd_method method) {
    return method != QD_COMPENSATED && (qd_runtime_of(format)->only_rounds || !(method & QD_FOREIGN));
}

static qd_status pair(const qd_verification *verification, uint64_t memory_bytes, qd_model *copy,
                      qd_model *original, qd_provenance *provenance, qd_plan *plan) {
    QD_TRY(qd_source_open(verification->copy, copy));
    const qd_format *format = qd_format_named(copy->format);
    qd_method method = qd_method_of(copy);
    *provenance = (qd_provenance){.format = format, .was_only_rounded = was_only_rounded(format, method)};
    if (!verification->original) {
        if (qd_require_archive(copy) != QD_OK)
            return qd_fail("%s. It has no checksums, so verify needs --against", qd_message());
        return qd_plan_comparison(plan, copy, NULL, (qd_filter){0}, memory_bytes);
    }
    QD_TRY(qd_source_open(verification->original, original));
    QD_TRY(qd_source_interpret(original, verification->options));
    QD_TRY(plan_against(copy, original, verification, memory_bytes, plan));
    spread_method(plan, copy, method);
    return QD_OK;
}

qd_status qd_pair_with_original(const qd_verification *verification, uint64_t memory_bytes, qd_model *copy,
                                qd_model *original, qd_provenance *provenance, qd_plan *plan) {
    return qd_unless_stopped(pair(verification, memory_bytes, copy, original, provenance, plan));
}
