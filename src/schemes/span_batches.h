/* Feeds a region to the kernel search_spans. Rows are whole blocks, so a region is one long row. */
#ifndef QD_SPAN_BATCHES_H
#define QD_SPAN_BATCHES_H

#include "kernels.h"
#include "scheme.h"

/* A walk through a region. The caller sets the first five fields, and the rest start as zeros. */
typedef struct {
    const qd_codec *codec;
    const qd_span_search *search;
    qd_region region;
    const void *values;
    qd_dtype dtype;

    uint64_t first; /* of the batch's values, within the region */
    size_t n_values;
    qd_span_codes codes;
    qd_error_sums sums; /* so far; not finite if a value is not, or if its square is not */
} qd_span_batches;

/* Searches the next batch, and returns false if there is none. */
bool qd_next_batch(qd_span_batches *batches);

#endif
