#include "tt_candidates.h"

#include "arithmetic.h"

enum {
    USUAL_CORES = 3,
    MAX_QUICK_ORDER = 1280, /* of a Gram matrix that is solved many times */
    MAX_BLOCK_ROWS = 512,
    MIN_BLOCKS = 4,
};

typedef struct {
    const qd_tt_request *request;
    uint64_t max_bytes;
    qd_tt_candidates *candidates;
} listing;

/* Near-equal factors stand in where `shape` has none. */
static qd_tt_layout complete(const listing *l, qd_tt_shape shape) {
    qd_tt_layout layout = l->request->layout;
    qd_tt_suggest_shape(&shape, layout.view);
    size_t n_row_digits = 0;
    for (size_t k = 0; k <= QD_TT_MAX_CORES; k++) shape.r[k] = 1;
    for (size_t k = 0; k < shape.n_cores; k++) n_row_digits += shape.p[k] > 1;
    layout.shape = shape;
    /* With one digit, every order of the rows gives the same error. */
    layout.is_reordered &= n_row_digits > 1;
    return layout;
}

static void add(const listing *l, qd_tt_shape shape) {
    l->candidates->items[l->candidates->count++] = complete(l, shape);
}

static void put_all_in_one(uint64_t *factors, size_t n_cores, size_t k, uint64_t n) {
    for (size_t i = 0; i < n_cores; i++) factors[i] = i == k ? n : 1;
}

/* With all columns in the first core, the train is a codebook: a few vectors for each block of rows. */
static void add_codebooks(const listing *l, qd_tt_shape shape) {
    const qd_tt_layout *layout = &l->request->layout;
    uint64_t n_rows = layout->view.n_rows, last = shape.n_cores - 1;
    /* The size of block at which the budget holds one whole vector for each. */
    uint64_t usual_rows = qd_ceil_div(qd_dtype_bytes(layout->core_dtype, qd_area(qd_whole(layout->view))),
                                      qd_max(1, l->max_bytes));
    usual_rows = qd_min(usual_rows, MAX_BLOCK_ROWS);
    /* 2, 3, 4, 6, 8, 12 and so on */
    for (uint64_t n = 2; n <= qd_min(MAX_BLOCK_ROWS, n_rows / MIN_BLOCKS); n += n & (n - 1) ? n / 3 : n / 2) {
        bool is_power_of_two = (n & (n - 1)) == 0, is_near = 4 * n >= usual_rows && n <= 2 * usual_rows;
        bool has_ratio = l->request->ratio > 0;
        if ((has_ratio && !is_near) || (!is_power_of_two && !(has_ratio && layout->is_reordered))) continue;
        put_all_in_one(shape.p, shape.n_cores, last - 1, qd_ceil_div(n_rows, n));
        shape.p[last] = n;
        add(l, shape);
    }
}

static bool is_quick(const qd_tt_layout *layout) {
    const qd_tt_shape *shape = &layout->shape;
    return shape->p[shape->n_cores - 1] * shape->q[shape->n_cores - 1] <= MAX_QUICK_ORDER;
}

static void add_any_factors(const listing *l) {
    qd_extent view = l->request->layout.view;
    add(l, (qd_tt_shape){2, .p = {view.n_rows, 1}, .q = {1, view.n_cols}});
    add_codebooks(l, (qd_tt_shape){USUAL_CORES, .q = {view.n_cols, 1, 1}});
    qd_tt_layout two = complete(l, (qd_tt_shape){2}), usual = complete(l, (qd_tt_shape){USUAL_CORES});
    if (is_quick(&two)) add(l, two.shape);
    add(l, usual.shape);
    /* Four cores take far longer to search, and are for where three are too large. */
    if (!is_quick(&usual) || qd_tt_stored_bytes(&usual) > l->max_bytes)
        add(l, (qd_tt_shape){QD_TT_MAX_CORES});
}

void qd_tt_list_candidates(const qd_tt_request *request, uint64_t max_bytes, qd_tt_candidates *candidates) {
    listing l = {request, max_bytes, candidates};
    qd_tt_shape given = request->layout.shape;
    qd_extent view = request->layout.view;
    candidates->count = 0;
    if (given.n_cores == 0) {
        add_any_factors(&l);
        return;
    }
    add(&l, given);
    for (size_t k = 0; k < given.n_cores && !(given.p[0] && given.q[0]); k++) {
        qd_tt_shape shape = given;
        put_all_in_one(given.p[0] ? shape.q : shape.p, given.n_cores, k,
                       given.p[0] ? view.n_cols : view.n_rows);
        add(&l, shape);
    }
    if (!given.p[0] && given.n_cores >= USUAL_CORES && given.q[0] >= view.n_cols) add_codebooks(&l, given);
}
