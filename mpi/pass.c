#include "pass.h"

#include "arithmetic.h"
#include "results.h"
#include "stop.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static uint64_t slices_of(const qd_task *task) {
    return qd_tensor_slices(qd_task_grid(task));
}

qd_status qd_pass_open(qd_pass *pass) {
    const qd_plan *plan = pass->plan;
    for (size_t i = 0; i < plan->tasks.count; i++) pass->n_slices += slices_of(&plan->tasks.items[i]);
    QD_NEED(pass->results = calloc(pass->n_slices + 1, sizeof *pass->results));
    QD_NEED(pass->crc_differences = calloc(plan->tasks.count + 1, sizeof *pass->crc_differences));
    QD_NEED(pass->was_done = calloc(pass->n_slices + 1, sizeof *pass->was_done));
    QD_NEED(pass->is_damaged = calloc(pass->n_slices + 1, sizeof *pass->is_damaged));
    qd_mark mark;
    for (size_t at = 0; pass->journal && qd_journal_next(pass->journal, pass->number, &at, &mark);) {
        if (!qd_within(mark.first, mark.n_slices, pass->n_slices) || mark.task >= plan->tasks.count) break;
        memcpy(pass->results + mark.first, mark.results, mark.n_slices * sizeof *mark.results);
        memset(pass->was_done + mark.first, true, mark.n_slices);
        qd_finding *finding = plan->tasks.items[mark.task].finding;
        if (mark.finding && finding) *finding = *mark.finding;
    }
    /* A slice that was done again has two marks. */
    for (uint64_t i = 0; i < pass->n_slices; i++) pass->n_earlier += pass->was_done[i];
    pass->n_marked = pass->n_earlier;
    return QD_OK;
}

void qd_pass_close(qd_pass *pass) {
    free(pass->results);
    free(pass->crc_differences);
    free(pass->was_done);
    free(pass->is_damaged);
    *pass = (qd_pass){0};
}

qd_status qd_pass_mark(qd_pass *pass, const qd_stretch *stretches, size_t n_stretches, bool syncs) {
    if (!pass->journal) return QD_OK;
    uint64_t n_slices = 0;
    for (size_t i = 0; i < n_stretches; i++) {
        qd_stretch s = stretches[i];
        const qd_task *task = &pass->plan->tasks.items[s.task];
        qd_journal_add(pass->journal, (qd_mark){.pass = pass->number,
                                                .first = s.first,
                                                .n_slices = s.n_slices,
                                                .task = s.task,
                                                .results = pass->results + s.first,
                                                .finding = task->action == QD_FIT ? task->finding : NULL});
        n_slices += s.n_slices;
        memset(pass->was_done + s.first, true, s.n_slices);
    }
    QD_TRY(qd_journal_flush(pass->journal, syncs));
    pass->n_marked += n_slices;
    if (n_slices == 0) return QD_OK;
    qd_output_keep(pass->output, true);
    pass->journal->has_new_marks = true;
    qd_note_progress();
    if (pass->number == 0) qd_pass_record_marked(pass);
    return QD_OK;
}

qd_status qd_pass_recheck(qd_pass *pass, qd_stretch stretch, const qd_slice_result *read) {
    for (uint64_t i = 0; pass->number == 0 && i < stretch.n_slices; i++)
        pass->is_damaged[stretch.first + i] = read[i].written != pass->results[stretch.first + i].written;
    uint64_t n_same = 0;
    while (n_same < stretch.n_slices &&
           read[n_same].fingerprint == pass->results[stretch.first + n_same].fingerprint)
        n_same++;
    if (n_same == stretch.n_slices) return QD_OK;
    const qd_task *task = pass->plan->tasks.items;
    for (uint64_t index = stretch.first + n_same; index >= slices_of(task); task++) index -= slices_of(task);
    pass->source_differs = true;
    return qd_fail("the input's tensor '%s' has changed since", task->source->name);
}

void qd_pass_forget_damaged(qd_pass *pass) {
    for (uint64_t i = 0, first = 0; i < pass->plan->tasks.count; i++) {
        const qd_task *task = &pass->plan->tasks.items[i];
        uint64_t end = first + slices_of(task);
        bool is_damaged_fit = task->action == QD_FIT && pass->is_damaged[first];
        for (; first < end; first++) {
            if (!is_damaged_fit && !pass->is_damaged[first]) continue;
            pass->was_done[first] = false;
            pass->n_damaged++;
        }
    }
    pass->n_earlier -= pass->n_damaged;
    pass->n_marked = pass->n_earlier;
}

bool qd_pass_has_damage(const qd_pass *pass) {
    for (uint64_t i = 0; pass->n_damaged > 0 && i < pass->n_slices; i++)
        if (pass->is_damaged[i] && !pass->was_done[i]) return true;
    return false;
}

static const qd_task *task_at(const qd_cursor *c) {
    return c->task < c->pass->plan->tasks.count ? &c->pass->plan->tasks.items[c->task] : NULL;
}

static bool is_wanted(const qd_cursor *c) {
    return c->pass->was_done[c->index] ? c->rechecks : !c->rechecks && !task_at(c)->is_shared;
}

/* Returns the elements of the slice that it leaves. */
static uint64_t step(qd_cursor *c) {
    const qd_tensor *grid = qd_task_grid(task_at(c));
    uint64_t n_elements = qd_area(qd_grid_at(qd_whole(grid->view), grid->slice, c->slice));
    c->index++;
    if (++c->slice == qd_tensor_slices(grid)) {
        c->task++;
        c->slice = 0;
    }
    return n_elements;
}

qd_cursor qd_cursor_start(const qd_pass *pass, bool rechecks) {
    qd_cursor start = {.pass = pass, .rechecks = rechecks};
    for (qd_cursor c = start; task_at(&c);) {
        bool counts = is_wanted(&c);
        start.n_elements_left += step(&c) * counts;
    }
    return start;
}

/* Goes by a tensor's first part, which is its largest. */
static bool is_on_stripe(const qd_cursor *c, uint64_t stripe_bytes) {
    if (c->slice == 0) return true;
    const qd_task *task = task_at(c);
    if (!task->target || task->action == QD_FIT || task->target->parts->n_pieces) return false;
    const qd_tensor *target = task->target;
    qd_region slice = qd_grid_at(qd_whole(target->view), target->slice, c->slice);
    uint64_t row_bytes = qd_array_bytes(target->parts) / target->view.n_rows;
    return slice.col == 0 && (target->parts->offset_bytes + slice.row * row_bytes) % stripe_bytes == 0;
}

uint64_t qd_cursor_reach_stripe(const qd_cursor *cursor, uint64_t n_wanted, uint64_t n_most) {
    const qd_pass *pass = cursor->pass;
    uint64_t stripe_bytes = pass->output && pass->number == 0 ? qd_output_stripe_bytes(pass->output) : 0;
    qd_cursor c = *cursor;
    for (uint64_t n_elements = 0; stripe_bytes && task_at(&c) && is_wanted(&c);) {
        n_elements += step(&c);
        if (n_elements > n_most) break;
        if (n_elements >= n_wanted && is_on_stripe(&c, stripe_bytes)) return n_elements;
    }
    return n_wanted;
}

void qd_cursor_cut(qd_cursor *cursor, uint64_t n_wanted, qd_slice_run *run) {
    while (cursor->n_elements_left > 0 && !is_wanted(cursor)) step(cursor);
    qd_stretch *s = &run->stretch;
    *s = (qd_stretch){.first = cursor->index, .task = cursor->task};
    run->n_spans = 0;
    for (const qd_task *task; (task = task_at(cursor)) && is_wanted(cursor); s->n_slices++) {
        bool is_fit = task->action == QD_FIT && !cursor->rechecks;
        if (s->n_elements >= n_wanted || s->n_slices == QD_MAX_RUN_SLICES) break;
        if (is_fit && cursor->slice == 0 && run->n_spans > 0) break;
        n_wanted = is_fit ? qd_tensor_elements(task->source) : qd_max(n_wanted, task->least_run_elements);
        if (run->n_spans == 0 || cursor->slice == 0) {
            bool expects = qd_task_keeps_slices(task) && !cursor->rechecks;
            run->spans[run->n_spans++] =
                (qd_span){.task = *task,
                          .first_slice = cursor->slice,
                          .n_slices = 0,
                          .expected = expects ? task->source->checksums + cursor->slice : NULL,
                          .rechecks = cursor->rechecks};
        }
        run->spans[run->n_spans - 1].n_slices++;
        s->n_elements += step(cursor);
    }
    cursor->n_elements_left -= s->n_elements;
}
