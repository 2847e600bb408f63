/* How far apart two arrays' values are, whatever their types. No difference is too small to count. */
#ifndef QD_GAPS_H
#define QD_GAPS_H

#include "scheme.h"

/* Starts as zeros. NaN equals NaN, and 0 equals -0. */
typedef struct {
    uint64_t n_differing;
    double largest;        /* infinite where only one side is finite */
    bool exceeds_rounding; /* they differ even with computed values rounded to their tensor's type */
} qd_gap;

static inline void qd_gap_add(qd_gap *total, qd_gap gap) {
    total->n_differing += gap.n_differing;
    if (gap.largest > total->largest) total->largest = gap.largest;
    total->exceeds_rounding |= gap.exceeds_rounding;
}

typedef struct {
    const void *bytes;
    qd_dtype dtype;
} qd_typed_values;

/* Real numbers of 8 bits or more can be compared with each other, and any other type with itself. */
bool qd_are_comparable(qd_dtype first, qd_dtype second);

/* Adds to the sums, in which the first is the source, and to the gap. */
void qd_measure_gap(qd_typed_values first, qd_typed_values second, uint64_t n_values, qd_error_sums *sums,
                    qd_gap *gap);

/* Whether F32 values, rounded to the type of the stored ones, have their bytes. */
bool qd_rounds_to(const float *values, qd_typed_values stored, uint64_t n_values);

#endif
