/* The train is split in two. The left half's slices are multiplied from the left into a matrix of n_cols x
 * rank, and the right half's from the right into one of rank x n_cols. A row is the product of the two. A
 * key is the digits of a row that fall in one half, and the matrices of recent keys, or of all, are kept
 * in a thread's scratch.
 *
 * The plan is the cheapest of every split, with either half as the matrix that stacked rows share, by a
 * count of multiplications that depends on the layout alone. The split decides the rounding, so changing
 * how it is chosen changes the last bits of decoded archives. */
#include "halves.h"

#include "arithmetic.h"
#include "floats.h"
#include "matrices.h"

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
    return (qd_tt_half){.first_core = first,
                        .n_cores = n_cores,
                        .n_keys = qd_tt_product(shape->p + first, n_cores),
                        .n_cols = qd_tt_product(shape->q + first, n_cores)};
}

static candidate consider(const qd_tt_layout *layout, size_t split, qd_tt_side shared) {
    const qd_tt_shape *shape = &layout->shape;
    qd_tt_contraction plan = {
        .halves = {half_of(shape, 0, split), half_of(shape, split, shape->n_cores - split)},
        .rank = shape->r[split],
        .shared = shared};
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
    return (candidate){.plan = plan, .cost = scattered * (layout->is_reordered ? scattered : consecutive)};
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

/* F32 slices are used where they lie. */
static const void *widen(const qd_tt_train *train, size_t k, uint64_t digit, float *restrict room) {
    const qd_tt_shape *shape = &train->layout.shape;
    const uint8_t *slice = qd_tt_slice(train, k, digit);
    size_t n_values = shape->r[k] * shape->q[k] * shape->r[k + 1];
    if (train->layout.core_dtype == QD_F32) return slice;
    if (train->layout.core_dtype == QD_F16)
        qd_kernels()->convert(slice, QD_F16, room, QD_F32, n_values);
    else
        for (size_t i = 0; i < n_values; i++) room[i] = (float)(int8_t)slice[i];
    return room;
}

static void scale_columns(float *restrict matrix, size_t n_rows, size_t n_cols, const uint8_t *scales) {
    for (size_t row = 0; scales && row < n_rows; row++)
        for (size_t col = 0; col < n_cols; col++)
            matrix[row * n_cols + col] *= qd_load_float(scales, QD_F32, col);
}

static void scale_rows(float *restrict matrix, size_t n_rows, size_t n_cols, const uint8_t *scales) {
    for (size_t row = 0; scales && row < n_rows; row++)
        for (size_t col = 0; col < n_cols; col++)
            matrix[row * n_cols + col] *= qd_load_float(scales, QD_F32, row);
}

static void split_key(const qd_tt_train *train, qd_tt_side side, uint64_t key, uint64_t digits[]) {
    const qd_tt_half *half = &train->plan.halves[side];
    for (size_t k = half->first_core + half->n_cores - 1; k > half->first_core; k--) {
        digits[k] = key % train->layout.shape.p[k];
        key /= train->layout.shape.p[k];
    }
    digits[half->first_core] = key;
}

/* The scales at the split go with this half. */
static void make_left(const qd_tt_train *train, const uint64_t digits[], float *const steps[],
                      float *matrix) {
    const qd_tt_shape *shape = &train->layout.shape;
    size_t n_cores = train->plan.halves[QD_TT_LEFT].n_cores, n_rows = 1;
    bool is_transposed = train->plan.shared == QD_TT_LEFT;
    const void *so_far = NULL;
    for (size_t k = 0; k < n_cores; k++) {
        float *next = k + 1 == n_cores && !is_transposed ? matrix : steps[k % 2];
        if (k > 0)
            qd_multiply_dense((qd_product){.n_rows = n_rows,
                                           .n_terms = shape->r[k],
                                           .n_cols = shape->q[k] * shape->r[k + 1],
                                           .b = qd_tt_slice(train, k, digits[k]),
                                           .b_dtype = train->layout.core_dtype},
                              so_far, next);
        so_far = k > 0 ? next : widen(train, 0, digits[0], next);
        n_rows *= shape->q[k];
        scale_columns(next, n_rows, shape->r[k + 1], train->scales[k + 1]);
    }
    if (is_transposed) qd_transpose(so_far, n_rows, train->plan.rank, matrix);
}

static void make_right(const qd_tt_train *train, const uint64_t digits[], float *const steps[],
                       float *matrix) {
    const qd_tt_shape *shape = &train->layout.shape;
    size_t first = train->plan.halves[QD_TT_RIGHT].first_core, n_cols = 1;
    const void *so_far = NULL;
    for (size_t k = shape->n_cores; k-- > first;) {
        float *next = k == first ? matrix : steps[k % 2];
        if (so_far)
            qd_multiply_dense((qd_product){.n_rows = shape->r[k] * shape->q[k],
                                           .n_terms = shape->r[k + 1],
                                           .n_cols = n_cols,
                                           .b = so_far,
                                           .b_dtype = QD_F32},
                              widen(train, k, digits[k], steps[2]), next);
        so_far = so_far ? next : widen(train, k, digits[k], next);
        n_cols *= shape->q[k];
        if (k > first) scale_rows(next, shape->r[k], n_cols, train->scales[k]);
    }
}

const void *qd_tt_half_matrix(const qd_tt_train *train, qd_tt_side side, uint64_t key,
                              const qd_tt_workspace *work) {
    const qd_tt_half *half = &train->plan.halves[side];
    if (half->n_kept == 0) return qd_tt_slice(train, half->first_core, key);
    uint64_t *tags = work->kept[side].tags, index = *work->kept[side].latest;
    if (half->n_kept == half->n_keys)
        index = key;
    else if (tags[index] != key + 1)
        index = index + 1 < half->n_kept ? index + 1 : 0;
    *work->kept[side].latest = index;
    float *matrix = work->kept[side].matrices + index * half->n_cols * train->plan.rank;
    if (tags[index] == key + 1) return matrix;
    tags[index] = key + 1;
    uint64_t digits[QD_TT_MAX_CORES] = {0};
    split_key(train, side, key, digits);
    (side == QD_TT_LEFT ? make_left : make_right)(train, digits, work->steps, matrix);
    return matrix;
}
