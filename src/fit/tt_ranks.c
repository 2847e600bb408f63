/* Chooses the ranks for given factors, from the singular values that a TT-SVD meets.
 *
 * Each cut drops the energy beyond its rank, and the errors add in squares. So a cut is solved once, at
 * the highest rank that can be afforded, and that solution serves every lower rank. The ranks are chosen
 * from the last to the first. The first follows from its cut's energies alone. For any other, each value
 * that is tried repeats the choice of those before it, so few values are tried: they double while that
 * helps, and then close in on the best. */
#include "tt_ranks.h"

#include "arithmetic.h"
#include "rows.h"
#include "tt_fit.h"
#include "tt_svd.h"

#include <math.h>

bool qd_tt_is_better(const qd_tt_goal *goal, const qd_tt_estimate *a, const qd_tt_estimate *b) {
    if (!a->n_bytes || !b->n_bytes) return a->n_bytes > 0;
    bool both_do = a->error <= goal->error && b->error <= goal->error;
    return both_do || a->error == b->error ? a->n_bytes < b->n_bytes : a->error < b->error;
}

uint64_t qd_tt_loaded_bytes(const qd_tt_layout *layout) {
    uint64_t n_bytes = qd_tt_stored_bytes(layout);
    if (n_bytes > QD_TT_MAX_SEARCHED_BYTES) return UINT64_MAX;
    return n_bytes + qd_tt_state_bytes(layout) + qd_tt_scratch_bytes(layout);
}

uint64_t qd_tt_memory_bytes(const qd_tt_layout *layout) {
    uint64_t n_bytes = qd_tt_loaded_bytes(layout);
    if (n_bytes == UINT64_MAX) return UINT64_MAX;
    return qd_add(n_bytes, qd_tt_fit_needs(layout).memory_bytes, &n_bytes) ? n_bytes : UINT64_MAX;
}

bool qd_tt_is_affordable(const qd_tt_goal *goal, const qd_tt_layout *layout) {
    return qd_tt_stored_bytes(layout) <= goal->max_bytes && qd_tt_memory_bytes(layout) < UINT64_MAX &&
           qd_tt_memory_bytes(layout) <= goal->memory_bytes;
}

/* Of the table's squared norm. A cut that seems to drop less than this shows only its own rounding. */
#define UNRESOLVED 1e-7

enum { RANK_PRECISION = 8 }; /* a search among ranks ends within this fraction of the rank */

/* The choice of rank k. The later ones are in `layout`. */
typedef struct {
    qd_fitting fitting;
    const qd_tt_goal *goal;
    qd_tt_layout layout;
    double total, dropped; /* squared norms: of the table, and of what the later cuts lost */
    size_t k;
    qd_tt_cut cut;
    uint64_t least, most;
    double remaining; /* the squared norm of what this cut is given */
} choice;

static qd_status choose(choice *c, qd_tt_shape sample, qd_tt_estimate *best);

/* The ranks before it are the least that can carry it. */
static qd_tt_layout with_rank(const choice *c, uint64_t rank) {
    qd_tt_layout layout = c->layout;
    qd_tt_shape *shape = &layout.shape;
    shape->r[c->k] = rank;
    for (size_t k = c->k - 1; k > 0; k--)
        shape->r[k] = qd_ceil_div(shape->r[k + 1], shape->p[k] * shape->q[k]);
    return layout;
}

static bool can_afford(const choice *c, uint64_t rank) {
    qd_tt_layout layout = with_rank(c, rank);
    qd_tt_cut cut = c->cut;
    cut.rank = rank;
    return qd_tt_cut_bytes(&cut) <= c->fitting.memory_bytes && qd_tt_is_affordable(c->goal, &layout);
}

static uint64_t highest_affordable(const choice *c) {
    uint64_t low = c->least, high = qd_min(c->cut.order, QD_TT_MAX_RANK);
    while (low < high) {
        uint64_t middle = high - (high - low) / 2;
        if (can_afford(c, middle))
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

static double dropped_at(const choice *c, uint64_t rank) {
    double dropped = c->remaining;
    for (uint64_t i = 0; i < rank; i++) dropped -= c->cut.energies[i];
    return c->dropped + (dropped > UNRESOLVED * c->total ? dropped : 0);
}

/* If the cuts before it lose nothing. Rounding a core adds noise in proportion to what is kept. */
static double error_at(const choice *c, uint64_t rank) {
    if (c->total == 0) return 0;
    qd_dtype dtype = c->layout.core_dtype;
    double noise = dtype == QD_I8 ? 7e-3 : dtype == QD_F16 ? 2e-4 : 0, lost = dropped_at(c, rank) / c->total;
    return sqrt(lost + (1 - lost) * noise * noise * (double)c->layout.shape.n_cores);
}

/* The lowest rank whose error is at most this, or else the highest. */
static uint64_t lowest_within(const choice *c, double error) {
    uint64_t low = c->least, high = c->most;
    while (low < high) {
        uint64_t middle = low + (high - low) / 2;
        if (error_at(c, middle) <= error)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

/* Chooses the ranks before it, and keeps the result if it is better. */
static qd_status try_rank(choice *c, uint64_t rank, uint64_t held_bytes, qd_tt_estimate *best,
                          bool *is_better) {
    c->cut.rank = rank;
    qd_table rest = qd_tt_cut_rest(&c->cut);
    choice next = {.fitting = {.team = c->fitting.team,
                               .table = &rest,
                               .memory_bytes = c->fitting.memory_bytes - held_bytes},
                   .goal = c->goal,
                   .layout = with_rank(c, rank),
                   .total = c->total,
                   .dropped = dropped_at(c, rank)};
    qd_tt_estimate found;
    QD_TRY(choose(&next, qd_tt_cut_rest_shape(&c->cut), &found));
    *is_better = qd_tt_is_better(c->goal, &found, best);
    if (*is_better) *best = found;
    return QD_OK;
}

/* Doubles the rank while that helps, and then narrows in on the best from both sides. */
static qd_status try_ranks(choice *c, qd_tt_estimate *best) {
    uint64_t held_bytes = qd_tt_cut_held_bytes(&c->cut), below = c->least - 1, rank = c->least, above = 0;
    bool is_better;
    QD_TRY(try_rank(c, rank, held_bytes, best, &is_better));
    while (!above && rank < c->most) {
        uint64_t next = qd_min(2 * rank, c->most);
        QD_TRY(try_rank(c, next, held_bytes, best, &is_better));
        if (is_better) {
            below = rank;
            rank = next;
        } else {
            above = next;
        }
    }
    for (above = qd_max(above, rank);
         qd_max(above - rank, rank - below) > qd_max(1, rank / RANK_PRECISION);) {
        uint64_t next = (rank + (above - rank > rank - below ? above : below)) / 2;
        QD_TRY(try_rank(c, next, held_bytes, best, &is_better));
        if (is_better) {
            *(next > rank ? &below : &above) = rank;
            rank = next;
        } else {
            *(next > rank ? &above : &below) = next;
        }
    }
    return QD_OK;
}

static qd_status choose_from_energies(choice *c, qd_tt_estimate *best) {
    c->remaining = c->cut.energies[c->most];
    if (c->k + 1 == c->layout.shape.n_cores) c->total = c->remaining;
    c->most = lowest_within(c, error_at(c, c->most));
    uint64_t enough = lowest_within(c, c->goal->error);
    if (c->k > 1) {
        if (c->goal->error > 0) c->least = enough;
        return try_ranks(c, best);
    }
    qd_tt_layout layout = with_rank(c, enough);
    if (qd_tt_is_affordable(c->goal, &layout))
        *best = (qd_tt_estimate){
            .layout = layout, .n_bytes = qd_tt_stored_bytes(&layout), .error = error_at(c, enough)};
    return QD_OK;
}

static qd_status choose(choice *c, qd_tt_shape sample, qd_tt_estimate *best) {
    const qd_tt_shape *shape = &c->layout.shape;
    *best = (qd_tt_estimate){0};
    c->k = sample.n_cores - 1;
    c->least = qd_ceil_div(shape->r[c->k + 1], shape->p[c->k] * shape->q[c->k]);
    c->cut = qd_tt_cut_of(c->fitting.table, &sample);
    if (c->least > c->cut.order || !can_afford(c, c->least)) return QD_OK;
    c->cut.rank = c->most = highest_affordable(c);
    qd_status status = qd_tt_cut_solve(&c->cut, c->fitting, false, NULL);
    if (status == QD_OK) status = choose_from_energies(c, best);
    qd_tt_cut_close(&c->cut);
    return status;
}

qd_status qd_tt_choose_ranks(qd_fitting fitting, const qd_tt_shape *sample, const qd_tt_layout *layout,
                             const qd_tt_goal *goal, qd_tt_estimate *best) {
    return choose(&(choice){.fitting = fitting, .goal = goal, .layout = *layout}, *sample, best);
}
