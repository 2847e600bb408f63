/* The types that a GGUF file's tensors could get, with the size and the estimated cost of each. */
#ifndef QD_OFFERS_H
#define QD_OFFERS_H

#include "budget.h"
#include "dictionary.h"
#include "plan.h"

/* Starts as zeros. An item has its tensor's name in GGUF. */
typedef struct {
    QD_LIST(qd_item) items;
    qd_dictionary indices;
    uint64_t n_bytes; /* of the items' tensors in the plan, with their padding */
} qd_offers;

/* `plan` is that of a recipe without a scheme, whose rules fix their tensors' types. It reads a few rows of
 * each tensor. */
qd_status qd_list_offers(const qd_plan *plan, const qd_recipe *recipe, uint64_t memory_bytes,
                         qd_offers *offers);
void qd_offers_free(qd_offers *offers);

/* NULL if the plan's target is no item's. */
qd_item *qd_item_of(const qd_offers *offers, const qd_tensor *target);

#endif
