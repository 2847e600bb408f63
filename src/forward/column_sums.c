#include "column_sums.h"

#include "arithmetic.h"

/* A word takes 44 bits of each sum, which leaves room for QD_MAX_SUMMED_SEQUENCES of them. */
#define LOW_UNIT 0x1p-38
#define HIGH_UNIT 0x1p6
#define LIMIT 0x1p50

enum { STRIP = 1024 };

bool qd_add_squares(qd_rows rows, uint64_t *words) {
    for (size_t s = 0; s < rows.n_sequences; s++) {
        for (uint64_t first = 0; first < rows.n_cols && rows.starts[s] < rows.starts[s + 1]; first += STRIP) {
            float sums[STRIP] = {0};
            uint64_t n = qd_min(STRIP, rows.n_cols - first);
            for (uint64_t row = rows.starts[s]; row < rows.starts[s + 1]; row++) {
                const float *values = qd_row(rows, row) + first;
                for (uint64_t i = 0; i < n; i++) sums[i] += values[i] * values[i];
            }
            for (uint64_t i = 0; i < n; i++) {
                if (!(sums[i] < LIMIT)) return false;
                uint64_t high = (uint64_t)(sums[i] / HIGH_UNIT);
                words[2 * (first + i)] += (uint64_t)((sums[i] - (double)high * HIGH_UNIT) / LOW_UNIT + 0.5);
                words[2 * (first + i) + 1] += high;
            }
        }
    }
    words[2 * rows.n_cols] += qd_count_rows(rows);
    return true;
}

uint64_t qd_read_sums(const uint64_t *words, uint64_t n_cols, float *sums) {
    for (uint64_t i = 0; i < n_cols; i++)
        sums[i] = (float)((double)words[2 * i] * LOW_UNIT + (double)words[2 * i + 1] * HIGH_UNIT);
    return words[2 * n_cols];
}
