/* For schemes whose parts are not in the order of the view. They decode a run within one row to F32, and
 * these functions do the rest. */
#ifndef QD_RUNS_H
#define QD_RUNS_H

#include "scheme.h"

/* The parts of a region, as `decode` gets them. */
typedef struct {
    const qd_codec *codec;
    qd_region region;
    const void *const *parts;
} qd_held;

/* `row` and `col` count in the view. The run has at most QD_MAX_RUN values. */
typedef void (*qd_run_decoder)(const qd_held *held, uint64_t row, uint64_t col, size_t n_values,
                               float *values);

/* The first of a part's elements that stand for this value. */
uint8_t *qd_held_at(const qd_held *held, size_t part, uint64_t row, uint64_t col);

void qd_decode_by_runs(const qd_held *held, qd_run_decoder decode, void *values, qd_dtype dtype);

/* Adds the error of a region that has just been encoded, and refuses values that are not finite. `quick` is
 * what the kernels summed, or NULL. It is used unless floats overflowed, underflowed, met a NaN or stood in
 * for F64. */
qd_status qd_measure_by_runs(const qd_held *held, qd_run_decoder decode, const void *values, qd_dtype dtype,
                             const qd_error_sums *quick, qd_error_sums *sums);

/* Some of the values as F32: they themselves, or a copy in `spare`. */
const void *qd_as_floats(const void *values, qd_dtype dtype, uint64_t first, size_t n_values, float *spare);

#endif
