#include "resume.h"

#include "arithmetic.h"
#include "checksum.h"
#include "file.h"
#include "stop.h"

#include <stdio.h>
#include <string.h>

static void add_text(qd_checksum *checksum, const char *text) {
    qd_checksum_add(checksum, text ? text : "", text ? strlen(text) + 1 : 1);
}

static qd_status add_bytes(void *checksum, const void *bytes, size_t n_bytes) {
    qd_checksum_add(checksum, bytes, n_bytes);
    return QD_OK;
}

static void add_model(qd_checksum *checksum, const qd_model *model) {
    add_text(checksum, model->format);
    add_text(checksum, model->source_format);
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *t = &model->tensors.items[i];
        uint64_t words[] = {t->dtype, t->n_dims, t->shard, t->tied_to, t->slice.n_rows, t->slice.n_cols};
        add_text(checksum, t->name);
        add_text(checksum, qd_spec_text(t->scheme).text);
        qd_checksum_add(checksum, words, sizeof words);
        qd_checksum_add(checksum, t->shape, t->n_dims * sizeof *t->shape);
    }
}

/* Of all that decides the output, but for the weights: each slice has a fingerprint of its own. */
static qd_status fingerprint_job(const qd_job *job, const qd_conversion *conversion, uint64_t *fingerprint) {
    const qd_model *target = &job->plan.target;
    uint64_t words[] = {sizeof(qd_slice_result), conversion->shard_bytes, conversion->format != NULL,
                        job->plan.tasks.count, job->source.importance_checksum};
    qd_checksum checksum;
    qd_checksum_start(&checksum);
    add_text(&checksum, QDIST_VERSION);
    add_text(&checksum, conversion->recipe_json);
    qd_checksum_add(&checksum, words, sizeof words);
    add_model(&checksum, &job->source);
    add_model(&checksum, target);
    for (size_t i = 0; i < target->files.count; i++) {
        QD_TRY(qd_check_stop());
        add_text(&checksum, target->files.items[i].name);
        QD_TRY(qd_side_file_stream(&target->files.items[i], add_bytes, &checksum));
    }
    *fingerprint = qd_checksum_value(&checksum);
    return QD_OK;
}

/* Another build of a format's library may place the same tensors elsewhere. */
static uint64_t fingerprint_layout(const qd_job *job) {
    const qd_model *target = &job->plan.target;
    qd_checksum checksum;
    qd_checksum_start(&checksum);
    qd_checksum_add(&checksum, &job->output_bytes, sizeof job->output_bytes);
    add_model(&checksum, target);
    for (size_t i = 0; i < target->tensors.count; i++) {
        const qd_tensor *t = &target->tensors.items[i];
        for (size_t j = 0; t->tied_to == QD_UNTIED && j < t->n_parts; j++)
            qd_checksum_add(&checksum, &t->parts[j].offset_bytes, sizeof t->parts[j].offset_bytes);
    }
    return qd_checksum_value(&checksum) | 1;
}

qd_status qd_resume_refuse(qd_job *job) {
    const char *path = qd_output_path(job->output);
    job->is_stale = true;
    if (job->output_mode == QD_VERIFY_ONLY)
        return qd_fail(
            "%s: the output exists, and is not what this command writes: %s; add --force to replace "
            "it, or choose another path",
            path, qd_message());
    return qd_fail("%s: cannot resume the work in %s: %s; use the same input and options as then, or add "
                   "--force to drop that work and start afresh",
                   path, qd_output_staging(job->output), qd_message());
}

/* 0 if a change might not show. The same files give other values under another seed, or in another order. */
static uint64_t stamp_job(const qd_job *job) {
    uint64_t output_stamp = job->input_stamp ? qd_output_stamp(job->output) : 0;
    return output_stamp ? qd_scramble(qd_scramble(job->command_stamp) + job->input_stamp) + output_stamp : 0;
}

/* Collective. A link or a folder that was switched during the run may be switched back, to its old stamp. */
static bool are_inputs_unchanged(const qd_job *job) {
    qd_change change;
    bool is_unchanged = qd_watch_check(&change, &(const char *){NULL}) == QD_OK && change == QD_UNCHANGED;
    return !qd_largest(job->world, !is_unchanged);
}

void qd_resume_pause(qd_job *job) {
    qd_journal *journal = &job->journal;
    bool holds = journal->is_trusted || journal->is_rechecked || journal->has_new_marks;
    if (!qd_largest(job->world, journal->path && holds && !qd_pass_has_damage(&job->pass))) return;
    /* Without the pause the next run rechecks, so a failure need not replace the cause of the stop. */
    char cause[QD_MESSAGE_BYTES];
    snprintf(cause, sizeof cause, "%s", qd_message());
    if (are_inputs_unchanged(job) && journal->path) qd_journal_pause(journal, stamp_job(job));
    qd_set_message("%s", cause);
}

qd_status qd_resume_open(qd_job *job, const qd_conversion *conversion) {
    uint64_t fingerprint;
    bool is_foreign = false;
    QD_TRY(fingerprint_job(job, conversion, &fingerprint));
    qd_status status =
        qd_journal_open(&job->journal, qd_output_journal(job->output), fingerprint, &is_foreign);
    if (status == QD_OK) qd_output_keep(job->output, job->journal.has_marks);
    job->input_stamp = qd_watch_stamp();
    job->journal.is_trusted = status == QD_OK && job->journal.has_marks && job->journal.pause &&
                              job->journal.pause == stamp_job(job);
    if (!is_foreign) return status;
    qd_set_message("it is of other options, other tensors or side files, or another version of qdist");
    return qd_resume_refuse(job);
}

qd_status qd_resume_begin(qd_job *job, const qd_conversion *conversion) {
    if (job->journal.layout && qd_output_was_begun(job->output)) {
        job->output_mode = QD_CONTINUE;
    } else {
        bool may_be_complete = conversion->resumes && !job->is_afresh && qd_output_exists(job->output);
        job->output_mode = may_be_complete ? QD_VERIFY_ONLY : QD_CREATE;
        QD_TRY(qd_journal_set_layout(&job->journal, 0));
    }
    return qd_output_begin(job->output, job->output_mode);
}

qd_status qd_resume_lay_out(qd_job *job) {
    if (job->output_mode == QD_CREATE) return qd_journal_set_layout(&job->journal, fingerprint_layout(job));
    if (job->output_mode == QD_CONTINUE && job->journal.layout != fingerprint_layout(job)) {
        qd_set_message("its files were laid out by another build of qdist, or for another " QD_STRIPE_HINT);
        return qd_resume_refuse(job);
    }
    if (job->output_mode == QD_CONTINUE) return qd_output_mend(job->output, &job->plan.target);
    unsigned long n_failures = qd_count_system_failures();
    qd_status status = qd_output_find_files(job->output);
    return status == QD_OK || qd_count_system_failures() > n_failures ? status : qd_resume_refuse(job);
}

void qd_resume_describe_leftovers(const qd_job *job, qd_status status) {
    const qd_pass *pass = &job->pass;
    if (job->is_stale) return;
    if (job->output && qd_output_holds_older_files(job->output)) {
        qd_set_message(
            "%s. The output is half replaced, and its older files are in %s: keep that folder, and "
            "run the same command with --resume",
            qd_message(), qd_output_staging(job->output));
        return;
    }
    if (!job->output || !qd_output_is_kept(job->output)) {
        if (status == QD_STOPPED)
            qd_set_message("%s, with nothing to keep; run the same command again", qd_message());
        return;
    }
    if (pass->number == 0 && pass->n_slices > 0)
        qd_set_message("%s. %d%% is done", qd_message(), (int)(100 * pass->n_marked / pass->n_slices));
    else
        qd_set_message("%s. Some work is done", qd_message());
    qd_set_message("%s and kept in %s: run the same command with --resume to continue, or remove that folder",
                   qd_message(), qd_output_staging(job->output));
}
