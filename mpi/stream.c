/* The phase in which all ranks touch the files. */
#include "job.h"

#include "fit.h"
#include "watchdog.h"

#include <stdlib.h>
#include <unistd.h>

enum { FIT_COST = 20 }; /* roughly, against streaming as many values */

typedef struct {
    qd_job *job;
    qd_plan *plan;
    qd_worker worker;
    QD_LIST(const char *) shared_labels;
} streamer;

static void announce(qd_wire *wire, const qd_store *store, uint64_t is_output) {
    qd_wire_bytes(wire, &is_output, sizeof is_output);
    qd_wire_store(wire, store);
}

/* Every HDF5 file, which the ranks open together; a gzip file, with its access points; and the first file of
 * each end, to show that they see it.
 */
static void announce_stores(const qd_job *job, qd_wire *wire) {
    const qd_model *inputs[] = {&job->source, &job->original};
    for (size_t m = 0; m < 2; m++) {
        for (size_t i = 0; i < inputs[m]->stores.count; i++) {
            const qd_store *store = inputs[m]->stores.items[i];
            if (store->kind == QD_STORE_HDF5 || store->n_points || (i == 0 && store->kind == QD_STORE_FILE))
                announce(wire, store, false);
        }
    }
    const qd_output_file *file;
    for (size_t i = 0; job->output && (file = qd_output_file_at(job->output, i)); i++)
        if (file->store.kind == QD_STORE_HDF5 || i == 0) announce(wire, &file->store, true);
}

static qd_status check_visible(const qd_store *store, bool is_output) {
    if (access(store->path, is_output ? R_OK | W_OK : R_OK) == 0) return QD_OK;
    qd_set_errno_message("%s", store->label);
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    return qd_fail("%s, on the host %s; every rank must see the input and the output at the same paths",
                   qd_message(), host);
}

static qd_status open_shared(void *context) {
    streamer *s = context;
    return qd_access_open_shared(s->worker.access, s->job->world->comm);
}

static qd_status close_shared(void *context) {
    return qd_access_close_shared(((streamer *)context)->worker.access);
}

static void discard_output(void *context) {
    qd_output_close(((streamer *)context)->job->output);
}

static qd_status prepare_store(streamer *s, const qd_store *store, bool is_output) {
    QD_TRY(check_visible(store, is_output));
    if (store->n_points) s->worker.indexed = store;
    if (store->kind != QD_STORE_HDF5) return QD_OK;
    QD_APPEND(s->shared_labels, store->label);
    return qd_access_prepare_shared(s->worker.access, store, is_output);
}

static qd_status open_stores(streamer *s, qd_text *stores) {
    const qd_world *world = s->job->world;
    if (world->rank == 0) announce_stores(s->job, &(qd_wire){.out = stores, .carries_points = true});
    QD_TRY(qd_broadcast(world, stores));
    for (qd_wire wire = {.in = stores->data, .carries_points = true};
         stores->length && wire.in < stores->data + stores->length;) {
        bool is_output = *(uint64_t *)qd_wire_bytes(&wire, NULL, sizeof(uint64_t));
        const qd_store *store = qd_wire_store(&wire, NULL);
        QD_TRY(qd_agree(world, prepare_store(s, store, is_output)));
        if (store->kind == QD_STORE_HDF5)
            QD_TRY(qd_run_watched(world, store->label, open_shared, discard_output, s));
    }
    return QD_OK;
}

static qd_status allocate(streamer *s) {
    qd_job *job = s->job;
    uint64_t n_slices = 0;
    for (size_t i = 0; i < s->plan->tasks.count; i++)
        n_slices += qd_tensor_slices(qd_task_grid(&s->plan->tasks.items[i]));
    qd_plan_share_fits(s->plan, (uint64_t)job->world->size);
    free(job->results);
    QD_NEED(job->results = calloc(n_slices + 1, sizeof *job->results));
    return qd_access_open(&s->worker.access, job->memory_bytes);
}

static qd_status run_tasks(streamer *s) {
    qd_job *job = s->job;
    const qd_plan *plan = s->plan;
    double cost = 0, shared_cost = (double)plan->n_shared_elements * FIT_COST;
    for (const qd_task *task = plan->tasks.items; task < plan->tasks.items + plan->tasks.count; task++)
        cost += (double)qd_tensor_elements(task->source) * (task->action == QD_FIT ? FIT_COST : 1);
    job->progress.announce(job->progress.context, plan->tasks.count > 0 && plan->tasks.items[0].is_trial);
    qd_stage stage = {job->progress, 0, shared_cost > 0 ? 1 - shared_cost / cost : 1, plan->input_bytes};
    QD_TRY(qd_agree(job->world,
                    qd_dispatch(job->world, &s->worker, plan, qd_stage_progress(&stage), job->results)));
    stage.first = stage.length;
    stage.length = 1 - stage.first;
    QD_TRY(qd_fit_together(job->world, &s->worker, plan, qd_stage_progress(&stage), job->results));
    if (shared_cost > 0) job->progress.update(job->progress.context, 1, plan->input_bytes);
    return QD_OK;
}

/* After a failure the HDF5 files stay open until the process ends: closing them is collective, and could
 * hang. */
static qd_status stream(streamer *s, qd_text *stores) {
    qd_job *job = s->job;
    QD_TRY(qd_agree(job->world, allocate(s)));
    QD_TRY(open_stores(s, stores));
    QD_TRY(run_tasks(s));
    QD_TRY(qd_agree(job->world, qd_access_sync(s->worker.access)));
    while (s->shared_labels.count > 0)
        QD_TRY(qd_run_watched(job->world, s->shared_labels.items[--s->shared_labels.count], close_shared,
                              discard_output, s));
    return QD_OK;
}

qd_status qd_job_stream(qd_job *job, qd_plan *plan, const qd_recipe *recipe) {
    streamer s = {.job = job, .plan = plan, .worker = {.recipe = recipe, .memory_bytes = job->memory_bytes}};
    qd_text stores = {0};
    qd_status status = stream(&s, &stores);
    qd_access_close(s.worker.access);
    qd_worker_free(&s.worker);
    free(s.shared_labels.items);
    qd_text_free(&stores);
    return status;
}

double qd_slices_error(const qd_slice_result *results, uint64_t n_slices) {
    return qd_relative_error(qd_slices_sums(results, n_slices));
}

void qd_job_free(qd_job *job) {
    qd_output_close(job->output);
    free(job->results);
    qd_plan_free(&job->plan);
    qd_model_free(&job->original);
    qd_model_free(&job->source);
}
