/* Arrays of any float type of 8 bits or more. Those that the kernels do not take go through F32. */
#ifndef QD_VALUES_H
#define QD_VALUES_H

#include "scheme.h"

static inline bool qd_dtype_is_f8(qd_dtype dtype) {
    return dtype >= QD_F8_E4M3 && dtype <= QD_F8_E8M0;
}

/* The values of all 256 encodings. */
const float *qd_f8_values(qd_dtype dtype);

/* Rounds to nearest even and saturates. Infinity becomes NaN in the types that lack it. */
uint8_t qd_f8_nearest(qd_dtype dtype, float value);

/* Fails unless the codec's matrix is of a float type of 8 bits or more. */
qd_status qd_require_floats(const qd_codec *codec);

static inline size_t qd_value_bytes(qd_dtype dtype) {
    return qd_dtype_bits(dtype) / 8;
}

double qd_value_at(const void *values, qd_dtype dtype, size_t index);

/* A float that rounds to `dtype` as `value` itself would. */
float qd_float_bound_for(qd_dtype dtype, double value);

/* Rounds to nearest even. Finite values saturate; NaN and infinity pass through. */
void qd_convert_values(const void *from, qd_dtype from_dtype, void *to, qd_dtype to_dtype, size_t n_values);

/* Fails with the value at `index` of a dense region, its place in the view, and why `limit` cannot hold it.
 */
qd_status qd_refuse_value(const void *values, qd_dtype dtype, qd_region region, size_t index, qd_dtype limit);

/* The largest finite magnitude, as F32. */
float qd_find_peak(const void *values, qd_dtype dtype, size_t n_values);

/* The index of the first value that is not finite, or else of the largest. */
size_t qd_find_worst(const void *values, qd_dtype dtype, size_t n_values);

/* The index of the first value that is NaN or outside these bounds, or else n_values. Each bound is an
 * infinity or the largest finite double of its sign. */
size_t qd_find_outside(const void *values, qd_dtype dtype, size_t n_values, double lowest, double highest);

#define QD_BAD_SCALE                                                                                         \
    "a scale of its codes is NaN or infinite; download the checkpoint again, or start from the float model"

/* Refuses the first value of a dense region that is not finite. */
qd_status qd_require_finite(const float *values, qd_region region);

#endif
