/* A multiple-choice knapsack, solved greedily: of all moves to a larger offer that fit, the one that saves
 * the most cost for a byte is made, until none is left. That is the optimum but for the last few items.
 *
 * With few items, a gap may be left that no move fits. Two items are then changed at once, as cheaply as will
 * close it. */
#include "budget.h"

#include <math.h>

typedef struct {
    qd_item *item;
    size_t offer;
    int64_t n_bytes; /* that it adds */
    double cost;     /* likewise */
} move;

qd_offer qd_total_offer(const qd_item *items, size_t n_items) {
    qd_offer total = {0};
    for (const qd_item *item = items; item < items + n_items; item++) {
        total.n_bytes += item->offers[item->chosen].n_bytes;
        total.cost += item->offers[item->chosen].cost;
    }
    return total;
}

/* Walks every offer of every item. Start with zeros. */
static bool next_move(qd_item *items, size_t n_items, move *m) {
    if (!m->item)
        *m = (move){.item = items};
    else if (++m->offer == m->item->n_offers)
        *m = (move){.item = m->item + 1};
    if (m->item == items + n_items) return false;
    const qd_offer *from = &m->item->offers[m->item->chosen], *to = &m->item->offers[m->offer];
    m->n_bytes = (int64_t)to->n_bytes - (int64_t)from->n_bytes;
    m->cost = to->cost - from->cost;
    return true;
}

void qd_choose_smallest(qd_item *items, size_t n_items) {
    for (move m = {0}; n_items && next_move(items, n_items, &m);)
        if (m.n_bytes < 0 || (m.n_bytes == 0 && m.cost < 0)) m.item->chosen = m.offer;
}

static bool make_best_move(qd_item *items, size_t n_items, int64_t *n_left) {
    move best = {0};
    double best_gain = 0;
    for (move m = {0}; next_move(items, n_items, &m);) {
        if (m.cost >= 0 || m.n_bytes > *n_left) continue;
        double gain = m.n_bytes > 0 ? -m.cost / (double)m.n_bytes : INFINITY;
        if (gain <= best_gain) continue;
        best = m;
        best_gain = gain;
    }
    if (!best.item) return false;
    best.item->chosen = best.offer;
    *n_left -= best.n_bytes;
    return true;
}

static void close_gap(qd_item *items, size_t n_items, int64_t n_left, int64_t slack_bytes) {
    move best[2] = {{.cost = INFINITY}, {0}};
    for (move up = {0}; next_move(items, n_items, &up);) {
        for (move other = {0}; up.n_bytes > 0 && next_move(items, n_items, &other);) {
            int64_t gap = n_left - up.n_bytes - other.n_bytes;
            if (other.item == up.item || gap < 0 || gap > slack_bytes) continue;
            if (up.cost + other.cost >= best[0].cost + best[1].cost) continue;
            best[0] = up;
            best[1] = other;
        }
    }
    for (size_t i = 0; i < 2 && best[0].item; i++) best[i].item->chosen = best[i].offer;
}

void qd_fill_budget(qd_item *items, size_t n_items, uint64_t budget_bytes, uint64_t slack_bytes) {
    int64_t n_left = (int64_t)(budget_bytes - qd_total_offer(items, n_items).n_bytes);
    if (n_items == 0) return;
    while (make_best_move(items, n_items, &n_left)) continue;
    if (n_left > (int64_t)slack_bytes) close_gap(items, n_items, n_left, (int64_t)slack_bytes);
}
