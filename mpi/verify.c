/* Verifying: one pass reads the copy, and its original if there is one. Rank 0 then judges each tensor by
 * what its slices found. */
#include "job.h"

#include "dictionary.h"
#include "inputs.h"
#include "names.h"
#include "visibility.h"

static qd_case gather_case(const qd_task *task, const qd_slice_result *results) {
    uint64_t n_slices = qd_tensor_slices(task->source);
    qd_case c = {.error = qd_slices_sums(results, n_slices)};
    for (uint64_t i = 0; i < n_slices; i++) qd_case_add(&c, task->source, i, results[i].evidence);
    return c;
}

/* Those of which some tensor has exactly our codes. */
static qd_status find_our_schemes(const qd_job *job, qd_dictionary *schemes) {
    const qd_slice_result *results = job->pass.results;
    for (size_t i = 0; i < job->plan.tasks.count; i++) {
        const qd_task *task = &job->plan.tasks.items[i];
        if (task->judges &&
            !qd_dictionary_find(schemes, qd_spec_text(task->source->scheme).text, &(uint64_t){0})) {
            qd_case c = gather_case(task, results);
            if (qd_is_our_encoding(task, &c))
                QD_TRY(qd_dictionary_add(schemes, qd_spec_text(task->source->scheme).text, 0));
        }
        results += qd_tensor_slices(task->source);
    }
    return QD_OK;
}

/* Fails with the cause alone. */
static qd_status judge_tensor(const qd_task *task, const qd_slice_result *results,
                              const qd_dictionary *our_schemes, bool was_only_rounded) {
    const qd_tensor *stored = task->source;
    if (task->judges) {
        qd_case c = gather_case(task, results);
        bool is_ours = qd_dictionary_find(our_schemes, qd_spec_text(stored->scheme).text, &(uint64_t){0});
        return qd_judge(task, &c, (qd_encoder){.is_ours = is_ours, .only_rounds = was_only_rounded});
    }
    /* The original's values may have another checksum and still be what the copy holds: in another dtype,
     * say. */
    for (uint64_t i = 0; i < qd_tensor_slices(stored); i++)
        if (results[i].checksums.source != stored->checksums[i].source && results[i].error.difference != 0)
            return qd_fail("it records another checksum for its source");
    return QD_OK;
}

static qd_status judge_tensors(qd_job *job, const qd_dictionary *our_schemes, bool was_only_rounded) {
    const qd_slice_result *results = job->pass.results;
    qd_text first = {0};
    size_t n_wrong = 0;
    for (size_t i = 0; i < job->plan.tasks.count; i++) {
        const qd_task *task = &job->plan.tasks.items[i];
        if (task->action == QD_COMPARE) {
            qd_tensor *stored = &job->source.tensors.items[task->source - job->source.tensors.items];
            stored->rel_error = qd_slices_error(results, qd_tensor_slices(stored));
            if (judge_tensor(task, results, our_schemes, was_only_rounded) != QD_OK && n_wrong++ == 0)
                qd_text_format(&first, "tensor '%s': it differs from its source in %s: %s", stored->name,
                               job->original.path, qd_message());
        }
        results += qd_tensor_slices(task->source);
    }
    job->has_measured = true;
    if (n_wrong > 1) qd_text_format(&first, " (and %zu more differ)", n_wrong - 1);
    qd_status status = qd_text_status(&first);
    if (status == QD_OK && n_wrong)
        status = qd_fail("%s: %s; give --against the checkpoint that it was made from, with any --like or "
                         "--lora that made it, or make it anew",
                         job->source.path, first.data);
    qd_text_free(&first);
    return status;
}

static qd_status refuse_lacking(const qd_job *job, qd_status status) {
    size_t n_lacking = job->plan.lacking.count;
    if (n_lacking == 0) return status;
    qd_mention names = {0};
    for (size_t i = 0; i < n_lacking; i++) qd_mention_add(&names, job->plan.lacking.items[i]);
    const char *more = names.n_shown < n_lacking ? " and more, which --json lists" : "";
    if (status != QD_OK) return qd_fail("%s. It also lacks %s%s", qd_message(), names.text, more);
    return qd_fail(
        "%s: it lacks %zu of the tensors of %s: %s%s; if that is intended, give verify the --include or "
        "--exclude that made it",
        job->source.path, n_lacking, job->original.path, names.text, more);
}

static qd_status judge(qd_job *job, const qd_provenance *provenance) {
    const qd_format *format = provenance->format;
    if (format->check_frame) QD_TRY(format->check_frame(&job->source));
    qd_dictionary our_schemes = {0};
    qd_status status = find_our_schemes(job, &our_schemes);
    if (status == QD_OK)
        status = refuse_lacking(job, judge_tensors(job, &our_schemes, provenance->was_only_rounded));
    qd_dictionary_free(&our_schemes);
    return status;
}

static qd_status measure_pairs(qd_job *job) {
    qd_plan *plan = &job->plan;
    qd_slice_result *results = job->pass.results;
    qd_pair *pair = plan->pairs.items;
    for (const qd_task *task = plan->tasks.items; task < plan->tasks.items + plan->tasks.count; task++) {
        uint64_t n_slices = qd_tensor_slices(task->source);
        results += n_slices;
        if (!task->finds_gap) continue;
        while (pair->second != task->source) pair++;
        qd_gap gap = {0};
        for (qd_slice_result *slice = results - n_slices; slice < results; slice++) {
            qd_gap_add(&gap, slice->gap);
            slice->crc_read = 0; /* whose place the gap took */
        }
        if (!gap.exceeds_rounding) continue;
        pair->outcome = QD_VALUES_DIFFER;
        pair->gap = gap;
        pair->rel_error = qd_slices_error(results - n_slices, n_slices);
    }
    return qd_pass_record(&job->pass);
}

static qd_status run(qd_job *job, const qd_verification *verification) {
    bool is_root = job->world->rank == 0;
    qd_provenance provenance = {0};
    qd_status status = QD_OK;
    if (is_root)
        status = verification->pair(verification, job->memory_bytes, &job->source, &job->original,
                                    &provenance, &job->plan);
    QD_TRY(qd_agree(job->world, status));
    QD_TRY(qd_check_same_files(job));
    QD_TRY(qd_job_survey(job, &job->plan, 0, NULL));
    QD_TRY(qd_job_stream(job, &job->plan, 0, NULL));
    if (provenance.format)
        status = verification->only_measures ? measure_pairs(job) : judge(job, &provenance);
    QD_TRY(qd_agree(job->world, status));
    return qd_check_inputs(job);
}

qd_status qd_job_verify(qd_job *job, const qd_verification *verification) {
    for (int n_rereadings = 0;; n_rereadings++) {
        qd_watch_start();
        qd_status status = run(job, verification);
        if (status == QD_FAILED) qd_blame_changed_inputs(job);
        qd_watch_stop();
        if (job->input_change != QD_TOUCHED || n_rereadings == QD_MAX_REREADINGS) return status;
        qd_job_reset(job);
    }
}
