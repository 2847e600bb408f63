#include "trials.h"

#include "arithmetic.h"

#include <math.h>

qd_status qd_plan_survey(qd_plan *survey, qd_plan *plan, uint64_t memory_bytes) {
    for (size_t i = 0; i < plan->tasks.count; i++) {
        qd_task *task = &plan->tasks.items[i];
        if (!task->needs_peak) continue;
        const qd_tensor *input = task->action == QD_COMPARE ? task->target : task->source;
        qd_tensor *source = qd_arena_copy(&survey->target.arena, input, sizeof *source);
        QD_NEED(source);
        QD_TRY(qd_choose_own_slice(source));
        /* The shares of a group must all come from one pass. */
        bool takes_over = task->checks_crcs && !task->crc_group;
        QD_TRY(qd_plan_add_task(
            survey,
            (qd_task){.action = QD_SURVEY, .source = source, .checks_crcs = takes_over, .is_trial = true},
            memory_bytes));
        if (takes_over) task->checks_crcs = false;
    }
    return QD_OK;
}

/* A trial measures the clipping as part of its error. */
static qd_status check_range(const qd_task *task) {
    qd_codec codec;
    QD_TRY(qd_tensor_codec(task->target, &codec));
    float limit = codec.scheme->saturates_at;
    if (task->is_trial || limit == 0 || !(task->peak > limit)) return QD_OK;
    return qd_fail("%s: tensor '%s': its weights reach %g, and %s would clip them at %g; choose a type with "
                   "scales, or keep it in floats",
                   task->source->parts->store->label, task->source->name, task->peak, codec.scheme->name,
                   limit);
}

static qd_status share_peaks(qd_plan *plan) {
    qd_task *tasks = plan->tasks.items;
    uint64_t last_set = 0;
    for (size_t i = 0; i < plan->tasks.count; i++) last_set = qd_max(last_set, tasks[i].peak_set);
    if (last_set == 0) return QD_OK;
    float *peaks;
    QD_NEW(&plan->target.arena, peaks, last_set + 1);
    for (size_t i = 0; i < plan->tasks.count; i++)
        peaks[tasks[i].peak_set] = fmaxf(peaks[tasks[i].peak_set], tasks[i].peak);
    for (size_t i = 0; i < plan->tasks.count; i++)
        if (tasks[i].peak_set) tasks[i].peak = peaks[tasks[i].peak_set];
    return QD_OK;
}

qd_status qd_adopt_peaks(qd_plan *plan, const qd_plan *survey) {
    for (size_t i = 0, n_adopted = 0; i < plan->tasks.count; i++) {
        qd_task *task = &plan->tasks.items[i];
        if (!task->needs_peak) continue;
        task->peak = survey->tasks.items[n_adopted++].peak;
        QD_TRY(check_range(task));
    }
    return share_peaks(plan);
}

static qd_task *next_trial(const qd_undecided *tensor) {
    return *tensor->decision ? NULL : &tensor->trials[tensor->n_failed];
}

static void move_on(qd_undecided *tensor) {
    for (qd_task *trial; (trial = next_trial(tensor));) {
        if (tensor->n_failed == tensor->n_trials)
            *tensor->decision = &qd_nothing_will_do;
        else if (trial->action == QD_COPY)
            *tensor->decision = trial->target->scheme;
        else
            return;
    }
}

qd_status qd_plan_trials(qd_plan *round, qd_plan *plan, uint64_t memory_bytes) {
    for (size_t i = 0; i < plan->undecided.count; i++) {
        move_on(&plan->undecided.items[i]);
        const qd_task *trial = next_trial(&plan->undecided.items[i]);
        if (trial) QD_TRY(qd_plan_add_task(round, *trial, memory_bytes));
    }
    return QD_OK;
}

void qd_judge_trials(qd_plan *plan) {
    for (size_t i = 0; i < plan->undecided.count; i++) {
        qd_undecided *tensor = &plan->undecided.items[i];
        const qd_task *trial = next_trial(tensor);
        if (!trial) continue;
        const qd_spec *scheme = trial->action == QD_FIT ? &trial->finding->scheme : trial->target->scheme;
        bool is_found = trial->action != QD_FIT || !qd_is_none(scheme);
        if (is_found && trial->finding->rel_error <= trial->max_error)
            *tensor->decision = scheme;
        else
            tensor->n_failed++;
    }
}
