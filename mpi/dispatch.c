/* Dynamic load balancing by guided self-scheduling, with rank 0 as the dealer.
 *
 * Rank 0 walks the pass's slices in order and cuts them into runs (pass.h). A run is a fraction of the
 * work that is left, so runs are long while messages would be a waste, and short at the end, when the
 * ranks should finish together. An assignment carries all that its run needs (wire.h), so only rank 0
 * holds the plan.
 *
 * Every worker starts with RUNS_AHEAD assignments, and gets another for each report that it sends back, so
 * its next run has arrived before it needs it. An empty assignment dismisses it. Between reports rank 0
 * works on short runs of its own, unless there are many ranks or it finds that it keeps them waiting.
 * Where inputs are far, every rank forecasts the run after its present one, so that reading never pauses.
 *
 * A report holds the slices' results, and says whether the rank has synced all that it wrote. Rank 0 keeps
 * each rank's finished runs in a ledger until then, and only then marks them in the journal. So a mark
 * never promises bytes that a crash could lose.
 *
 * Every assignment is answered exactly once, even by a rank that has failed. After a failure or a stop,
 * rank 0 deals only dismissals and waits for the answers that are due. No message is left in flight, and
 * the caller's agreement on the outcome cannot hang. */
#include "dispatch.h"

#include "arithmetic.h"
#include "fit.h"
#include "forecast.h"
#include "stop.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { TAG_ASSIGNMENT = 1, TAG_REPORT };
enum {
    RUNS_AHEAD = 2,
    MIN_RUN_ELEMENTS = 1 << 20,
    MAX_RUN_ELEMENTS = 1 << 24,
    RUNS_PER_RANK = 16,     /* of the work that is left, so that runs shrink towards the end */
    MAX_RANKS_TO_SHARE = 16 /* with more, rank 0 only deals */
};
/* Rank 0 holds their results. The first bound is for all ranks together, and yields to the second. */
enum { MAX_UNSYNCED_SLICES = 1 << 13, MIN_SLICES_A_SYNC = 256 };

/* Between syncs passes a tenth of the time so far, within these bounds. A sync empties the pipeline, so a
 * large job also waits 20 times as long as the last one took. */
#define MIN_SYNC_SECONDS 0.2
#define MAX_SYNC_SECONDS 10.0

/* The answer to an assignment, or to the empty message that ends the work. Small enough to be sent without a
 * handshake. */
typedef struct {
    bool is_done, has_synced; /* the second, of every run that the rank has done */
    qd_finding finding;
    qd_slice_result results[QD_MAX_RUN_SLICES];
} report;

/* A rank's own worker, outcome and times of syncing. */
typedef struct {
    qd_worker *worker;
    qd_status status;
    double start_seconds, next_sync_seconds;
    uint64_t n_unsynced_slices, most_unsynced_slices;
} rank_state;

/* After a failure it is not known what reached the storage, whatever a later sync says. */
static bool sync_if_due(rank_state *self, bool is_last) {
    double now = qd_now_seconds();
    if (self->status != QD_OK && self->status != QD_STOPPED) return false;
    if (now < self->next_sync_seconds && self->n_unsynced_slices < self->most_unsynced_slices && !is_last)
        return false;
    self->n_unsynced_slices = 0;
    qd_activity earlier = qd_turn_to(QD_WRITING);
    qd_status status = qd_access_sync(self->worker->access);
    qd_turn_to(earlier);
    if (status != QD_OK) self->status = status;
    double end = qd_now_seconds();
    double pause = fmax((end - self->start_seconds) / 10, self->worker->has_large_job ? 20 * (end - now) : 0);
    self->next_sync_seconds = end + fmin(fmax(pause, MIN_SYNC_SECONDS), MAX_SYNC_SECONDS);
    return status == QD_OK;
}

/* Returns how many results it added to the report. */
static uint64_t work_on(rank_state *self, const qd_span *span, report *answer, uint64_t n_results) {
    if (self->status != QD_OK) return 0;
    qd_slice_result *results = answer->results + n_results;
    qd_activity earlier = qd_turn_to(QD_ENCODING);
    self->status = span->task.action == QD_FIT && !span->rechecks
                       ? qd_fit_alone(self->worker, &span->task, results, &answer->finding)
                       : qd_worker_run(self->worker, span, results);
    qd_turn_to(earlier);
    self->n_unsynced_slices += span->n_slices;
    return self->status == QD_OK ? span->n_slices : 0;
}

/* A receive into no room fails, but takes the message. */
static void discard_assignment(const qd_world *world) {
    MPI_Comm_set_errhandler(world->comm, MPI_ERRORS_RETURN);
    MPI_Recv(NULL, 0, MPI_BYTE, 0, TAG_ASSIGNMENT, world->comm, MPI_STATUS_IGNORE);
    MPI_Comm_set_errhandler(world->comm, MPI_ERRORS_ARE_FATAL);
}

typedef struct {
    qd_text message;
    size_t n_spans;
    qd_span *spans[QD_MAX_RUN_SLICES]; /* in the message */
} received_run;

/* The assignments that a worker has taken in and not yet answered. */
typedef struct {
    const qd_world *world;
    rank_state *self;
    received_run ring[RUNS_AHEAD];
    uint64_t n_received, n_answered;
    bool is_dismissed; /* by the last of them */
} inbox;

/* Takes in the next assignment, if it has arrived. Without memory for it, the run is left empty. */
static qd_status try_to_receive(void *context) {
    inbox *in = context;
    int has_arrived = false, n_bytes;
    MPI_Status envelope;
    if (!in->is_dismissed && in->n_received - in->n_answered < RUNS_AHEAD)
        MPI_Iprobe(0, TAG_ASSIGNMENT, in->world->comm, &has_arrived, &envelope);
    if (!has_arrived) return QD_OK;
    MPI_Get_count(&envelope, MPI_BYTE, &n_bytes);
    in->is_dismissed = n_bytes == 0;
    received_run *run = &in->ring[in->n_received++ % RUNS_AHEAD];
    run->n_spans = run->message.length = 0;
    qd_text_repeat(&run->message, '\0', (size_t)n_bytes);
    if (run->message.failed) {
        discard_assignment(in->world);
        return in->self->status == QD_FAILED ? QD_FAILED : qd_fail_memory();
    }
    MPI_Recv(run->message.data, n_bytes, MPI_BYTE, 0, TAG_ASSIGNMENT, in->world->comm, MPI_STATUS_IGNORE);
    qd_worker *worker = in->self->worker;
    qd_wire wire = {.in = run->message.data, .indexed = worker->indexed};
    while (in->self->status == QD_OK && wire.in < run->message.data + n_bytes) {
        qd_span *span = run->spans[run->n_spans++] = (qd_span *)qd_wire_span(&wire, NULL);
        QD_TRY(qd_forecast_span(worker, span));
    }
    return QD_OK;
}

static const received_run *await_run(inbox *in) {
    for (unsigned n_turns = 0; in->n_received == in->n_answered; qd_pause(&n_turns)) {
        qd_status status = try_to_receive(in);
        if (status != QD_OK) in->self->status = status;
    }
    return &in->ring[in->n_answered % RUNS_AHEAD];
}

/* After a failure it still answers each message, so that rank 0 can count on a report for each. Even a small
 * send may not complete before rank 0 next looks for messages, so work goes on meanwhile. */
static void work_until_dismissed(const qd_world *world, rank_state *self) {
    inbox in = {.world = world, .self = self};
    self->worker->look_ahead = try_to_receive;
    self->worker->context = &in;
    report answers[RUNS_AHEAD];
    MPI_Request sends[RUNS_AHEAD];
    for (size_t i = 0; i < RUNS_AHEAD; i++) sends[i] = MPI_REQUEST_NULL;
    for (bool is_last = false; !is_last; in.n_answered++) {
        const received_run *run = await_run(&in);
        size_t turn = in.n_answered % RUNS_AHEAD;
        qd_wait(&sends[turn]);
        report *answer = &answers[turn];
        *answer = (report){0};
        uint64_t n_results = 0;
        for (size_t i = 0; i < run->n_spans; i++)
            n_results += work_on(self, run->spans[i], answer, n_results);
        is_last = in.is_dismissed && in.n_answered + 1 == in.n_received;
        answer->has_synced = sync_if_due(self, is_last);
        answer->is_done = self->status == QD_OK;
        MPI_Isend(answer, (int)(offsetof(report, results) + n_results * sizeof *answer->results), MPI_BYTE, 0,
                  TAG_REPORT, world->comm, &sends[turn]);
    }
    for (size_t i = 0; i < RUNS_AHEAD; i++) {
        qd_wait(&sends[i]);
        qd_text_free(&in.ring[i].message);
    }
    self->worker->look_ahead = NULL;
    self->worker->context = NULL;
}

typedef struct {
    qd_text message;
    MPI_Request request;
    qd_stretch stretch;
} assignment;

/* What rank 0 has dealt to one rank, and what that rank has done but not yet synced. */
typedef struct {
    assignment ring[RUNS_AHEAD];
    uint64_t n_sent, n_answered;
    bool is_dismissed;
    QD_LIST(qd_stretch) unsynced;
} rank_ledger;

typedef struct {
    const qd_world *world;
    rank_state *own;
    qd_pass *pass;
    qd_cursor cursor;
    rank_ledger *ledgers;
    uint64_t n_done_elements, n_outstanding;
    bool has_stopped, works; /* the second: besides dealing */
} dealer;

/* The first failure keeps its message, and any failure outweighs a stop. */
static bool is_sound(const dealer *d) {
    return d->own->status == QD_OK || d->own->status == QD_STOPPED;
}

static void stop_on_failure(dealer *d, qd_status status) {
    if (status != QD_OK) d->own->status = status;
}

static void cut_run(dealer *d, uint64_t n_wanted, qd_slice_run *run) {
    if (d->own->status == QD_OK && d->cursor.n_elements_left > 0) d->own->status = qd_check_stop();
    d->has_stopped |= d->own->status != QD_OK;
    /* Towards the end, even shares matter more than stripes. */
    uint64_t n_most = qd_min(n_wanted + MAX_RUN_ELEMENTS,
                             d->cursor.n_elements_left / (uint64_t)d->world->size / RUNS_AHEAD);
    if (n_wanted > 0) n_wanted = qd_cursor_reach_stripe(&d->cursor, n_wanted, n_most);
    qd_cursor_cut(&d->cursor, d->has_stopped ? 0 : n_wanted, run);
}

static uint64_t run_elements(const dealer *d) {
    uint64_t share = d->cursor.n_elements_left / (uint64_t)d->world->size / RUNS_PER_RANK;
    return qd_min(qd_max(share, MIN_RUN_ELEMENTS), MAX_RUN_ELEMENTS);
}

static void deal(dealer *d, int rank) {
    rank_ledger *ledger = &d->ledgers[rank];
    if (ledger->is_dismissed) return;
    qd_slice_run run;
    cut_run(d, run_elements(d), &run);
    assignment *a = &ledger->ring[ledger->n_sent++ % RUNS_AHEAD];
    a->message.length = 0;
    for (size_t i = 0; i < run.n_spans; i++) qd_wire_span(&(qd_wire){.out = &a->message}, &run.spans[i]);
    if (is_sound(d)) stop_on_failure(d, qd_text_status(&a->message));
    ledger->is_dismissed = run.n_spans == 0 || a->message.failed;
    a->stretch = ledger->is_dismissed ? (qd_stretch){0} : run.stretch;
    MPI_Isend(a->message.data, ledger->is_dismissed ? 0 : (int)a->message.length, MPI_BYTE, rank,
              TAG_ASSIGNMENT, d->world->comm, &a->request);
    d->n_outstanding++;
}

static qd_status record_results(dealer *d, rank_ledger *ledger, qd_stretch stretch, const report *answer) {
    d->n_done_elements += stretch.n_elements;
    if (d->cursor.rechecks) return qd_pass_recheck(d->pass, stretch, answer->results);
    memcpy(d->pass->results + stretch.first, answer->results, stretch.n_slices * sizeof *answer->results);
    const qd_task *task = &d->pass->plan->tasks.items[stretch.task];
    if (task->action == QD_FIT) *task->finding = answer->finding;
    QD_APPEND(ledger->unsynced, stretch);
    return QD_OK;
}

static void record_report(dealer *d, int rank, qd_stretch stretch, const report *answer) {
    rank_ledger *ledger = &d->ledgers[rank];
    d->has_stopped |= !answer->is_done;
    if (is_sound(d) && answer->is_done && stretch.n_slices > 0)
        stop_on_failure(d, record_results(d, ledger, stretch, answer));
    if (!is_sound(d) || !answer->has_synced) return;
    /* The journal itself is synced at rank 0's pace. */
    stop_on_failure(d, qd_pass_mark(d->pass, ledger->unsynced.items, ledger->unsynced.count, rank == 0));
    ledger->unsynced.count = 0;
}

/* Returns whether there was a report. */
static bool take_report(dealer *d) {
    int has_arrived = false;
    MPI_Status envelope;
    /* The first probe may only fetch what has arrived, for the second to find. */
    for (int i = 0; i < 2 && !has_arrived; i++)
        MPI_Iprobe(MPI_ANY_SOURCE, TAG_REPORT, d->world->comm, &has_arrived, &envelope);
    if (!has_arrived) return false;
    int rank = envelope.MPI_SOURCE;
    report answer;
    MPI_Recv(&answer, sizeof answer, MPI_BYTE, rank, TAG_REPORT, d->world->comm, MPI_STATUS_IGNORE);
    assignment *a = &d->ledgers[rank].ring[d->ledgers[rank].n_answered++ % RUNS_AHEAD];
    qd_wait(&a->request);
    d->n_outstanding--;
    record_report(d, rank, a->stretch, &answer);
    deal(d, rank);
    return true;
}

static void take_own_turn(dealer *d, const qd_slice_run *run, bool is_last) {
    report answer;
    for (uint64_t i = 0, n_results = 0; i < run->n_spans; i++)
        n_results += work_on(d->own, &run->spans[i], &answer, n_results);
    answer.has_synced = (run->n_spans > 0 || is_last || qd_now_seconds() >= d->own->next_sync_seconds) &&
                        sync_if_due(d->own, is_last);
    answer.is_done = d->own->status == QD_OK;
    record_report(d, 0, run->stretch, &answer);
}

static bool is_forecast(const qd_slice_run *run) {
    return run->n_spans > 0 && run->spans[run->n_spans - 1].first_step;
}

/* Short, so that reports do not wait. Far storage wants long calls, and few workers have work for that long.
 */
static void cut_own_run(dealer *d, bool is_far, qd_slice_run *run) {
    bool is_long = is_far && d->world->size - 1 <= RUNS_AHEAD;
    cut_run(d, d->works ? qd_max(is_long ? run_elements(d) / 2 : 0, MIN_RUN_ELEMENTS) : 0, run);
    for (size_t i = 0; d->own->status == QD_OK && i < run->n_spans; i++)
        stop_on_failure(d, qd_forecast_span(d->own->worker, &run->spans[i]));
}

static void deal_all(dealer *d, qd_progress progress) {
    uint64_t n_elements = d->cursor.n_elements_left, n_workers = (uint64_t)d->world->size - 1;
    d->works = n_workers < MAX_RANKS_TO_SHARE;
    qd_slice_run own, next;
    cut_own_run(d, false, &own);
    for (int round = 0; round < RUNS_AHEAD; round++)
        for (int rank = 1; rank < d->world->size; rank++) deal(d, rank);
    for (unsigned n_turns = 0; own.n_spans > 0 || d->n_outstanding > 0;) {
        if (is_forecast(&own)) cut_own_run(d, true, &next);
        if (d->n_done_elements < n_elements)
            progress.update(progress.context, (double)d->n_done_elements / (double)n_elements, 0);
        /* Rank 0 syncs its last run while the others sync theirs. */
        take_own_turn(d, &own, own.n_spans == 0 && d->ledgers[0].unsynced.count > 0 && is_sound(d));
        uint64_t n_reports = 0;
        while (d->n_outstanding > 0 && take_report(d)) n_reports++;
        /* If every worker ran dry meanwhile, rank 0 is too slow to do both. */
        if (n_workers > RUNS_AHEAD && n_reports >= RUNS_AHEAD * n_workers) d->works = false;
        if (n_reports > 0) n_turns = 0;
        if (own.n_spans == 0 && d->n_outstanding > 0) qd_pause(&n_turns);
        if (is_forecast(&own))
            own = next;
        else
            cut_own_run(d, false, &own);
    }
    take_own_turn(d, &own, true);
    if (!d->has_stopped) progress.update(progress.context, 1, 0);
}

qd_status qd_dispatch(const qd_world *world, qd_worker *worker, qd_pass *pass, bool rechecks,
                      qd_progress progress) {
    double now = qd_now_seconds();
    rank_state own = {.worker = worker,
                      .status = QD_OK,
                      .start_seconds = now,
                      .next_sync_seconds = now + MIN_SYNC_SECONDS,
                      .most_unsynced_slices =
                          qd_max(MAX_UNSYNCED_SLICES / (uint64_t)world->size, MIN_SLICES_A_SYNC)};
    rank_ledger *ledgers = calloc(world->rank == 0 ? (size_t)world->size : 1, sizeof *ledgers);
    qd_status status = qd_agree(world, ledgers ? QD_OK : qd_fail_memory());
    if (status == QD_OK && world->rank != 0) work_until_dismissed(world, &own);
    if (status == QD_OK && ledgers && world->rank == 0) {
        deal_all(&(dealer){.world = world,
                           .own = &own,
                           .pass = pass,
                           .cursor = qd_cursor_start(pass, rechecks),
                           .ledgers = ledgers},
                 progress);
        if (rechecks) qd_pass_forget_damaged(pass);
        for (rank_ledger *ledger = ledgers; ledger < ledgers + world->size; ledger++) {
            for (int i = 0; i < RUNS_AHEAD; i++) qd_text_free(&ledger->ring[i].message);
            free(ledger->unsynced.items);
        }
    }
    free(ledgers);
    return status == QD_OK ? own.status : status;
}
