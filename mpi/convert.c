/* Convert, restore and synth: one pipeline with different ends. */
#include "job.h"

#include "file.h"
#include "quantization_config.h"

static qd_status choose_format(const qd_job *job, const qd_conversion *conversion, const qd_format **format) {
    *format = conversion->format ? conversion->format : qd_format_named(job->source.source_format);
    if (!*format || !(*format)->lay_out)
        return qd_fail_usage(
            "%s: it came from the %s format, which this qdist does not write; choose one with --to",
            job->source.path, job->source.source_format);
    if (conversion->shard_bytes && !(*format)->is_sharded)
        return qd_fail_usage("--shard-size does not apply to the %s format; drop it, or use --to hf",
                             (*format)->name);
    return QD_OK;
}

static qd_status prepare(qd_job *job, const qd_conversion *conversion, const qd_format **chosen,
                         qd_sink *sink) {
    QD_TRY(conversion->open_source(conversion->context, &job->source));
    QD_TRY(choose_format(job, conversion, chosen));
    const qd_format *format = *chosen;
    qd_holds holds = {format->name, format->holds_any_scheme, format->holds_tied_names,
                      format->holds_checksums, format->needs_crcs};
    if (conversion->recipe->scheme || conversion->recipe->rules.count || conversion->recipe->float_scheme)
        QD_TRY_IN(qd_read_scale_block(&job->source), "%s", job->source.path);
    QD_TRY_IN(qd_plan_conversion(&job->plan, &job->source, conversion->recipe, holds, job->memory_bytes),
              "%s", job->source.path ? job->source.path : conversion->output);
    if (job->plan.n_scales_applied && !job->plan.n_scales_kept)
        QD_TRY(qd_drop_quantization_config(&job->plan.target));
    QD_TRY(qd_output_open(&job->output,
                          (qd_output_request){conversion->output, format->classify_entry, conversion->force,
                                              conversion->is_dry_run, &job->source}));
    *sink = (qd_sink){&job->plan.target, job->output, conversion->shard_bytes, conversion->recipe_json,
                      .restores_form = !conversion->format};
    QD_TRY(qd_sink_lay_out(format, sink));
    job->output_bytes = qd_output_bytes(job->output);
    return qd_output_reserve(job->output);
}

static void record_written_crcs(qd_tensor *target, const qd_slice_result *results, uint64_t n_slices) {
    qd_array *array = target->parts, *pieces = array->pieces ? array->pieces : array;
    uint64_t n_pieces = array->pieces ? array->n_pieces : 1;
    uint64_t piece_elements = qd_shape_elements(pieces->shape, pieces->n_dims);
    for (uint64_t i = 0; i < n_slices; i++) {
        qd_region slice = qd_grid_at(qd_whole(target->view), target->slice, i);
        uint64_t first = (slice.row * target->view.n_cols + slice.col) / piece_elements;
        for (uint64_t j = first; j < first + 2 && j < n_pieces; j++)
            pieces[j].crc ^= results[i].crc_written[j % 2];
    }
}

static qd_status check_crcs(const qd_task *task, const qd_slice_result *results, uint64_t n_slices) {
    const qd_array *read = &task->source->parts[0];
    uint32_t difference = 0;
    for (uint64_t i = 0; i < n_slices; i++) difference ^= results[i].crc_read;
    for (size_t i = 0; task->checks_crcs && i < read->n_boxes; i++)
        difference ^= read->boxes[i].crc ? read->boxes[i].crc->value : 0;
    if (difference == 0) return QD_OK;
    return qd_fail("%s: tensor '%s': wrong CRC%s; " QD_DAMAGED, read->store->label, task->source->name,
                   read->n_boxes > 1 ? ", in this file or another that holds chunks of it" : "");
}

static qd_status record_results(qd_job *job) {
    const qd_slice_result *results = job->results;
    for (size_t i = 0; i < job->plan.tasks.count; i++) {
        const qd_task *task = &job->plan.tasks.items[i];
        uint64_t n_slices = qd_tensor_slices(qd_task_grid(task));
        if (task->action == QD_RECODE) task->target->rel_error = qd_slices_error(results, n_slices);
        for (uint64_t j = 0; task->target && task->target->checksums && j < n_slices; j++)
            task->target->checksums[j] = results[j].checksums;
        if (task->target && task->makes_crc) record_written_crcs(task->target, results, n_slices);
        QD_TRY(check_crcs(task, results, n_slices));
        results += n_slices;
    }
    qd_tensor *tensors = job->plan.target.tensors.items;
    for (size_t i = 0; i < job->plan.target.tensors.count; i++)
        if (tensors[i].tied_to != QD_UNTIED) tensors[i].rel_error = tensors[tensors[i].tied_to].rel_error;
    job->has_measured = true;
    return QD_OK;
}

static qd_status commit(qd_job *job, const qd_format *format, qd_sink *sink) {
    QD_TRY(record_results(job));
    if (format->finish) QD_TRY(format->finish(sink));
    return qd_output_commit(job->output);
}

qd_status qd_job_convert(qd_job *job, const qd_conversion *conversion) {
    bool is_root = job->world->rank == 0;
    const qd_format *format = NULL;
    qd_sink sink;
    QD_TRY(qd_agree(job->world, is_root ? prepare(job, conversion, &format, &sink) : QD_OK));
    if (conversion->is_dry_run) return QD_OK;
    QD_TRY(qd_job_stream(job, conversion->recipe));
    return qd_agree(job->world, format ? commit(job, format, &sink) : QD_OK);
}
