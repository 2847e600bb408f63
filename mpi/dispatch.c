#include "dispatch.h"

#include "arithmetic.h"
#include "fit.h"

#include <stdlib.h>

enum { TAG_ASSIGNMENT = 1, TAG_REPORT };
enum {
    RUNS_AHEAD = 2,
    MIN_RUN_ELEMENTS = 1 << 20,
    MAX_RUN_ELEMENTS = 1 << 24,
    RUNS_PER_RANK = 8,      /* of the work that is left, so that runs shrink towards the end */
    MAX_RANKS_TO_SHARE = 16 /* with more, rank 0 only deals */
};

/* Small enough to be sent without a handshake. */
typedef struct {
    uint64_t has_failed;
    qd_finding finding; /* a fit is a run of its own */
    qd_slice_result results[QD_MAX_RUN_SLICES];
} report;

typedef struct {
    qd_span spans[QD_MAX_RUN_SLICES];
    size_t n_spans;
    uint64_t first_result, n_slices, n_elements;
} run;

typedef struct {
    qd_text message;
    MPI_Request request;
    qd_finding *finding;
    uint64_t first_result, n_slices, n_elements;
} assignment;

/* A worker's assignments, oldest first. */
typedef struct {
    assignment ring[RUNS_AHEAD];
    uint64_t n_sent, n_answered;
} worker_queue;

typedef struct {
    const qd_world *world;
    const qd_plan *plan;
    qd_slice_result *results;
    worker_queue *queues;
    size_t next_task;
    uint64_t next_slice, n_dealt_slices;
    uint64_t n_elements, n_dealt_elements, n_done_elements, n_outstanding;
    bool has_stopped;
    qd_status status;
} dealer;

static bool has_work(const dealer *d) {
    return !d->has_stopped && d->next_task < d->plan->tasks.count;
}

static void stop_on_failure(dealer *d, qd_status status) {
    if (status == QD_OK) return;
    d->has_stopped = true;
    d->status = status;
}

static void pass_shared_tasks(dealer *d) {
    for (; has_work(d) && d->plan->tasks.items[d->next_task].is_shared; d->next_task++)
        d->n_dealt_slices += qd_tensor_slices(d->plan->tasks.items[d->next_task].target);
}

static void cut_run(dealer *d, uint64_t wanted_elements, run *r) {
    r->n_spans = r->n_slices = r->n_elements = 0;
    r->first_result = d->n_dealt_slices;
    for (; has_work(d) && r->n_elements < wanted_elements && r->n_slices < QD_MAX_RUN_SLICES; r->n_slices++) {
        const qd_task *task = &d->plan->tasks.items[d->next_task];
        const qd_tensor *grid = qd_task_grid(task);
        if (task->action == QD_FIT && d->next_slice == 0 && r->n_spans > 0) break;
        if (task->action == QD_FIT)
            wanted_elements = qd_tensor_elements(grid);
        else
            wanted_elements = qd_max(wanted_elements, task->least_run_elements);
        if (r->n_spans == 0 || d->next_slice == 0) {
            const qd_slice_checksums *expected = qd_task_keeps_slices(task) ? task->source->checksums : NULL;
            r->spans[r->n_spans++] =
                (qd_span){*task, d->next_slice, 0, expected ? expected + d->next_slice : NULL};
        }
        r->spans[r->n_spans - 1].n_slices++;
        r->n_elements += qd_area(qd_grid_at(qd_whole(grid->view), grid->slice, d->next_slice));
        if (++d->next_slice < qd_tensor_slices(grid)) continue;
        d->next_task++;
        d->next_slice = 0;
    }
    d->n_dealt_slices += r->n_slices;
    d->n_dealt_elements += r->n_elements;
    pass_shared_tasks(d);
}

static void deal(dealer *d, int rank) {
    if (!has_work(d)) return;
    uint64_t share = (d->n_elements - d->n_dealt_elements) / (uint64_t)d->world->size / RUNS_PER_RANK;
    run r;
    cut_run(d, qd_min(qd_max(share, MIN_RUN_ELEMENTS), MAX_RUN_ELEMENTS), &r);
    worker_queue *queue = &d->queues[rank];
    assignment *a = &queue->ring[queue->n_sent % RUNS_AHEAD];
    a->message.length = 0;
    for (size_t i = 0; i < r.n_spans; i++) qd_wire_span(&(qd_wire){.out = &a->message}, &r.spans[i]);
    stop_on_failure(d, qd_text_status(&a->message));
    if (d->has_stopped) return;
    a->finding = r.spans[0].task.action == QD_FIT ? r.spans[0].task.finding : NULL;
    a->first_result = r.first_result;
    a->n_slices = r.n_slices;
    a->n_elements = r.n_elements;
    MPI_Isend(a->message.data, (int)a->message.length, MPI_BYTE, rank, TAG_ASSIGNMENT, d->world->comm,
              &a->request);
    queue->n_sent++;
    d->n_outstanding++;
}

/* Returns whether there was a report. */
static bool take_report(dealer *d) {
    int has_arrived;
    MPI_Status envelope;
    MPI_Iprobe(MPI_ANY_SOURCE, TAG_REPORT, d->world->comm, &has_arrived, &envelope);
    if (!has_arrived) return false;
    report answer;
    MPI_Recv(&answer, sizeof answer, MPI_BYTE, envelope.MPI_SOURCE, TAG_REPORT, d->world->comm,
             MPI_STATUS_IGNORE);
    worker_queue *queue = &d->queues[envelope.MPI_SOURCE];
    assignment *a = &queue->ring[queue->n_answered++ % RUNS_AHEAD];
    qd_wait(&a->request);
    d->n_outstanding--;
    d->has_stopped |= answer.has_failed != 0;
    for (uint64_t i = 0; !answer.has_failed && i < a->n_slices; i++)
        d->results[a->first_result + i] = answer.results[i];
    if (a->finding && !answer.has_failed) *a->finding = answer.finding;
    d->n_done_elements += answer.has_failed ? 0 : a->n_elements;
    deal(d, envelope.MPI_SOURCE);
    return true;
}

static qd_status run_span(qd_worker *worker, const qd_span *span, qd_slice_result *results,
                          qd_finding *finding) {
    return span->task.action == QD_FIT ? qd_fit_alone(worker, &span->task, results, finding)
                                       : qd_worker_run(worker, span, results);
}

static void work_on(dealer *d, qd_worker *worker, const run *r) {
    qd_slice_result *results = d->results + r->first_result;
    for (size_t i = 0; i < r->n_spans && !d->has_stopped; results += r->spans[i++].n_slices)
        stop_on_failure(d, run_span(worker, &r->spans[i], results, r->spans[i].task.finding));
    if (!d->has_stopped) d->n_done_elements += r->n_elements;
}

static void deal_all(dealer *d, qd_worker *worker, qd_progress progress) {
    for (size_t i = 0; i < d->plan->tasks.count; i++)
        d->n_elements += qd_tensor_elements(d->plan->tasks.items[i].source);
    d->n_elements -= d->plan->n_shared_elements;
    pass_shared_tasks(d);
    uint64_t own_elements = d->world->size <= MAX_RANKS_TO_SHARE ? MIN_RUN_ELEMENTS : 0;
    run own;
    cut_run(d, own_elements, &own);
    for (int round = 0; round < RUNS_AHEAD; round++)
        for (int rank = 1; rank < d->world->size; rank++) deal(d, rank);
    for (unsigned n_turns = 0; own.n_spans > 0 || d->n_outstanding > 0; cut_run(d, own_elements, &own)) {
        if (d->n_done_elements < d->n_elements)
            progress.update(progress.context, (double)d->n_done_elements / (double)d->n_elements,
                            d->plan->input_bytes);
        work_on(d, worker, &own);
        while (d->n_outstanding > 0 && take_report(d)) n_turns = 0;
        if (own.n_spans == 0 && d->n_outstanding > 0) qd_pause(&n_turns);
    }
    if (!d->has_stopped) progress.update(progress.context, 1, d->plan->input_bytes);
}

static qd_status lead(const qd_world *world, qd_worker *worker, const qd_plan *plan, qd_progress progress,
                      qd_slice_result *results) {
    dealer d = {.world = world, .plan = plan, .results = results};
    d.queues = calloc((size_t)world->size, sizeof *d.queues);
    if (d.queues)
        deal_all(&d, worker, progress);
    else
        d.status = qd_fail_memory();
    for (int rank = 1; rank < world->size; rank++) {
        MPI_Send(NULL, 0, MPI_BYTE, rank, TAG_ASSIGNMENT, world->comm);
        for (int i = 0; d.queues && i < RUNS_AHEAD; i++) qd_text_free(&d.queues[rank].ring[i].message);
    }
    free(d.queues);
    return d.status;
}

/* An empty message ends the work. */
static void receive(const qd_world *world, qd_text *message) {
    int has_arrived, n_bytes;
    MPI_Status envelope;
    for (unsigned n_turns = 0;
         MPI_Iprobe(0, TAG_ASSIGNMENT, world->comm, &has_arrived, &envelope), !has_arrived;)
        qd_pause(&n_turns);
    MPI_Get_count(&envelope, MPI_BYTE, &n_bytes);
    message->length = 0;
    qd_text_repeat(message, '\0', (size_t)n_bytes);
    if (qd_text_status(message) != QD_OK) qd_abandon(world, qd_message());
    MPI_Recv(message->data, n_bytes, MPI_BYTE, 0, TAG_ASSIGNMENT, world->comm, MPI_STATUS_IGNORE);
}

/* After a failure it still answers each assignment, so that rank 0 can count on a report for each. */
static qd_status follow(const qd_world *world, qd_worker *worker) {
    qd_status status = QD_OK;
    qd_text message = {0};
    while (receive(world, &message), message.length > 0) {
        report answer;
        answer.finding = (qd_finding){0};
        size_t n_results = 0;
        for (qd_wire wire = {.in = message.data, .indexed = worker->indexed};
             status == QD_OK && wire.in < message.data + message.length;) {
            const qd_span *span = qd_wire_span(&wire, NULL);
            status = run_span(worker, span, answer.results + n_results, &answer.finding);
            n_results += status == QD_OK ? span->n_slices : 0;
        }
        answer.has_failed = status != QD_OK;
        MPI_Send(&answer, (int)(offsetof(report, results) + n_results * sizeof *answer.results), MPI_BYTE, 0,
                 TAG_REPORT, world->comm);
    }
    qd_text_free(&message);
    return status;
}

qd_status qd_dispatch(const qd_world *world, qd_worker *worker, const qd_plan *plan, qd_progress progress,
                      qd_slice_result *results) {
    return world->rank == 0 ? lead(world, worker, plan, progress, results) : follow(world, worker);
}
