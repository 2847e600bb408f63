/* Convert, restore and synth: one engine with different ends.
 *
 * Rank 0 has the ends paired and planned, and lays the output out. If trials must decide some schemes, that
 * was only a rehearsal: all ranks run the trials in rounds, and rank 0 plans and lays out again. All ranks
 * then survey and stream, and rank 0 finishes the files and commits them.
 *
 * That is one attempt. Another follows if an input was touched meanwhile, or if --force lets it drop an
 * earlier run's work that proved useless. */
#include "job.h"

#include "inputs.h"
#include "resume.h"
#include "stop.h"
#include "trials.h"
#include "visibility.h"

#include <malloc.h>

#include <inttypes.h>

/* Rank 0's view of a conversion. */
typedef struct {
    qd_job *job;
    const qd_conversion *conversion;
    bool drops_work;       /* of earlier runs */
    bool is_rereading;     /* the work is this run's own, and is checked against an input that was touched */
    bool has_earlier_work; /* if so, whether some of it is an earlier run's after all */
    qd_destination destination; /* zeros on the other ranks */
    qd_sink sink;
} converter;

/* A format's headers, indexes and alignment for the parts that a placeholder lacks. */
enum { UNDECIDED_SLACK_BYTES = 8192 * QD_MAX_PARTS };

/* While tensors are undecided, the output is only rehearsed, so that whatever can be refused is refused
 * before the trials. */
static qd_status lay_out(converter *c) {
    qd_job *job = c->job;
    const qd_conversion *conversion = c->conversion;
    bool is_rehearsal = conversion->is_dry_run || job->plan.undecided.count > 0;
    QD_TRY(is_rehearsal ? qd_output_begin(job->output, QD_REHEARSE) : qd_resume_begin(job, conversion));
    c->sink = (qd_sink){.model = &job->plan.target,
                        .output = job->output,
                        .shard_bytes = conversion->shard_bytes,
                        .recipe_json = conversion->recipe_json,
                        .restores_form = !conversion->format,
                        .is_provisional = job->plan.undecided.count > 0};
    QD_TRY(qd_lay_out(&c->destination, &c->sink));
    job->output_bytes = qd_output_bytes(job->output) + job->plan.undecided.count * UNDECIDED_SLACK_BYTES;
    if (conversion->most_bytes && job->output_bytes > conversion->most_bytes)
        return qd_fail("%s: it would take %" PRIu64 " bytes, which is over --size; ask for a little less",
                       conversion->output, job->output_bytes);
    QD_TRY(qd_output_reserve(job->output));
    return is_rehearsal ? QD_OK : qd_resume_lay_out(job);
}

static qd_status prepare(converter *c) {
    qd_job *job = c->job;
    const qd_conversion *conversion = c->conversion;
    qd_status status =
        conversion->pair(conversion, job->memory_bytes, &job->source, &c->destination, &job->plan);
    /* A step may have put a stop in words of its own. */
    QD_TRY(qd_check_stop());
    QD_TRY(status);
    /* Parsing leaves much free memory between what stays. */
    malloc_trim(0);
    const qd_format *format = c->destination.format;
    /* The files of an older output are no inputs. */
    qd_watch_close();
    qd_striping striping = {.stripe_bytes = job->hints->stripe_bytes,
                            .create = job->hints->list.count ? qd_hints_create_file : NULL,
                            .context = job->hints};
    bool has_siblings = conversion->shard_bytes && format->classify_sibling;
    qd_entry_classifier classify = has_siblings ? format->classify_sibling : format->classify_entry;
    QD_TRY(qd_output_open(&job->output, (qd_output_request){.path = conversion->output,
                                                            .classify_entry = classify,
                                                            .force = conversion->force,
                                                            .resumes = conversion->resumes,
                                                            .keeps_work = !c->drops_work,
                                                            .is_dry_run = conversion->is_dry_run,
                                                            .input = &job->source,
                                                            .striping = striping,
                                                            .has_siblings = has_siblings}));
    if (!conversion->is_dry_run) QD_TRY(qd_resume_open(job, conversion));
    return lay_out(c);
}

static qd_status run_survey(qd_job *job, qd_plan *reading, qd_plan *plan, uint64_t number,
                            const qd_recipe *recipe) {
    QD_TRY(qd_agree(job->world, qd_plan_survey(reading, plan, job->memory_bytes)));
    if (qd_largest(job->world, reading->tasks.count) == 0) return QD_OK;
    QD_TRY(qd_job_stream(job, reading, QD_SURVEY_PASS | number, recipe));
    qd_status status = qd_pass_record(&job->pass);
    return qd_agree(job->world, status == QD_OK ? qd_adopt_peaks(plan, reading) : status);
}

qd_status qd_job_survey(qd_job *job, qd_plan *plan, uint64_t number, const qd_recipe *recipe) {
    qd_plan reading = {0};
    qd_status status = run_survey(job, &reading, plan, number, recipe);
    qd_plan_free(&reading);
    return status;
}

static qd_status run_round(converter *c, qd_plan *round, uint64_t number, bool *is_over) {
    qd_job *job = c->job;
    QD_TRY(qd_agree(job->world, qd_plan_trials(round, &job->plan, job->memory_bytes)));
    *is_over = qd_largest(job->world, round->tasks.count) == 0;
    if (*is_over) return QD_OK;
    QD_TRY(qd_job_survey(job, round, number, c->conversion->recipe));
    QD_TRY(qd_job_stream(job, round, number, c->conversion->recipe));
    QD_TRY(qd_agree(job->world, qd_pass_record(&job->pass)));
    qd_judge_trials(&job->plan);
    return QD_OK;
}

static qd_status decide(converter *c) {
    qd_job *job = c->job;
    bool is_over = false;
    for (uint64_t number = 1; !is_over; number++) {
        qd_plan round = {0};
        qd_status status = run_round(c, &round, number, &is_over);
        qd_plan_free(&round);
        QD_TRY(status);
    }
    qd_plan first = job->plan;
    job->plan = (qd_plan){0};
    qd_status status = c->destination.format
                           ? qd_choose_schemes(c->conversion, job->memory_bytes, &job->source,
                                               &c->destination, &first, &job->plan)
                           : QD_OK;
    qd_plan_free(&first);
    return qd_agree(job->world, status == QD_OK && c->destination.format ? lay_out(c) : status);
}

static qd_status compare_with_existing(converter *c) {
    const qd_plan *plan = &c->job->plan;
    for (size_t i = 0; i < plan->tasks.count; i++) {
        const qd_task *task = &plan->tasks.items[i];
        /* A sink makes the CRCs that the stream did not by reading the parts back. */
        for (size_t j = 0; task->target && c->destination.format->needs_crcs && !task->makes_crc &&
                           j < task->target->n_parts;
             j++)
            QD_TRY(qd_output_fetch_part(&task->target->parts[j]));
    }
    if (c->destination.format->finish) QD_TRY(c->destination.format->finish(&c->sink));
    return qd_output_compare_frames(c->job->output, &plan->target);
}

static qd_status finish(converter *c) {
    QD_TRY(qd_pass_record(&c->job->pass));
    c->job->has_measured = true;
    QD_TRY(qd_plan_note_fits(&c->job->plan));
    if (c->job->output_mode == QD_VERIFY_ONLY) return compare_with_existing(c);
    if (c->job->is_afresh)
        QD_TRY(qd_model_note(&c->job->plan.target, "started afresh, since what an earlier run left was of "
                                                   "another input or other options"));
    if (c->job->pass.n_damaged)
        QD_TRY(qd_model_note(&c->job->plan.target,
                             "%" PRIu64 " of the slices that an earlier run had finished were "
                             "damaged or lost since, and were done again",
                             c->job->pass.n_damaged));
    if (c->destination.format->finish) QD_TRY(c->destination.format->finish(&c->sink));
    return qd_output_note_locks(c->job->output, &c->job->plan.target);
}

static qd_status run(converter *c) {
    qd_job *job = c->job;
    QD_TRY(qd_agree(job->world, job->world->rank == 0 ? prepare(c) : QD_OK));
    if (job->plan.target.warning && c->conversion->warn && !c->is_rereading)
        c->conversion->warn(job->plan.target.warning);
    if (c->conversion->is_dry_run) return QD_OK;
    QD_TRY(qd_check_same_files(job));
    if (qd_largest(job->world, job->plan.undecided.count) > 0) QD_TRY(decide(c));
    bool is_comparing = job->output_mode == QD_VERIFY_ONLY;
    if (is_comparing) qd_output_aim(job->output, true);
    qd_status status = qd_job_survey(job, &job->plan, 0, c->conversion->recipe);
    if (status == QD_OK) status = qd_job_stream(job, &job->plan, 0, c->conversion->recipe);
    if (is_comparing) qd_output_aim(job->output, false);
    QD_TRY(status);
    QD_TRY(qd_agree(job->world, c->destination.format ? finish(c) : QD_OK));
    /* Only now, because a sink may read side files to the last. */
    QD_TRY(qd_check_inputs(job));
    qd_watch_stop();
    return qd_agree(job->world,
                    c->destination.format && !is_comparing ? qd_output_commit(job->output) : QD_OK);
}

/* Work is kept if the same command could finish it: after a stop or a failure of the system, but not after a
 * fault in the input. An earlier run's work is never this one's to throw away. */
static void settle(const converter *c, qd_status status, bool blames_system) {
    qd_job *job = c->job;
    bool has_earlier_work = c->is_rereading ? c->has_earlier_work : job->journal.has_marks;
    bool has_other_output =
        status == QD_FAILED && job->output_mode == QD_VERIFY_ONLY && !blames_system && !job->input_change;
    bool could_finish = status == QD_STOPPED || blames_system || job->has_measured ||
                        job->journal.has_marks || !job->journal.path || job->input_change;
    if (job->input_change == QD_CHANGED) could_finish = has_earlier_work || !job->journal.path;
    if (has_other_output) could_finish = c->conversion->force;
    if (job->input_change) job->is_stale = false;
    if (job->output && (status == QD_OK || !could_finish)) qd_output_keep(job->output, false);
    if (has_other_output && !job->is_stale) qd_resume_refuse(job);
    if (status != QD_OK) qd_resume_describe_leftovers(job, status);
}

static qd_status attempt(converter c) {
    qd_job *job = c.job;
    unsigned long n_system_failures = qd_count_system_failures();
    if (!c.conversion->is_dry_run) qd_watch_start();
    qd_status status = run(&c);
    bool blames_system =
        status == QD_FAILED && qd_largest(job->world, qd_count_system_failures() > n_system_failures);
    if (status == QD_FAILED) qd_blame_changed_inputs(job);
    if (status == QD_STOPPED) qd_resume_pause(job);
    qd_watch_stop();
    if (c.is_rereading && qd_largest(job->world, job->is_stale && job->output_mode != QD_VERIFY_ONLY)) {
        job->input_change = QD_CHANGED;
        qd_set_message(
            "%s: it was rewritten during the run, so what was read is a mix of two checkpoints; run "
            "again once nothing writes to it",
            job->source.path ? job->source.path : "the input");
    }
    settle(&c, status, blames_system);
    return status;
}

/* Whether a file whose status changed was rewritten is what a resumed run finds out anyway. So the job
 * resumes its own work: it reads the metadata and every slice again, and compares them with the journal. */
static qd_status attempt_until_untouched(converter c) {
    qd_job *job = c.job;
    qd_status status = attempt(c);
    uint64_t n_earlier = job->pass.n_earlier;
    bool is_afresh = job->is_afresh, has_earlier_work = job->journal.has_marks;
    for (int i = 0; i < QD_MAX_REREADINGS && job->input_change == QD_TOUCHED; i++) {
        qd_job_reset(job);
        job->is_afresh = is_afresh;
        status = attempt((converter){.job = job,
                                     .conversion = c.conversion,
                                     .is_rereading = true,
                                     .has_earlier_work = has_earlier_work});
        job->pass.n_earlier = n_earlier;
    }
    return status;
}

qd_status qd_job_convert(qd_job *job, const qd_conversion *conversion) {
    qd_status status = attempt_until_untouched((converter){.job = job, .conversion = conversion});
    if (status != QD_FAILED || !conversion->force || !qd_largest(job->world, job->is_stale)) return status;
    /* Where only the output was another's, the trials that led to that finding still hold. */
    bool drops_work = job->output_mode != QD_VERIFY_ONLY;
    qd_job_reset(job);
    job->is_afresh = true;
    return attempt_until_untouched(
        (converter){.job = job, .conversion = conversion, .drops_work = drops_work});
}

void qd_job_reset(qd_job *job) {
    qd_job_free(job);
    *job = (qd_job){.world = job->world,
                    .memory_bytes = job->memory_bytes,
                    .progress = job->progress,
                    .hints = job->hints,
                    .command_stamp = job->command_stamp};
}
