/* Tensors of whole schemes: who fits them, and what the user should know afterwards. */
#include "plan.h"

#include "blas.h"
#include "fitter.h"
#include "names.h"
#include "stored.h"

enum {
    MIN_SHARED_ELEMENTS = 1 << 18,
    MAX_SHARED_SHARES = 8, /* ranks take turns at shared tables, and wait while one solves for all */
};

/* Closer than this to the mean row's error, a decomposition has kept little else. */
#define CLOSE_TO_MEAN_ROW 0.95

void qd_plan_share_fits(qd_plan *plan, uint64_t n_ranks) {
    double total = 0;
    for (size_t i = 0; i < plan->tasks.count; i++)
        if (plan->tasks.items[i].action == QD_FIT)
            total += (double)qd_tensor_elements(plan->tasks.items[i].source);
    for (size_t i = 0; i < plan->tasks.count; i++) {
        qd_task *task = &plan->tasks.items[i];
        if (task->action != QD_FIT) continue;
        double n = (double)qd_tensor_elements(task->source);
        bool would_hold_up_others = n * (double)n_ranks >= total && n * MAX_SHARED_SHARES > total;
        task->is_shared = qd_tensor_slices(task->target) > QD_MAX_RUN_SLICES ||
                          (n >= MIN_SHARED_ELEMENTS && would_hold_up_others);
        if (task->is_shared) plan->n_shared_elements += qd_tensor_elements(task->source);
    }
}

qd_status qd_plan_note_fits(qd_plan *plan) {
    qd_mention poor = {0}, larger = {0};
    const char *advice = NULL;
    for (size_t i = 0; i < plan->tasks.count; i++) {
        const qd_task *task = &plan->tasks.items[i];
        if (task->action != QD_FIT) continue;
        const qd_tensor *tensor = task->target;
        qd_codec codec;
        QD_TRY(qd_tensor_codec(tensor, &codec));
        advice = qd_fitter_of(codec.scheme)->poor_fit_note;
        if (tensor->rel_error > 1e-3 && tensor->rel_error > CLOSE_TO_MEAN_ROW * tensor->mean_row_error)
            qd_mention_add(&poor, tensor->name);
        if (qd_tensor_bytes(tensor) >= qd_dtype_bytes(tensor->dtype, qd_tensor_elements(tensor)))
            qd_mention_add(&larger, tensor->name);
    }
    if (advice && qd_blas_advice()) QD_TRY(qd_model_note(&plan->target, "%s", qd_blas_advice()));
    QD_TRY(qd_mention_note(&larger, &plan->target, "no smaller than the plain values; lower the rank"));
    return qd_mention_note(&poor, &plan->target, advice);
}
