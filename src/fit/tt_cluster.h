/* An order of a table's rows in which rows that share leading digits are alike. */
#ifndef QD_TT_CLUSTER_H
#define QD_TT_CLUSTER_H

#include "fitter.h"
#include "train.h"

/* The most that qd_tt_cluster allocates. */
uint64_t qd_tt_cluster_bytes(qd_extent view);

double qd_tt_cluster_passes(qd_extent view);

/* Collective. Gives every member the row of each slot. More rounds give tighter blocks of the last digit. */
qd_status qd_tt_cluster(qd_fitting fitting, const qd_tt_shape *shape, int n_rounds, uint32_t *rows);

/* Collective. The bisection alone, until neighbourhoods of about a thousand rows remain. It needs no more
 * memory than qd_tt_cluster. */
qd_status qd_tt_presort(qd_fitting fitting, uint32_t *rows);

double qd_tt_presort_passes(qd_extent view);

#endif
