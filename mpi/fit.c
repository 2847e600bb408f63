/* Runs a fitter (fitter.h) on one tensor, which it reads as a table through the worker.
 *
 * A trial of an open scheme searches for a shape. Any other task fits its scheme, and the result is
 * measured against the source by the same loop that `verify` uses, each member taking a share of the
 * slices. The team's first member writes the parts. A fit reads its source many times, so fingerprints
 * from before and after must agree.
 *
 * A small tensor is fitted by whichever rank is dealt it, as a team of one. For a shared one, rank 0
 * broadcasts the task and all ranks are the team. */
#include "fit.h"

#include "arithmetic.h"
#include "fitter.h"
#include "stop.h"
#include "values.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SEARCHES = 4 };
#define SAME_ERROR 1e-4

typedef struct {
    const qd_team *team;
    qd_worker *worker;
    const qd_task *task;
    qd_slice_result *results;
    qd_finding *finding;
    const qd_fitter *fitter;
    qd_table table;
    qd_route route;

    /* The fitted tensor against its source, as `verify` would compare them. */
    qd_tensor fitted;
    qd_codec codec; /* as the plan asks for it */
    qd_task comparison;

    qd_progress progress;
    double share_an_element, share;
    bool has_met_bad_value;
    uint64_t first_fingerprint; /* of the table, before it is fitted */
} fitting;

static qd_status read_rows(const qd_table *table, uint64_t first_row, uint64_t n_rows, float *values) {
    fitting *f = table->context;
    qd_region rows = {.row = first_row, .col = 0, .n_rows = n_rows, .n_cols = table->extent.n_cols};
    f->share += f->share_an_element * (double)qd_area(rows);
    /* The passes are an estimate, so the last stretch is approached but never finished. */
    double share = f->share < 0.9 ? f->share : 1 - 0.01 / (f->share - 0.8);
    if (f->progress.update) f->progress.update(f->progress.context, share, 0);
    QD_TRY(qd_check_stop());
    QD_TRY(qd_worker_read_original(f->worker, &f->comparison, &f->route, rows, values));
    qd_status status = qd_require_finite(values, rows);
    f->has_met_bad_value |= status != QD_OK;
    return status;
}

static qd_fitting fitting_for(fitting *f, const qd_codec *codec) {
    uint64_t held_bytes = qd_max(f->route.buffer_bytes, QD_PREFERRED_BATCH_BYTES) +
                          qd_loaded_bytes(&f->route.to) + qd_loaded_bytes(codec);
    return (qd_fitting){
        .team = f->team, .table = &f->table, .memory_bytes = f->worker->memory_bytes - held_bytes};
}

static qd_status measure(fitting *f) {
    qd_extent view = f->fitted.view;
    uint64_t n_slices = qd_tensor_slices(&f->fitted);
    qd_share mine = qd_team_share(f->team, n_slices);
    qd_span span = {.task = f->comparison, .first_slice = mine.first, .n_slices = mine.end - mine.first};
    memset(f->results, 0, n_slices * sizeof *f->results);
    double *sums = f->worker->column_sums = calloc(view.n_cols, sizeof *sums);
    qd_status status = sums ? QD_OK : qd_fail_memory();
    if (status == QD_OK && span.n_slices) status = qd_worker_run(f->worker, &span, f->results + mine.first);
    f->worker->column_sums = NULL;
    status = qd_team_sum(f->team, status, sums, view.n_cols);
    if (status == QD_OK) status = qd_team_merge(f->team, status, f->results, n_slices * sizeof *f->results);
    if (status == QD_OK && sums) {
        qd_error_sums error = qd_slices_sums(f->results, n_slices),
                      mean_row = {.difference = error.source, .source = error.source};
        for (uint64_t i = 0; i < view.n_cols; i++)
            mean_row.difference -= sums[i] * sums[i] / (double)view.n_rows;
        mean_row.difference = fmax(mean_row.difference, 0);
        f->finding->rel_error = qd_relative_error(error);
        /* Rounded, because the sums' last digits depend on the ranks. */
        f->finding->mean_row_error = round(qd_relative_error(mean_row) * 1e6) / 1e6;
    }
    free(sums);
    return status;
}

static qd_status fit_and_measure(fitting *f, const qd_codec *codec) {
    qd_loaded *loaded = &f->worker->loaded[0];
    QD_TRY(qd_team_agree(f->team, qd_loaded_allocate(loaded, codec)));
    QD_TRY(f->fitter->fit(fitting_for(f, codec), codec, loaded->parts));
    QD_TRY(qd_team_agree(f->team, qd_loaded_prepare(loaded)));
    f->fitted.scheme = &loaded->codec.spec;
    return measure(f);
}

/* A search only estimates the error, so it is repeated with a lower aim until the measured one will do. */
static qd_status search(fitting *f, const qd_codec *open) {
    qd_finding *finding = f->finding;
    double aim = open->max_error;
    for (int i = 0; i < MAX_SEARCHES; i++) {
        qd_loaded_free(&f->worker->loaded[0]);
        QD_TRY(f->fitter->search(fitting_for(f, open), open, aim, &finding->scheme));
        if (qd_is_none(&finding->scheme) || isinf(f->task->max_error)) return QD_OK;
        qd_codec codec;
        QD_TRY(qd_codec_open(&codec, &finding->scheme, open->matrix));
        QD_TRY(fit_and_measure(f, &codec));
        if (aim == 0 || finding->rel_error <= open->max_error) break;
        aim *= 0.99 * open->max_error / finding->rel_error;
    }
    return QD_OK;
}

/* Of the source alone. */
static qd_status take_fingerprints(fitting *f) {
    uint64_t n_slices = qd_tensor_slices(&f->fitted);
    qd_share mine = qd_team_share(f->team, n_slices);
    qd_span span = {
        .task = *f->task, .first_slice = mine.first, .n_slices = mine.end - mine.first, .rechecks = true};
    span.task.is_trial = true;
    memset(f->results, 0, n_slices * sizeof *f->results);
    qd_status status = span.n_slices ? qd_worker_run(f->worker, &span, f->results + mine.first) : QD_OK;
    return qd_team_merge(f->team, status, f->results, n_slices * sizeof *f->results);
}

static uint64_t sum_fingerprints(const fitting *f) {
    uint64_t sum = 0;
    for (uint64_t i = 0; i < qd_tensor_slices(&f->fitted); i++)
        sum = qd_scramble(sum + f->results[i].fingerprint);
    return sum;
}

/* A fit is repeatable only to rounding, so an existing output's own parts are measured. Without checksums of
 * the source, they must be as good as new ones. */
static qd_status measure_existing(fitting *f, const qd_codec *codec) {
    qd_loaded *loaded = &f->worker->loaded[0];
    bool has_checksums = f->task->target->checksums != NULL;
    if (!has_checksums) QD_TRY(fit_and_measure(f, codec));
    double new_error = f->finding->rel_error;
    qd_loaded_free(loaded);
    qd_tensor existing = *f->task->target;
    existing.name = f->fitted.name;
    QD_TRY(qd_team_agree(f->team, qd_loaded_read(loaded, f->worker->access, &existing, codec, true)));
    QD_TRY(measure(f));
    if (has_checksums || fabs(f->finding->rel_error - new_error) <= SAME_ERROR) return QD_OK;
    return qd_fail("%s has other values (at tensor '%s')", existing.parts[0].store->label, existing.name);
}

static qd_status run(fitting *f) {
    const qd_task *task = f->task;
    const qd_codec *codec = &f->codec;
    qd_fit_needs needs;
    qd_loaded_free(&f->worker->loaded[0]);
    QD_TRY(qd_tensor_codec(task->target, &f->codec));
    f->fitter = qd_fitter_of(codec->scheme);
    QD_TRY(f->fitter->check(codec, &needs));
    f->share_an_element = (double)f->team->size / (needs.n_passes * (double)qd_tensor_elements(task->source));
    f->table = (qd_table){.extent = task->source->view, .read = read_rows, .context = f};
    f->fitted = *task->source;
    f->fitted.scheme = &codec->spec;
    f->fitted.dtype = task->target->dtype;
    f->fitted.slice = task->target->slice;
    f->fitted.checksums = NULL;
    f->comparison =
        (qd_task){.action = QD_COMPARE, .source = &f->fitted, .target = (qd_tensor *)task->source};
    QD_TRY(qd_route_open(&f->route, &f->comparison, f->worker->memory_bytes));

    QD_TRY(take_fingerprints(f));
    f->first_fingerprint = sum_fingerprints(f);
    *f->finding = (qd_finding){.mean_row_error = NAN};
    if (codec->is_open) return search(f, codec);
    f->finding->scheme = codec->spec;
    if (f->worker->is_comparing) return measure_existing(f, codec);
    QD_TRY(fit_and_measure(f, codec));
    if (task->is_trial || f->team->index > 0) return QD_OK;
    return qd_loaded_write(&f->worker->loaded[0], f->worker->access, task->target, &f->results->written);
}

static qd_status fit(fitting f) {
    qd_activity earlier = qd_turn_to(QD_ENCODING);
    qd_status status = run(&f);
    qd_turn_to(earlier);
    qd_loaded_free(&f.worker->loaded[0]);
    /* Where there is a bound, a tensor that cannot be fitted merely misses it. */
    if (status == QD_FAILED && f.task->is_trial && isfinite(f.task->max_error)) {
        QD_TRY(qd_team_merge(f.team, QD_OK, &f.has_met_bad_value, sizeof f.has_met_bad_value));
        if (f.has_met_bad_value) status = QD_OK;
        if (f.has_met_bad_value) f.finding->scheme = qd_spec_none;
    }
    /* A trial may end with no measurement. */
    if (status == QD_OK && f.task->is_trial) status = take_fingerprints(&f);
    /* Otherwise the journal would vouch for a fit of one table with the fingerprints of another. */
    if (status == QD_OK && sum_fingerprints(&f) != f.first_fingerprint)
        return qd_fail("%s: tensor '%s': it changed during the run; run again once nothing writes to it",
                       f.task->source->parts[0].store->label, f.task->source->name);
    if (status == QD_OK || status == QD_STOPPED) return status;
    /* Failures to read or write name the tensor themselves, on whichever rank they happened. */
    return strstr(qd_message(), "tensor '") ? status : qd_worker_refuse(f.worker, f.task->source);
}

qd_status qd_fit_alone(qd_worker *worker, const qd_task *task, qd_slice_result *results,
                       qd_finding *finding) {
    return fit((fitting){.team = &(qd_team){.size = 1},
                         .worker = worker,
                         .task = task,
                         .results = results,
                         .finding = finding});
}

static qd_status agree(const qd_team *team, qd_status status) {
    return qd_agree(team->context, status);
}

static void sum(const qd_team *team, double *values, uint64_t n_values) {
    qd_combine(team->context, values, n_values, MPI_DOUBLE, MPI_SUM);
}

static void merge(const qd_team *team, void *bytes, uint64_t n_bytes) {
    qd_combine(team->context, bytes, n_bytes, MPI_BYTE, MPI_BOR);
}

static qd_status follow(fitting f, qd_text *message) {
    const qd_span *span = qd_wire_span(&(qd_wire){.in = message->data, .indexed = f.worker->indexed}, NULL);
    qd_finding finding;
    f.task = &span->task;
    f.finding = &finding;
    f.results = calloc(span->n_slices, sizeof *f.results);
    qd_status status = qd_team_agree(f.team, f.results ? QD_OK : qd_fail_memory());
    if (status == QD_OK) status = fit(f);
    free(f.results);
    return status;
}

static qd_status lead(fitting f, qd_pass *pass, qd_stretch stretch) {
    f.task = &pass->plan->tasks.items[stretch.task];
    f.results = pass->results + stretch.first;
    f.finding = f.task->finding;
    QD_TRY(qd_team_agree(f.team, QD_OK));
    QD_TRY(fit(f));
    QD_TRY(qd_access_sync(f.worker->access));
    return qd_pass_mark(pass, &stretch, 1, true);
}

/* Returns false at the end. */
static bool find_shared(const qd_pass *pass, qd_stretch *at) {
    for (; at->task < pass->plan->tasks.count; at->task++, at->first += at->n_slices) {
        const qd_task *task = &pass->plan->tasks.items[at->task];
        at->n_slices = qd_tensor_slices(qd_task_grid(task));
        if (task->is_shared && !pass->was_done[at->first]) return true;
    }
    return false;
}

static qd_status fit_in_turn(const qd_world *world, fitting f, qd_pass *pass, qd_stage stage,
                             qd_text *message) {
    if (world->rank == 0) f.progress = qd_stage_progress(&stage);
    for (qd_stretch at = {0};; at.task++, at.first += at.n_slices) {
        message->length = 0;
        if (find_shared(pass, &at)) {
            const qd_task *task = &pass->plan->tasks.items[at.task];
            qd_wire_span(&(qd_wire){.out = message},
                         &(qd_span){.task = *task, .first_slice = 0, .n_slices = at.n_slices});
            stage.first += stage.length;
            stage.length = (double)qd_tensor_elements(task->source) / (double)pass->plan->n_shared_elements;
        }
        QD_TRY(qd_broadcast(world, message));
        if (message->length == 0) return QD_OK;
        QD_TRY(qd_agree(world, world->rank == 0 ? lead(f, pass, at) : follow(f, message)));
    }
}

qd_status qd_fit_together(const qd_world *world, qd_worker *worker, qd_pass *pass, qd_progress progress) {
    qd_team team = {.index = (uint64_t)world->rank,
                    .size = (uint64_t)world->size,
                    .agree = agree,
                    .sum = sum,
                    .merge = merge,
                    .context = world};
    qd_text message = {0};
    qd_status status = fit_in_turn(world, (fitting){.team = &team, .worker = worker}, pass,
                                   (qd_stage){.whole = progress}, &message);
    qd_text_free(&message);
    return status;
}
