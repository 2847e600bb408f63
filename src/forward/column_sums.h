/* Sums of squares of an input's columns. Each sequence's own is added in fixed point, so the total does not
 * depend on how sequences are batched, or shared among ranks. Local. */
#ifndef QD_COLUMN_SUMS_H
#define QD_COLUMN_SUMS_H

#include "batch.h"

enum { QD_MAX_SUMMED_SEQUENCES = 1 << 20 };

/* Two words for each column, and then the number of rows. Those of several ranks add word by word. */
static inline uint64_t qd_sum_words(uint64_t n_cols) {
    return 2 * n_cols + 1;
}

/* Returns false if a value is not finite, or far larger than any that a sound model gives. */
bool qd_add_squares(qd_rows rows, uint64_t *words);

/* Returns the number of rows. */
uint64_t qd_read_sums(const uint64_t *words, uint64_t n_cols, float *sums);

#endif
