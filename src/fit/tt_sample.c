#include "tt_sample.h"

#include "arithmetic.h"

#include <math.h>

enum {
    SAMPLE_FLOATS = 1 << 23,
    MIN_TERMS_A_COLUMN = 8, /* with fewer, a Gram matrix shows structure that the table lacks */
    MIN_KEPT_SLICES = 32,   /* p * q of the sampled core */
    INNER_PREFERENCE = 4,   /* sampling an inner digit thins the Gram matrices at both ends */
    FEW_RUNS = 32,
    MANY_RUNS = 512,
};

static size_t sampled_digit(const qd_tt_shape *shape) {
    size_t best = 0;
    for (uint64_t k = 0, most = 0; k < shape->n_cores; k++) {
        uint64_t weight = shape->p[k] * (k > 0 && k + 1 < shape->n_cores ? INNER_PREFERENCE : 1);
        if (weight > most) most = weight, best = k;
    }
    return best;
}

static uint64_t values_to_keep(const qd_tt_layout *layout, size_t digit) {
    const qd_tt_shape *shape = &layout->shape;
    double n_floats = SAMPLE_FLOATS;
    for (size_t k = 0; k < shape->n_cores; k++)
        if (k != digit)
            n_floats = fmax(n_floats, MIN_TERMS_A_COLUMN * pow((double)(shape->p[k] * shape->q[k]), 2));
    double share = fmin(1, n_floats / (double)qd_area(qd_whole(layout->view)));
    uint64_t n_kept = (uint64_t)ceil(share * (double)shape->p[digit]);
    return qd_min(shape->p[digit], qd_max(n_kept, qd_ceil_div(MIN_KEPT_SLICES, shape->q[digit])));
}

/* Rises with `row`. */
static uint64_t source_row(const qd_tt_sample *s, uint64_t row) {
    uint64_t outer = row / s->stride / s->n_kept, kept = row / s->stride % s->n_kept;
    uint64_t run = kept * s->n_runs / s->n_kept;
    uint64_t value = kept + (s->n_values - s->n_kept) * (2 * run + 1) / (2 * s->n_runs);
    return (outer * s->n_values + value) * s->stride + row % s->stride;
}

static uint64_t rows_before_padding(const qd_tt_sample *s, uint64_t n_source_rows) {
    uint64_t low = 0, high = qd_tt_product(s->shape.p, s->shape.n_cores);
    while (low < high) {
        uint64_t middle = low + (high - low) / 2;
        if (source_row(s, middle) < n_source_rows)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

qd_tt_sample qd_tt_sample_of(const qd_tt_layout *layout, bool keeps_neighbours) {
    const qd_tt_shape *shape = &layout->shape;
    size_t digit = sampled_digit(shape);
    qd_tt_sample s = {*shape, layout->view, shape->p[digit], values_to_keep(layout, digit),
                      qd_tt_product(shape->p + digit + 1, shape->n_cores - digit - 1)};
    /* Factors with much padding could leave a sample of nothing else. */
    if (s.n_values * s.stride / 2 > layout->view.n_rows) s.n_kept = s.n_values;
    s.n_runs = qd_min(s.n_kept, keeps_neighbours ? FEW_RUNS : MANY_RUNS);
    s.shape.p[digit] = s.n_kept;
    s.extent.n_rows = rows_before_padding(&s, layout->view.n_rows);
    return s;
}

static qd_status read_sample(const qd_table *table, uint64_t first_row, uint64_t n_rows, float *values) {
    const qd_tt_sample *s = table->context;
    for (uint64_t i = 0, n; i < n_rows; i += n) {
        uint64_t first = source_row(s, first_row + i);
        for (n = 1; i + n < n_rows && source_row(s, first_row + i + n) == first + n;) n++;
        QD_TRY(s->source->read(s->source, first, n, values + i * table->extent.n_cols));
    }
    return QD_OK;
}

qd_table qd_tt_sample_table(qd_tt_sample *sample, const qd_table *source) {
    sample->source = source;
    return (qd_table){sample->extent, read_sample, sample};
}
