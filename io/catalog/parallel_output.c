/* --parallel. A trainer's checkpoint that goes back to the same trainer keeps its names and settings, and is
 * only cut anew. Any other source becomes a Hugging Face model first. */
#include "catalog.h"

#include "nemo.h"
#include "rank_folders.h"
#include "rename.h"

#include <string.h>

typedef enum { FOR_ITS_TRAINER, FOR_MEGATRON, FOR_NEMO } trainer;

static bool is_trainers_format(const qd_model *model) {
    const qd_format *format = qd_format_named(model->source_format);
    return format && format->origin == QD_FROM_PARALLEL_RANKS;
}

static qd_status split(qd_model *model, qd_parallel parallel, trainer target,
                       const qd_source_options *options, const qd_recipe *recipe) {
    qd_py *state;
    QD_TRY_IN(qd_megatron_saved_state(model, &state), "%s", model->path);
    bool has_yaml = qd_model_find_file(model, QD_NEMO_CONFIG) != NULL;
    bool is_for_nemo = target == FOR_NEMO || (target == FOR_ITS_TRAINER && !state);
    bool is_direct = !options->like && options->adapters.count == 0 && is_trainers_format(model) &&
                     (is_for_nemo ? has_yaml && !state : state != NULL);
    qd_source_options merging = *options;
    merging.merges_adapter_beside = true;
    if (!is_direct) QD_TRY(qd_source_lift(model, qd_format_named("hf"), &merging, recipe));
    QD_TRY(qd_source_unpack(model, (qd_wishes){.all = QD_JOIN}));
    QD_TRY(qd_rename_source(recipe, model));
    QD_TRY_IN(is_direct ? qd_megatron_reshard(model, recipe, parallel, state)
                        : qd_megatron_lower_to_ranks(model, recipe, parallel, is_for_nemo),
              "%s", model->path);
    return QD_OK;
}

qd_status qd_source_split(qd_model *model, const qd_conversion *conversion, const qd_format **format) {
    const qd_format *folder = qd_format_named("nemo-dir");
    trainer target = *format == folder                    ? FOR_ITS_TRAINER
                     : *format == qd_format_named("nemo") ? FOR_NEMO
                                                          : FOR_MEGATRON;
    if (target == FOR_MEGATRON && strcmp((*format)->name, "megatron") != 0)
        return qd_fail_usage("--parallel does not apply to the %s format; use --to megatron or --to nemo",
                             (*format)->name);
    qd_parallel parallel;
    if (qd_parse_parallel(conversion->parallel, &parallel) != QD_OK)
        return qd_fail_usage("--parallel '%s': %s", conversion->parallel, qd_message());
    if (target == FOR_MEGATRON) *format = folder;
    return split(model, parallel, target, &conversion->options, conversion->recipe);
}

static bool have_one_layout(const qd_model *copy, const qd_model *original) {
    bool is_same = copy->tensors.count == original->tensors.count;
    for (size_t i = 0; is_same && i < copy->tensors.count; i++) {
        const qd_tensor *a = &copy->tensors.items[i], *b = &original->tensors.items[i];
        is_same = strcmp(a->name, b->name) == 0 && qd_tensor_elements(a) == qd_tensor_elements(b);
    }
    return is_same;
}

/* Splitting the original, rather than merging the copy, compares every rank's copy of a tensor. */
qd_status qd_split_like(qd_model *copy, qd_model *original, const qd_source_options *options,
                        const qd_recipe *recipe, bool *is_split) {
    *is_split = false;
    if (copy->format_version || !qd_has_rank_files(copy)) return QD_OK;
    bool is_filtered = recipe->includes.count || recipe->excludes.count || recipe->renames.count;
    if (qd_count_rank_files(copy) == qd_count_rank_files(original) &&
        (is_filtered || have_one_layout(copy, original)))
        return QD_OK;
    qd_parallel parallel;
    bool is_nemos;
    QD_TRY_IN(qd_parallel_of(copy, &parallel, &is_nemos), "%s", copy->path);
    *is_split = true;
    return split(original, parallel, is_nemos ? FOR_NEMO : FOR_MEGATRON, options, recipe);
}
