/* A pass, in which all ranks touch the files. They open the stores that they must share, recheck the slices
 * that an earlier run finished, run the other tasks as rank 0 deals them, and then do the large fits
 * together. */
#include "job.h"

#include "arithmetic.h"
#include "fit.h"
#include "resume.h"
#include "visibility.h"
#include "watchdog.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { FIT_COST = 20 }; /* roughly, against streaming as many values */

typedef struct {
    qd_job *job;
    qd_plan *plan;
    qd_worker worker;
    const char *shared_label; /* of the output that the ranks hold open together, or NULL */
    int writers_fd;
} streamer;

/* A gzip file, with its access points, and an output that the ranks open together. */
static void announce_stores(const qd_job *job, qd_wire *wire) {
    const qd_model *inputs[] = {&job->source, &job->original};
    for (size_t m = 0; m < 2; m++) {
        for (size_t i = 0; i < inputs[m]->stores.count; i++) {
            const qd_store *store = inputs[m]->stores.items[i];
            if (store->n_points) qd_wire_store(wire, store);
        }
    }
    const qd_output_file *file;
    bool writes = job->output && job->output_mode != QD_REHEARSE && job->output_mode != QD_VERIFY_ONLY;
    for (size_t i = 0; writes && (file = qd_output_file_at(job->output, i)); i++)
        if (qd_access_is_shared(&file->store)) qd_wire_store(wire, &file->store);
}

static qd_status open_shared(void *context) {
    streamer *s = context;
    MPI_Info hints = qd_hints_info(s->job->hints);
    qd_status status = qd_access_open_shared(s->worker.access, s->job->world->comm, hints);
    MPI_Info_free(&hints);
    return status;
}

static qd_status close_shared(void *context) {
    return qd_access_close_shared(((streamer *)context)->worker.access);
}

static void leave_output(void *context) {
    const qd_job *job = ((streamer *)context)->job;
    qd_resume_describe_leftovers(job, QD_FAILED);
    qd_output_close(job->output);
}

static qd_status prepare_store(streamer *s, const qd_store *store) {
    QD_TRY(qd_check_visible(store->path, store->label, qd_access_is_shared(store) ? R_OK | W_OK : R_OK));
    if (store->n_points) QD_APPEND(s->worker.indexed, store);
    if (!qd_access_is_shared(store)) return QD_OK;
    s->shared_label = store->label;
    return qd_access_prepare_shared(s->worker.access, store);
}

static qd_status open_stores(streamer *s, qd_text *stores) {
    const qd_world *world = s->job->world;
    if (world->rank == 0) announce_stores(s->job, &(qd_wire){.out = stores, .carries_points = true});
    QD_TRY(qd_broadcast(world, stores));
    for (qd_wire wire = {.in = stores->data, .carries_points = true};
         stores->length && wire.in < stores->data + stores->length;) {
        const qd_store *store = qd_wire_store(&wire, NULL);
        QD_TRY(qd_agree(world, prepare_store(s, store)));
        if (qd_access_is_shared(store))
            QD_TRY(qd_run_watched(world, store->label, open_shared, leave_output, s));
    }
    return QD_OK;
}

static qd_status open_pass(streamer *s, uint64_t number) {
    qd_job *job = s->job;
    bool has_journal = job->journal.path && (number > 0 || !s->worker.is_comparing);
    qd_plan_share_fits(s->plan, (uint64_t)job->world->size);
    qd_pass_close(&job->pass);
    job->pass = (qd_pass){.plan = s->plan,
                          .number = number,
                          .journal = has_journal ? &job->journal : NULL,
                          .output = job->output};
    QD_TRY(qd_pass_open(&job->pass));
    return qd_access_open(&s->worker.access, job->memory_bytes, s->worker.is_comparing,
                          job->world->size == 1);
}

static qd_status start_overlap(streamer *s) {
    const qd_job *job = s->job;
    qd_overlap overlap = {.buffer_bytes = qd_plan_overlap_bytes(s->plan, job->memory_bytes),
                          .spares_cache = qd_plan_is_large(s->plan, job->memory_bytes)};
    qd_broadcast_bytes(job->world, &overlap, sizeof overlap, 0);
    s->worker.has_large_job = overlap.spares_cache;
    overlap.is_mpi_thread_safe = job->world->is_thread_safe;
    return qd_agree(job->world, qd_access_overlap(s->worker.access, overlap));
}

static qd_status join_writers(streamer *s) {
    const qd_job *job = s->job;
    qd_text staging = {0};
    if (job->output) qd_text_add(&staging, qd_output_staging(job->output));
    qd_status status = qd_broadcast(job->world, &staging);
    if (status == QD_OK && staging.length) s->writers_fd = qd_output_join_writers(staging.data);
    qd_text_free(&staging);
    return status;
}

static uint64_t bytes_of(const qd_pass *pass, uint64_t n_slices) {
    return (uint64_t)((double)pass->plan->input_bytes *
                      ((double)n_slices / (double)qd_max(pass->n_slices, 1)));
}

/* Two checkpoints of one training run have the same headers, sizes and perhaps times, so only the bytes tell.
 */
static qd_status recheck(streamer *s) {
    qd_job *job = s->job;
    qd_pass *pass = &job->pass;
    if (qd_largest(job->world, job->journal.is_trusted ? 0 : pass->n_earlier) == 0) return QD_OK;
    job->progress.announce(job->progress.context, "rechecking");
    qd_stage stage = {.whole = job->progress, .length = 1, .total_bytes = bytes_of(pass, pass->n_earlier)};
    qd_status status = qd_dispatch(job->world, &s->worker, pass, true, qd_stage_progress(&stage));
    QD_TRY(qd_agree(job->world, pass->source_differs ? qd_resume_refuse(job) : status));
    /* The pass that writes is the last, so all of the journal now holds, and a pause can say so. */
    job->journal.is_rechecked = pass->number == 0 && pass->n_damaged == 0;
    return QD_OK;
}

static qd_status run_tasks(streamer *s) {
    qd_job *job = s->job;
    qd_pass *pass = &job->pass;
    const qd_plan *plan = s->plan;
    double cost = 0, shared_cost = (double)plan->n_shared_elements * FIT_COST;
    for (size_t i = 0; i < plan->tasks.count; i++)
        cost += (double)qd_tensor_elements(plan->tasks.items[i].source) *
                (plan->tasks.items[i].action == QD_FIT ? FIT_COST : 1);
    char trial[32];
    snprintf(trial, sizeof trial, "trial %" PRIu64, pass->number);
    job->progress.announce(job->progress.context, pass->number >= QD_SURVEY_PASS ? "surveying"
                                                  : pass->number                 ? trial
                                                  : s->worker.is_comparing       ? "comparing"
                                                                                 : NULL);
    qd_stage stage = {.whole = job->progress,
                      .length = shared_cost > 0 ? 1 - shared_cost / cost : 1,
                      .total_bytes = bytes_of(pass, pass->n_slices - pass->n_earlier)};
    QD_TRY(qd_agree(job->world, qd_dispatch(job->world, &s->worker, pass, false, qd_stage_progress(&stage))));
    stage.first = stage.length;
    stage.length = 1 - stage.first;
    QD_TRY(qd_fit_together(job->world, &s->worker, pass, qd_stage_progress(&stage)));
    if (shared_cost > 0) job->progress.update(job->progress.context, 1, stage.total_bytes);
    return QD_OK;
}

/* After a failure or a stop a shared output stays open until the process ends: closing it is collective, and
 * could hang. */
static qd_status stream(streamer *s, uint64_t number, qd_text *stores) {
    QD_TRY(qd_agree(s->job->world, open_pass(s, number)));
    QD_TRY(join_writers(s));
    QD_TRY(open_stores(s, stores));
    QD_TRY(start_overlap(s));
    QD_TRY(recheck(s));
    QD_TRY(run_tasks(s));
    return s->shared_label ? qd_run_watched(s->job->world, s->shared_label, close_shared, leave_output, s)
                           : QD_OK;
}

qd_status qd_job_stream(qd_job *job, qd_plan *plan, uint64_t number, const qd_recipe *recipe) {
    bool is_comparing = qd_largest(job->world, job->output_mode == QD_VERIFY_ONLY);
    streamer s = {
        .job = job,
        .plan = plan,
        .worker = {.recipe = recipe, .memory_bytes = job->memory_bytes, .is_comparing = is_comparing},
        .writers_fd = -1};
    qd_text stores = {0};
    qd_status status = stream(&s, number, &stores);
    qd_access_close(s.worker.access);
    if (s.writers_fd >= 0) close(s.writers_fd);
    qd_worker_free(&s.worker);
    qd_text_free(&stores);
    return status;
}

void qd_job_free(qd_job *job) {
    qd_journal_close(&job->journal);
    qd_output_close(job->output);
    qd_pass_close(&job->pass);
    qd_plan_free(&job->plan);
    qd_model_free(&job->original);
    qd_model_free(&job->source);
}
