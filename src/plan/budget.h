/* Choosing a type for each tensor, for the least cost within a number of bytes. */
#ifndef QD_BUDGET_H
#define QD_BUDGET_H

#include "spec.h"

#include <stddef.h>

enum { QD_MAX_OFFERS = 24 };

typedef struct {
    const qd_spec *spec;
    uint64_t n_bytes;
    double cost;
} qd_offer;

/* A tensor, or experts that must share a type. */
typedef struct {
    const char *name;
    qd_offer offers[QD_MAX_OFFERS];
    size_t n_offers, chosen;
} qd_item;

/* Of what is chosen. */
qd_offer qd_total_offer(const qd_item *items, size_t n_items);

void qd_choose_smallest(qd_item *items, size_t n_items);

/* Improves a choice that is within the budget, and leaves at most `slack_bytes` of it if it can. */
void qd_fill_budget(qd_item *items, size_t n_items, uint64_t budget_bytes, uint64_t slack_bytes);

#endif
