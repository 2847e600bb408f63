/* A part of a table that has about the same error at the same ranks: the rows with some values of one digit.
 * The other cores keep their sizes, and the Gram matrices merely sum fewer terms. */
#ifndef QD_TT_SAMPLE_H
#define QD_TT_SAMPLE_H

#include "table.h"
#include "train.h"

typedef struct {
    qd_tt_shape shape;
    qd_extent extent;
    uint64_t n_values, n_kept; /* of the digit */
    uint64_t stride;           /* rows from one value to the next */
    uint64_t n_runs;           /* of neighbouring values, evenly spread */
    const qd_table *source;
} qd_tt_sample;

/* A small table is its own sample. If rows are to be reordered, the runs are few and long. */
qd_tt_sample qd_tt_sample_of(const qd_tt_layout *layout, bool keeps_neighbours);

/* The table points to `sample`. */
qd_table qd_tt_sample_table(qd_tt_sample *sample, const qd_table *source);

#endif
