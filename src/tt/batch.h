/* Rows that are decoded together, and the order that lets them share most work. */
#ifndef QD_TT_BATCH_H
#define QD_TT_BATCH_H

#include "halves.h"

enum { QD_TT_INDEX_BITS = 12, QD_TT_BATCH_ROWS = 1 << QD_TT_INDEX_BITS };

typedef struct {
    uint64_t keys[QD_TT_BATCH_ROWS][2]; /* of each row's two halves */
    uint64_t queue[QD_TT_BATCH_ROWS];   /* the rows to compute: their indices, in the low bits */
    uint64_t spare[QD_TT_BATCH_ROWS];
} qd_tt_batch;

static inline size_t qd_tt_queued(const qd_tt_batch *batch, size_t position) {
    return batch->queue[position] % QD_TT_BATCH_ROWS;
}

/* Brings rows with one key of the half plan.sorted_by together, and then keys with the same inner slice. */
void qd_tt_sort_batch(const qd_tt_train *train, qd_tt_batch *batch, size_t n_queued);

#endif
