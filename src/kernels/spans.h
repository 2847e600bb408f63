/* The search behind GGUF's block types. A span is 256 values, cut into groups that each have a step and
 * perhaps an offset:  value = step * level + offset.  Each vector lane works on a span of its own, so that no
 * sum crosses lanes, and a span's result does not depend on its neighbours or on the vectors' width. */
#ifndef QD_SPANS_H
#define QD_SPANS_H

#include "dtype.h"

#include <stddef.h>

enum { QD_SPAN = 256, QD_BATCH_SPANS = 16, QD_MAX_SPAN_GROUPS = 16, QD_MAX_SPAN_TRIALS = 12 };

/* How many levels beyond the lowest and the highest a trial puts a group's two ends. Without offsets, the
 * value of the largest magnitude is the lower end, whatever its sign, and `above` is not used. */
typedef struct {
    float below, above;
} qd_overhang;

typedef struct {
    size_t group;        /* 32; or, without offsets, 16 */
    int lowest, highest; /* levels; with offsets, from 0 */
    bool has_offsets;
    /* 0 if steps and offsets are F16 values. Otherwise they are whole multiples of a span's two F16 units,
     * and this is the furthest multiple: -128 for signed bytes, or 63 for those from 0. */
    int furthest_multiple;
    /* Large weights matter more to a model than their squared error says. So an error counts in proportion to
     * this plus the value's share of its group's largest magnitude, unless there is a measured importance. */
    float base_weight;
    size_t n_trials;
    qd_overhang trials[QD_MAX_SPAN_TRIALS];
} qd_span_search;

/* The last index is the span. Whatever stands for an F16 is one exactly, unless it is too large to be. */
typedef struct {
    uint8_t levels[QD_BATCH_SPANS][QD_SPAN]; /* less the lowest */
    float steps[QD_MAX_SPAN_GROUPS][QD_BATCH_SPANS],
        offsets[QD_MAX_SPAN_GROUPS][QD_BATCH_SPANS];          /* or multiples */
    float units[2][QD_BATCH_SPANS];                           /* of the steps, and of the negated offsets */
    float difference[QD_BATCH_SPANS], source[QD_BATCH_SPANS]; /* sums of squares */
} qd_span_codes;

#endif
