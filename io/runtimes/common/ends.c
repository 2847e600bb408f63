/* The two steps that the engine repeats once trials have decided their tensors: choosing, and laying out. */
#include "ends.h"

#include "bad_values.h"
#include "hf_config.h"
#include "names.h"
#include "prequantized.h"
#include "stop.h"

#include <fnmatch.h>

static qd_capacity holds_of(const qd_format *format, const qd_runtime *runtime) {
    return (qd_capacity){.format = format->name,
                         .any_scheme = format->holds_any_scheme,
                         .tied_names = format->holds_tied_names,
                         .checksums = format->holds_checksums,
                         .crcs = format->needs_crcs,
                         .refuses_nan = runtime->refuses_nan,
                         .schemes = format->holds_schemes | runtime->packs_schemes,
                         .amend = runtime->amend,
                         .approve = runtime->approve};
}

/* The config would have loaders look for scales that are gone. */
static qd_status revise_quantization(qd_plan *plan) {
    if (!plan->n_scales_applied) return QD_OK;
    qd_model *target = &plan->target;
    if (!target->n_left_packed) QD_TRY(qd_refuse_packed_tensors(target));
    bool had_config = false;
    QD_TRY(qd_set_quantization_config(target, NULL, &had_config));
    if (!had_config) return QD_OK;
    if (target->n_left_packed)
        return qd_fail_usage("only %zu of its %zu quantized weights would be decoded, and " QD_HF_CONFIG
                             " cannot describe such a mix; give the others a scheme too, such as bf16",
                             plan->n_scales_applied, plan->n_scales_applied + target->n_left_packed);
    return qd_model_note(target, "the scales are applied, so config.json loses its quantization_config");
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

static qd_status revise_side_files(qd_plan *plan, const qd_format *format) {
    if (!format->holds_side_files) return QD_OK;
    QD_TRY(revise_quantization(plan));
    /* An archive is restored to its source's types. */
    if (format->holds_any_scheme) return QD_OK;
    qd_dtype dtype = find_main_dtype(&plan->target);
    return has_cast(plan, dtype) ? qd_set_config_dtype(&plan->target, dtype) : QD_OK;
}

qd_status qd_choose_schemes(const qd_conversion *conversion, uint64_t memory_bytes, const qd_model *source,
                            const qd_destination *destination, const qd_plan *first, qd_plan *plan) {
    const char *input = source->path ? source->path : conversion->output;
    qd_capacity holds = holds_of(destination->format, destination->runtime);
    QD_TRY_IN(qd_plan_conversion(plan, source, conversion->recipe, holds, memory_bytes, first), "%s", input);
    QD_TRY(qd_check_stop());
    qd_plan_refuse_bad_values(plan, conversion->recipe);
    QD_TRY_IN(revise_side_files(plan, destination->format), "%s", input);
    return QD_OK;
}

/* The format sees only the plain tensors of `stored`. Each part then takes the place of the one that stands
 * for it. */
static qd_status place_parts(const qd_destination *destination, qd_sink sink, qd_model *stored) {
    qd_model *model = sink.model;
    size_t *firsts;
    QD_NEW(&stored->arena, firsts, model->tensors.count);
    for (size_t i = 0; i < model->files.count; i++) QD_APPEND(stored->files, model->files.items[i]);
    for (size_t i = 0; i < model->tensors.count; i++) {
        QD_TRY(qd_check_stop());
        firsts[i] = stored->tensors.count;
        QD_TRY(destination->runtime->pack(model, &model->tensors.items[i], stored));
    }
    QD_TRY(qd_names_check_unique(stored));
    QD_TRY(qd_check_stop());
    sink.model = stored;
    QD_TRY(destination->format->lay_out(&sink));
    for (size_t i = 0; i < model->tensors.count; i++) {
        qd_tensor *tensor = &model->tensors.items[i];
        for (size_t j = 0; j < tensor->n_parts; j++) {
            const qd_array *placed = stored->tensors.items[firsts[i] + j].parts;
            tensor->parts[j].store = placed->store;
            tensor->parts[j].offset_bytes = placed->offset_bytes;
        }
    }
    return QD_OK;
}

static qd_status place_tensors(const qd_destination *destination, qd_sink *sink) {
    if (destination->runtime->configure) QD_TRY(destination->runtime->configure(sink));
    if (!destination->runtime->pack) return destination->format->lay_out(sink);
    const qd_model *model = sink->model;
    qd_model stored = {.path = model->path, .format = model->format, .source_format = model->source_format};
    qd_status status = place_parts(destination, *sink, &stored);
    qd_model_free(&stored);
    return status;
}

static bool has_form_of(const qd_model *model, const qd_format *format) {
    for (size_t i = 0; format->form_files && i < model->files.count; i++)
        if (fnmatch(format->form_files, model->files.items[i].name, 0) == 0) return true;
    return false;
}

qd_status qd_lay_out(const qd_destination *destination, qd_sink *sink) {
    const qd_format *format = destination->format;
    unsigned long n_failures = qd_count_system_failures();
    QD_TRY(qd_unless_system_failed(n_failures, place_tensors(destination, sink)));
    qd_model *model = sink->model;
    qd_mention left_out = {0};
    for (const qd_format *const *other = destination->origins; *other && !format->holds_any_form; other++)
        if (*other != format && has_form_of(model, *other)) qd_mention_add(&left_out, (*other)->form_summary);
    for (size_t i = 0; i < model->files.count && !format->holds_side_files; i++)
        if (!qd_is_form_file(&model->files.items[i])) qd_mention_add(&left_out, model->files.items[i].name);
    if (!format->holds_side_files) model->files.count = 0;
    return qd_mention_note(&left_out, model, "left out, because the output's format has no place for them");
}
