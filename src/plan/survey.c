#include "survey.h"

#include "names.h"

#include <stdio.h>

qd_status qd_plan_survey(qd_plan *survey, qd_plan *plan, uint64_t memory_bytes) {
    for (size_t i = 0; i < plan->tasks.count; i++) {
        qd_task *task = &plan->tasks.items[i];
        if (!task->needs_peak) continue;
        qd_tensor *source = qd_arena_copy(&survey->target.arena, task->source, sizeof *source);
        QD_NEED(source);
        QD_TRY(qd_choose_own_slice(source));
        QD_TRY(qd_plan_add_task(
            survey, (qd_task){QD_SURVEY, source, .checks_crcs = task->checks_crcs, .is_trial = true},
            memory_bytes));
        task->checks_crcs = false;
    }
    return QD_OK;
}

static qd_status note_saturation(qd_plan *plan, const qd_scheme *scheme) {
    qd_mention saturated = {0};
    for (size_t i = 0; i < plan->tasks.count; i++) {
        const qd_task *task = &plan->tasks.items[i];
        qd_codec codec;
        if (!task->needs_peak || !(task->peak > scheme->saturates_at)) continue;
        QD_TRY(qd_tensor_codec(task->target, &codec));
        if (codec.scheme == scheme) qd_mention_add(&saturated, task->target->name);
    }
    char lead[QD_SCHEME_TEXT_BYTES];
    snprintf(lead, sizeof lead, "%s saturates at %g, so it clips the largest weights of", scheme->name,
             scheme->saturates_at);
    return qd_mention_note(&saturated, &plan->target, lead);
}

qd_status qd_adopt_peaks(qd_plan *plan, const qd_plan *survey) {
    for (size_t i = 0, n_adopted = 0; i < plan->tasks.count; i++)
        if (plan->tasks.items[i].needs_peak)
            plan->tasks.items[i].peak = survey->tasks.items[n_adopted++].peak;
    for (const qd_scheme *const *scheme = qd_schemes; *scheme; scheme++)
        if ((*scheme)->saturates_at > 0) QD_TRY(note_saturation(plan, *scheme));
    return QD_OK;
}
