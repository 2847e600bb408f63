#include "contraction.h"

#include "arithmetic.h"

/* Costs count multiplications, with a usual vector's idle lanes. They must not depend on the CPU. */
enum { USUAL_LANES = 8, COPY_COST = 2, TRANSPOSE_COST = 4, ROW_COST = 400 };

enum { STACKED_LINES = 32, MAX_STACKED_FLOATS = 1 << 18 };

/* A half keeps all its matrices if they are few beside the rows, and small, also beside the table. */
enum { MIN_ROWS_PER_KEY = 4, MAX_KEPT_FLOATS = 1 << 20, MIN_TABLE_PER_KEPT = 8 };

typedef struct {
    qd_tt_contraction plan;
    double cost;
} candidate;

static double product_cost(uint64_t n_rows, uint64_t n_terms, uint64_t n_cols) {
    return (double)n_rows * (double)n_terms * (double)qd_round_up(n_cols, USUAL_LANES);
}

/* The cost of making one of a half's matrices. Raises plan->step_floats to what that needs. */
static double chain_cost(const qd_tt_shape *shape, qd_tt_side side, qd_tt_contraction *plan) {
    const uint64_t *q = shape->q, *r = shape->r;
    double cost = 0;
    for (uint64_t i = 0, n_cols = 1; i < plan->halves[side].n_cores; i++) {
        size_t k = side == QD_TT_LEFT ? i : shape->n_cores - 1 - i;
        uint64_t slice = r[k] * q[k] * r[k + 1], made = n_cols * q[k] * r[side == QD_TT_LEFT ? k + 1 : k];
        bool is_widened = i == 0 || side == QD_TT_RIGHT;
        if (is_widened) cost += COPY_COST * (double)slice;
        if (i > 0)
            cost += side == QD_TT_LEFT ? product_cost(n_cols, r[k], q[k] * r[k + 1])
                                       : product_cost(r[k] * q[k], r[k + 1], n_cols);
        plan->step_floats = qd_max(plan->step_floats, qd_max(made, is_widened ? slice : 0));
        n_cols *= q[k];
    }
    return cost;
}

/* Decides what a half keeps, and returns the cost of a change of its key. */
static double plan_half(const qd_tt_layout *layout, qd_tt_side side, qd_tt_contraction *plan) {
    qd_tt_half *half = &plan->halves[side];
    bool is_shared = side == plan->shared;
    if (half->n_cores == 1 && (is_shared ? side == QD_TT_RIGHT : layout->core_dtype == QD_F32)) return 0;
    uint64_t n_floats = half->n_cols * plan->rank;
    double cost = chain_cost(&layout->shape, side, plan);
    if (is_shared && side == QD_TT_LEFT) cost += TRANSPOSE_COST * (double)n_floats;
    uint64_t room = qd_min(MAX_KEPT_FLOATS, qd_area(qd_whole(layout->view)) / MIN_TABLE_PER_KEPT);
    bool keeps_all = half->n_keys <= qd_min(layout->view.n_rows / MIN_ROWS_PER_KEY, room / n_floats);
    half->n_kept = keeps_all ? half->n_keys : qd_min(half->n_keys, is_shared ? 1 : plan->n_stacked);
    return half->n_kept == half->n_keys ? cost * (double)half->n_keys / (double)layout->view.n_rows : cost;
}

static qd_tt_half half_of(const qd_tt_shape *shape, size_t first, size_t n_cores) {
    return (qd_tt_half){first, n_cores, qd_tt_product(shape->p + first, n_cores),
                        qd_tt_product(shape->q + first, n_cores)};
}

static candidate consider(const qd_tt_layout *layout, size_t split, qd_tt_side shared) {
    const qd_tt_shape *shape = &layout->shape;
    qd_tt_contraction plan = {
        {half_of(shape, 0, split), half_of(shape, split, shape->n_cores - split)}, shape->r[split], shared};
    uint64_t n_wide = plan.halves[shared].n_cols, n_lines = plan.halves[qd_tt_other(shared)].n_cols;
    plan.n_stacked = qd_max(1, qd_min(STACKED_LINES / n_lines, MAX_STACKED_FLOATS / (n_lines * n_wide)));
    double changes[] = {plan_half(layout, QD_TT_LEFT, &plan), plan_half(layout, QD_TT_RIGHT, &plan)};
    double last = ROW_COST + product_cost(n_lines, plan.rank, n_wide);
    if (shared == QD_TT_LEFT && n_lines > 1) last += TRANSPOSE_COST * (double)(n_lines * n_wide);

    /* Stacking saves loads of the shared matrix. */
    double stacking_gain = COPY_COST * (double)(plan.rank * n_wide);
    plan.sorted_by =
        changes[shared] + stacking_gain >= changes[qd_tt_other(shared)] ? shared : qd_tt_other(shared);

    /* Twice the speed counts the same for scattered rows as for consecutive ones. */
    double scattered = last + changes[QD_TT_LEFT] + changes[QD_TT_RIGHT];
    double consecutive =
        last + changes[QD_TT_LEFT] / (double)plan.halves[QD_TT_RIGHT].n_keys + changes[QD_TT_RIGHT];
    return (candidate){plan, scattered * (layout->is_reordered ? scattered : consecutive)};
}

qd_tt_contraction qd_tt_plan_contraction(const qd_tt_layout *layout) {
    candidate best = consider(layout, layout->shape.n_cores - 1, QD_TT_RIGHT);
    for (size_t split = layout->shape.n_cores - 1; split > 0; split--) {
        for (qd_tt_side shared = QD_TT_LEFT; shared <= QD_TT_RIGHT; shared++) {
            candidate next = consider(layout, split, shared);
            if (next.cost < best.cost) best = next;
        }
    }
    return best.plan;
}
