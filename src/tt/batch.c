#include "batch.h"

#include <string.h>

enum { RADIX_BITS = 8, RADIX = 1 << RADIX_BITS, FEW_ROWS = 32 };

static void insertion_sort(uint64_t *queue, size_t n_queued) {
    for (size_t i = 1; i < n_queued; i++) {
        uint64_t entry = queue[i];
        size_t at = i;
        for (; at > 0 && queue[at - 1] > entry; at--) queue[at] = queue[at - 1];
        queue[at] = entry;
    }
}

static void sort_by_digit(qd_tt_batch *batch, size_t n_queued, unsigned shift) {
    uint32_t starts[RADIX + 1] = {0};
    for (size_t i = 0; i < n_queued; i++) starts[(batch->queue[i] >> shift) % RADIX + 1]++;
    for (size_t digit = 1; digit < RADIX; digit++) starts[digit] += starts[digit - 1];
    for (size_t i = 0; i < n_queued; i++)
        batch->spare[starts[(batch->queue[i] >> shift) % RADIX]++] = batch->queue[i];
    memcpy(batch->queue, batch->spare, n_queued * sizeof *batch->queue);
}

void qd_tt_sort_batch(const qd_tt_train *train, qd_tt_batch *batch, size_t n_queued) {
    qd_tt_side side = train->plan.sorted_by;
    const qd_tt_half *half = &train->plan.halves[side];
    if (half->n_keys == 1 || n_queued < 2) return;

    /* The slice next to the split is the largest as a rule. On the left its digit comes last in the key. */
    uint64_t n_inner = side == QD_TT_LEFT ? train->layout.shape.p[half->n_cores - 1] : 1;
    uint64_t n_outer = half->n_keys / n_inner;
    for (size_t i = 0; i < n_queued; i++) {
        uint64_t key = batch->keys[qd_tt_queued(batch, i)][side];
        batch->queue[i] |= (key % n_inner * n_outer + key / n_inner) << QD_TT_INDEX_BITS;
    }
    if (n_queued <= FEW_ROWS) insertion_sort(batch->queue, n_queued);
    for (unsigned shift = 0; n_queued > FEW_ROWS && (half->n_keys - 1) >> shift; shift += RADIX_BITS)
        sort_by_digit(batch, n_queued, QD_TT_INDEX_BITS + shift);
}
