/* A pass without tokens, which reads no weight and tells what a real one will observe and cost. Local. */
#ifndef QD_REHEARSAL_H
#define QD_REHEARSAL_H

#include "batch.h"

/* An input that a stage shows to its observer (batch.h). It holds no pointer, so it can be sent. */
typedef struct {
    uint32_t stage, expert, part;
    unsigned roles[QD_MAX_READERS];
    uint64_t n_cols, n_sets;
    bool has_hessian; /* of its own for each set, if any are wanted */
    /* Where its statistics go in the imatrix, or 0. */
    uint64_t sums_offsets[QD_MAX_READERS], count_offsets[QD_MAX_READERS], order_offset, factor_offset;
} qd_site;

static inline uint64_t qd_set_cols(const qd_site *site) {
    return site->n_cols / site->n_sets;
}

/* Starts as zeros. */
typedef struct {
    QD_LIST(qd_site) sites;                                           /* in their order */
    double n_products;                                                /* for a token, without the head's */
    uint64_t n_weights, most_cols, most_panel_values, most_site_cols; /* the last of one stage */
} qd_rehearsal;

/* `lists` is as qd_list_operands gives it. */
qd_status qd_rehearse(const qd_network *network, const qd_operands *lists, qd_rehearsal *rehearsal);

bool qd_site_has_role(const qd_site *site, unsigned role);

/* The multiplications a second that this rank's BLAS reaches, from a trial of some milliseconds. */
qd_status qd_measure_products(double *rate);

#endif
