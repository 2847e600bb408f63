/* The 8-bit float types, as sources and as the targets of a restore. */
#ifndef QD_NARROW_FLOATS_H
#define QD_NARROW_FLOATS_H

#include "dtype.h"

static inline bool qd_dtype_is_f8(qd_dtype dtype) {
    return dtype >= QD_F8_E4M3 && dtype <= QD_F8_E8M0;
}

/* The values of all 256 encodings. */
const float *qd_f8_values(qd_dtype dtype);

/* Rounds to nearest even and saturates. Infinity becomes NaN in the types that lack it. */
uint8_t qd_f8_nearest(qd_dtype dtype, float value);

#endif
