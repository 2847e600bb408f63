#include "job.h"

#include "inputs.h"
#include "pairing.h"
#include "results.h"
#include "visibility.h"

#include <string.h>

qd_status qd_require_archive(const qd_model *model) {
    if (qd_format_named(model->format)->holds_checksums) return QD_OK;
    return qd_fail(
        "%s: not a .qd archive, but in the %s format; `qdist convert` and `qdist inspect` read that",
        model->path, model->format);
}

static qd_status prepare(qd_job *job, const char *archive, const char *original,
                         const qd_source_options *options) {
    QD_TRY(qd_source_open(archive, &job->source));
    if (!original && qd_require_archive(&job->source) != QD_OK)
        return qd_fail("%s. It has no checksums, so verify needs --against", qd_message());
    if (!original) return qd_plan_comparison(&job->plan, &job->source, NULL, job->memory_bytes);
    QD_TRY(qd_source_open(original, &job->original));
    QD_TRY(qd_source_interpret(&job->original, options));
    QD_TRY(qd_pair_with_original(&job->source, &job->original));
    return qd_plan_comparison(&job->plan, &job->source, &job->original, job->memory_bytes);
}

/* Without checksums only the error can tell. No rounding does worse than zeros would. */
static bool is_beyond_rounding(const qd_tensor *stored, const qd_tensor *original) {
    bool is_lossless =
        strcmp(stored->scheme, qd_scheme_none.name) == 0 &&
        strcmp(original->scheme, qd_scheme_none.name) == 0 &&
        (stored->dtype == original->dtype || qd_dtype_bits(stored->dtype) > qd_dtype_bits(original->dtype));
    return !(stored->rel_error <= (is_lossless ? 0 : 1));
}

/* The original's values may have another checksum and still be what the archive holds: in another dtype, say.
 */
static bool is_foreign(const qd_tensor *stored, const qd_tensor *original, const qd_slice_result *results) {
    if (!stored->checksums) return is_beyond_rounding(stored, original);
    for (uint64_t i = 0; i < qd_tensor_slices(stored); i++)
        if (results[i].checksums.source != stored->checksums[i].source && results[i].error.difference != 0)
            return true;
    return false;
}

static qd_status judge(qd_job *job) {
    const qd_format *format = qd_format_named(job->source.format);
    if (format->check_frame) QD_TRY(format->check_frame(&job->source));
    const qd_slice_result *results = job->pass.results;
    const qd_tensor *foreign = NULL;
    for (size_t i = 0; i < job->plan.tasks.count; i++) {
        const qd_task *task = &job->plan.tasks.items[i];
        if (task->action == QD_COMPARE) {
            qd_tensor *stored = &job->source.tensors.items[task->source - job->source.tensors.items];
            stored->rel_error = qd_slices_error(results, qd_tensor_slices(stored));
            if (!foreign && is_foreign(stored, task->target, results)) foreign = stored;
        }
        results += qd_tensor_slices(task->source);
    }
    job->has_measured = true;
    if (foreign)
        return qd_fail(
            "%s: tensor '%s': it differs from what %s was made from; give --against that checkpoint",
            job->original.path, foreign->name, job->source.path);
    return QD_OK;
}

static qd_status run(qd_job *job, const char *archive, const char *original,
                     const qd_source_options *options) {
    bool is_root = job->world->rank == 0;
    QD_TRY(qd_agree(job->world, is_root ? prepare(job, archive, original, options) : QD_OK));
    QD_TRY(qd_check_same_files(job));
    QD_TRY(qd_job_stream(job, &job->plan, 0, NULL));
    QD_TRY(qd_agree(job->world, is_root ? judge(job) : QD_OK));
    return qd_check_inputs(job);
}

qd_status qd_job_verify(qd_job *job, const char *archive, const char *original,
                        const qd_source_options *options) {
    for (int n_rereadings = 0;; n_rereadings++) {
        qd_watch_start();
        qd_status status = run(job, archive, original, options);
        if (status == QD_FAILED) qd_blame_changed_inputs(job);
        qd_watch_stop();
        if (job->input_change != QD_TOUCHED || n_rereadings == QD_MAX_REREADINGS) return status;
        qd_job_reset(job);
    }
}
