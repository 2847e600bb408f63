#include "trials.h"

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
