/* The search for a train's shape.
 *
 *  1. The candidates are a short list of factors, which depends on the request alone: a plain low-rank
 *     product, codebooks with blocks of several sizes, and near-equal factors for two to four cores.
 *  2. Members take turns at the candidates. Each is judged by one member alone, on a sample of the rows, by
 *     choosing its best ranks (tt_ranks.h). One that reorders rows has its sample clustered first.
 *  3. The team merges the estimates, and every member picks the same best one.
 *
 * No sum crosses members, so the choice does not depend on the team's size. */
#include "tt_search.h"

#include "arena.h"
#include "arithmetic.h"
#include "tt_cluster.h"
#include "tt_svd.h"

#include <math.h>
#include <stdlib.h>

enum { MAX_CANDIDATES = 24 };

typedef struct {
    size_t count;
    qd_tt_layout items[MAX_CANDIDATES]; /* of rank 1 */
} candidate_list;

enum {
    USUAL_CORES = 3,
    MAX_QUICK_ORDER = 1280, /* of a Gram matrix that is solved many times */
    MAX_BLOCK_ROWS = 512,
    MIN_BLOCKS = 4,
};

typedef struct {
    const qd_tt_request *request;
    uint64_t max_bytes;
    candidate_list *candidates;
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

static void add_candidate(const listing *l, qd_tt_shape shape) {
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
        add_candidate(l, shape);
    }
}

static bool is_quick(const qd_tt_layout *layout) {
    const qd_tt_shape *shape = &layout->shape;
    return shape->p[shape->n_cores - 1] * shape->q[shape->n_cores - 1] <= MAX_QUICK_ORDER;
}

static void add_any_factors(const listing *l) {
    qd_extent view = l->request->layout.view;
    add_candidate(l, (qd_tt_shape){.n_cores = 2, .p = {view.n_rows, 1}, .q = {1, view.n_cols}});
    add_codebooks(l, (qd_tt_shape){.n_cores = USUAL_CORES, .q = {view.n_cols, 1, 1}});
    qd_tt_layout two = complete(l, (qd_tt_shape){.n_cores = 2}),
                 usual = complete(l, (qd_tt_shape){.n_cores = USUAL_CORES});
    if (is_quick(&two)) add_candidate(l, two.shape);
    add_candidate(l, usual.shape);
    /* Four cores take far longer to search, and are for where three are too large. */
    if (!is_quick(&usual) || qd_tt_stored_bytes(&usual) > l->max_bytes)
        add_candidate(l, (qd_tt_shape){.n_cores = QD_TT_MAX_CORES});
}

/* At least one. They keep the request's p and q, and may be larger than `max_bytes`. */
static void list_candidates(const qd_tt_request *request, uint64_t max_bytes, candidate_list *candidates) {
    listing l = {.request = request, .max_bytes = max_bytes, .candidates = candidates};
    qd_tt_shape given = request->layout.shape;
    qd_extent view = request->layout.view;
    candidates->count = 0;
    if (given.n_cores == 0) {
        add_any_factors(&l);
        return;
    }
    add_candidate(&l, given);
    for (size_t k = 0; k < given.n_cores && !(given.p[0] && given.q[0]); k++) {
        qd_tt_shape shape = given;
        put_all_in_one(given.p[0] ? shape.q : shape.p, given.n_cores, k,
                       given.p[0] ? view.n_cols : view.n_rows);
        add_candidate(&l, shape);
    }
    if (!given.p[0] && given.n_cores >= USUAL_CORES && given.q[0] >= view.n_cols) add_codebooks(&l, given);
}

uint64_t qd_tt_smallest_train_bytes(const qd_tt_request *request, uint64_t max_bytes) {
    candidate_list candidates;
    list_candidates(request, max_bytes, &candidates);
    uint64_t n_bytes = UINT64_MAX;
    for (size_t i = 0; i < candidates.count; i++)
        n_bytes = qd_min(n_bytes, qd_tt_stored_bytes(&candidates.items[i]));
    return n_bytes;
}

/* A part of a table that has about the same error at the same ranks: the rows with some values of one digit.
 * The other cores keep their sizes, and the Gram matrices merely sum fewer terms. */
typedef struct {
    qd_tt_shape shape;
    qd_extent extent;
    uint64_t n_values, n_kept; /* of the digit */
    uint64_t stride;           /* rows from one value to the next */
    uint64_t n_runs;           /* of neighbouring values, evenly spread */
    const qd_table *source;
} row_sample;

enum {
    SAMPLE_FLOATS = 1 << 23,
    MIN_TERMS_A_COLUMN = 8, /* with fewer, a Gram matrix shows structure that the table lacks */
    MIN_KEPT_SLICES = 32,   /* p * q of the sampled core */
    INNER_PREFERENCE = 4,   /* sampling an inner digit thins the Gram matrices at both ends */
    FEW_RUNS = 32,
    MANY_RUNS = 512,
};

static size_t sampled_digit(const qd_tt_shape *shape) {
    size_t best = 0;
    for (uint64_t k = 0, most = 0; k < shape->n_cores; k++) {
        uint64_t weight = shape->p[k] * (k > 0 && k + 1 < shape->n_cores ? INNER_PREFERENCE : 1);
        if (weight > most) {
            most = weight;
            best = k;
        }
    }
    return best;
}

static uint64_t values_to_keep(const qd_tt_layout *layout, size_t digit) {
    const qd_tt_shape *shape = &layout->shape;
    double n_floats = SAMPLE_FLOATS;
    for (size_t k = 0; k < shape->n_cores; k++)
        if (k != digit)
            n_floats = fmax(n_floats, MIN_TERMS_A_COLUMN * pow((double)(shape->p[k] * shape->q[k]), 2));
    double share = fmin(1, n_floats / (double)qd_area(qd_whole(layout->view)));
    uint64_t n_kept = (uint64_t)ceil(share * (double)shape->p[digit]);
    return qd_min(shape->p[digit], qd_max(n_kept, qd_ceil_div(MIN_KEPT_SLICES, shape->q[digit])));
}

/* Rises with `row`. */
static uint64_t source_row(const row_sample *s, uint64_t row) {
    uint64_t outer = row / s->stride / s->n_kept, kept = row / s->stride % s->n_kept;
    uint64_t run = kept * s->n_runs / s->n_kept;
    uint64_t value = kept + (s->n_values - s->n_kept) * (2 * run + 1) / (2 * s->n_runs);
    return (outer * s->n_values + value) * s->stride + row % s->stride;
}

static uint64_t rows_before_padding(const row_sample *s, uint64_t n_source_rows) {
    uint64_t low = 0, high = qd_tt_product(s->shape.p, s->shape.n_cores);
    while (low < high) {
        uint64_t middle = low + (high - low) / 2;
        if (source_row(s, middle) < n_source_rows)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* A small table is its own sample. If rows are to be reordered, the runs are few and long. */
static row_sample sample_of(const qd_tt_layout *layout, bool keeps_neighbours) {
    const qd_tt_shape *shape = &layout->shape;
    size_t digit = sampled_digit(shape);
    row_sample s = {.shape = *shape,
                    .extent = layout->view,
                    .n_values = shape->p[digit],
                    .n_kept = values_to_keep(layout, digit),
                    .stride = qd_tt_product(shape->p + digit + 1, shape->n_cores - digit - 1)};
    /* Factors with much padding could leave a sample of nothing else. */
    if (s.n_values * s.stride / 2 > layout->view.n_rows) s.n_kept = s.n_values;
    s.n_runs = qd_min(s.n_kept, keeps_neighbours ? FEW_RUNS : MANY_RUNS);
    s.shape.p[digit] = s.n_kept;
    s.extent.n_rows = rows_before_padding(&s, layout->view.n_rows);
    return s;
}

static qd_status read_sample(const qd_table *table, uint64_t first_row, uint64_t n_rows, float *values) {
    const row_sample *s = table->context;
    for (uint64_t i = 0, n; i < n_rows; i += n) {
        uint64_t first = source_row(s, first_row + i);
        for (n = 1; i + n < n_rows && source_row(s, first_row + i + n) == first + n;) n++;
        QD_TRY(s->source->read(s->source, first, n, values + i * table->extent.n_cols));
    }
    return QD_OK;
}

/* The table points to `sample`. */
static qd_table sample_table(row_sample *sample, const qd_table *source) {
    sample->source = source;
    return (qd_table){.extent = sample->extent, .read = read_sample, .context = sample};
}

enum {
    CLUSTER_ROUNDS = 2, /* enough to rank the candidates */
    PASSES_A_CANDIDATE = 6,
};

/* A candidate whose sweep needs more is tried only if the memory is there anyway. */
#define USUAL_SWEEP_BYTES (32 * QD_MIB)

typedef struct {
    qd_fitting fitting;
    const qd_tt_goal *goal;
    bool is_presorted;
    candidate_list candidates;
    qd_tt_estimate estimates[MAX_CANDIDATES];
} search;

static bool needs_presorting(const candidate_list *candidates) {
    for (const qd_tt_layout *layout = candidates->items; layout < candidates->items + candidates->count;
         layout++)
        if (layout->is_reordered && sample_of(layout, true).extent.n_rows < layout->view.n_rows) return true;
    return false;
}

/* The same rank everywhere, as high as `max_bytes` allows. */
static qd_tt_layout grown(qd_tt_layout layout, uint64_t max_bytes) {
    for (uint64_t rank = 0, step = QD_TT_MAX_RANK; step > 0; step /= 2) {
        qd_tt_layout larger = layout;
        for (size_t k = 1; k < layout.shape.n_cores; k++)
            larger.shape.r[k] = qd_min(rank + step, QD_TT_MAX_RANK);
        qd_tt_limit_ranks(&larger.shape);
        if (qd_tt_stored_bytes(&larger) <= qd_min(max_bytes, QD_TT_MAX_SEARCHED_BYTES)) {
            layout = larger;
            rank += step;
        }
    }
    return layout;
}

/* To judge a candidate at rank 1. */
static uint64_t judging_bytes(const qd_tt_layout *layout, bool is_presorted) {
    row_sample sample = sample_of(layout, is_presorted);
    uint64_t n_bytes = qd_tt_sweep_bytes(&sample.shape);
    if (n_bytes == UINT64_MAX || !layout->is_reordered) return n_bytes;
    return sample.extent.n_rows * sizeof(uint32_t) + qd_max(n_bytes, qd_tt_cluster_bytes(sample.extent));
}

qd_fit_needs qd_tt_search_needs(const qd_tt_request *request, uint64_t max_bytes) {
    candidate_list candidates;
    list_candidates(request, max_bytes, &candidates);
    qd_extent view = request->layout.view;
    bool is_presorted = needs_presorting(&candidates);
    uint64_t order_bytes = is_presorted ? view.n_rows * sizeof(uint32_t) : 0;
    uint64_t least_bytes = UINT64_MAX,
             wanted_bytes = is_presorted ? order_bytes + qd_tt_cluster_bytes(view) : 0;
    qd_fit_needs needs = {.n_passes = is_presorted ? qd_tt_presort_passes(view) : 0};
    for (const qd_tt_layout *layout = candidates.items; layout < candidates.items + candidates.count;
         layout++) {
        uint64_t n_bytes = qd_max(judging_bytes(layout, is_presorted), qd_tt_memory_bytes(layout));
        if (n_bytes == UINT64_MAX || (request->ratio > 0 && qd_tt_stored_bytes(layout) > max_bytes)) continue;
        n_bytes = qd_max(n_bytes, order_bytes + judging_bytes(layout, is_presorted));
        /* A ratio promises its bytes to the cores, so too little memory must not quietly shrink them. */
        qd_tt_layout largest = request->ratio > 0 ? grown(*layout, max_bytes) : *layout;
        least_bytes =
            qd_min(least_bytes, n_bytes + qd_tt_loaded_bytes(&largest) - qd_tt_loaded_bytes(layout));
        if (qd_tt_sweep_bytes(&largest.shape) <= USUAL_SWEEP_BYTES)
            wanted_bytes = qd_max(wanted_bytes, qd_max(n_bytes, qd_tt_memory_bytes(&largest)));
        needs.reads_at_random |= layout->is_reordered;
        needs.n_passes +=
            PASSES_A_CANDIDATE * (double)sample_of(layout, is_presorted).extent.n_rows / (double)view.n_rows;
    }
    needs.memory_bytes = qd_max(least_bytes, wanted_bytes);
    return needs;
}

static qd_status judge_reordered(const search *s, qd_fitting alone, const qd_tt_shape *sample, size_t i,
                                 qd_tt_estimate *estimate) {
    uint64_t n_rows = alone.table->extent.n_rows;
    uint32_t *rows = calloc(n_rows + 1, sizeof *rows);
    QD_NEED(rows);
    qd_picked_rows picked = {.source = alone.table, .rows = rows};
    qd_table ordered = qd_table_of_picked(&picked, n_rows);
    qd_fitting fitting = {
        .team = alone.team, .table = &ordered, .memory_bytes = alone.memory_bytes - n_rows * sizeof *rows};
    qd_status status = qd_tt_cluster(alone, sample, CLUSTER_ROUNDS, rows);
    if (status == QD_OK)
        status = qd_tt_choose_ranks(fitting, sample, &s->candidates.items[i], s->goal, estimate);
    free(rows);
    return status;
}

static qd_status judge_share(search *s) {
    const qd_team *team = s->fitting.team;
    for (size_t i = team->index; i < s->candidates.count; i += team->size) {
        const qd_tt_layout *layout = &s->candidates.items[i];
        if (!qd_tt_is_affordable(s->goal, layout) ||
            judging_bytes(layout, s->is_presorted) > s->fitting.memory_bytes)
            continue;
        row_sample sample = sample_of(layout, s->is_presorted);
        qd_table table = sample_table(&sample, s->fitting.table);
        qd_fitting alone = {
            .team = &(qd_team){.size = 1}, .table = &table, .memory_bytes = s->fitting.memory_bytes};
        QD_TRY(layout->is_reordered
                   ? judge_reordered(s, alone, &sample.shape, i, &s->estimates[i])
                   : qd_tt_choose_ranks(alone, &sample.shape, layout, s->goal, &s->estimates[i]));
    }
    return QD_OK;
}

static qd_status judge_all(search *s) {
    return qd_team_merge(s->fitting.team, judge_share(s), s->estimates, sizeof s->estimates);
}

/* A row's nearest neighbours would be missing from a random sample, and clustering would seem of less use. */
static qd_status judge_presorted(search *s) {
    qd_fitting whole = s->fitting;
    uint64_t n_rows = whole.table->extent.n_rows;
    uint32_t *rows = calloc(n_rows, sizeof *rows);
    qd_picked_rows picked = {.source = whole.table, .rows = rows};
    qd_table sorted = qd_table_of_picked(&picked, n_rows);
    s->fitting = (qd_fitting){
        .team = whole.team, .table = &sorted, .memory_bytes = whole.memory_bytes - n_rows * sizeof *rows};
    qd_status status = qd_team_agree(whole.team, rows ? QD_OK : qd_fail_memory());
    if (status == QD_OK) status = qd_tt_presort(whole, rows);
    if (status == QD_OK) status = judge_all(s);
    s->fitting = whole;
    free(rows);
    return status;
}

qd_status qd_tt_search(qd_fitting fitting, const qd_tt_request *request, const qd_tt_goal *goal,
                       qd_tt_estimate *best) {
    search s = {.fitting = fitting, .goal = goal};
    list_candidates(request, goal->max_bytes, &s.candidates);
    s.is_presorted = needs_presorting(&s.candidates);
    QD_TRY(s.is_presorted ? judge_presorted(&s) : judge_all(&s));
    *best = (qd_tt_estimate){0};
    for (size_t i = 0; i < s.candidates.count; i++)
        if (qd_tt_is_better(goal, &s.estimates[i], best)) *best = s.estimates[i];
    return QD_OK;
}
