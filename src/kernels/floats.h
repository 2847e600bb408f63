/* Single values of F16, BF16 and F32, converted as the x86 instructions convert them. */
#ifndef QD_FLOATS_H
#define QD_FLOATS_H

#include "dtype.h"

#include <float.h>
#include <string.h>

#define QD_F32_SIGN 0x80000000U
#define QD_F32_INFINITY 0x7f800000U /* also the mask of the exponent */
#define QD_F32_QUIET 0x00400000U

static inline uint32_t qd_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float qd_float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float qd_largest_finite(qd_dtype dtype) {
    return dtype == QD_F16 ? 65504.0F : dtype == QD_BF16 ? 0x1.fep127F : FLT_MAX;
}

/* For floats that are not negative. Comparing bits ranks NaN above everything. */
static inline int32_t qd_magnitude_rank(float value) {
    return (int32_t)qd_float_bits(value);
}

static inline float qd_larger_magnitude(float a, float b) {
    int32_t first = qd_magnitude_rank(a), second = qd_magnitude_rank(b);
    return qd_float_from_bits((uint32_t)(first > second ? first : second));
}

/* The F16 conversions select by masks: branches would keep loops over them from being vectorized. */
static inline uint32_t qd_select_bits(bool condition, uint32_t if_true, uint32_t if_false) {
    uint32_t mask = 0U - condition;
    return (if_true & mask) | (if_false & ~mask);
}

static inline float qd_f16_to_float(uint16_t half) {
    int32_t magnitude = half & 0x7fff;
    uint32_t shifted = (uint32_t)magnitude << 13;
    uint32_t bits = shifted + ((127U - 15) << 23);
    bits = qd_select_bits(magnitude < 0x400, qd_float_bits((float)magnitude * 0x1p-24F), bits);
    bits = qd_select_bits(magnitude >= 0x7c00, shifted | QD_F32_INFINITY, bits);
    bits |= qd_select_bits(magnitude > 0x7c00, QD_F32_QUIET, 0);
    return qd_float_from_bits(bits | (uint32_t)(half & 0x8000) << 16);
}

static inline uint16_t qd_f16_from_float(float value) {
    uint32_t magnitude = qd_float_bits(value) & ~QD_F32_SIGN;
    uint32_t half = (magnitude - ((127U - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    /* Floats next to 0.5 are as far apart as F16's subnormals, so this addition does their rounding. */
    uint32_t subnormal = qd_float_bits(qd_float_from_bits(magnitude) + 0.5F) - qd_float_bits(0.5F);
    half = qd_select_bits(magnitude < qd_float_bits(0x1p-14F), subnormal, half);
    half = qd_select_bits(magnitude >= qd_float_bits(0x1p16F), 0x7c00, half);
    half |= qd_select_bits(magnitude > QD_F32_INFINITY, 0x200 | (magnitude >> 13 & 0x3ff), 0);
    return (uint16_t)(half | (qd_float_bits(value) >> 16 & 0x8000));
}

static inline uint16_t qd_bf16_from_float(float value) {
    uint32_t bits = qd_float_bits(value);
    if ((bits & ~QD_F32_SIGN) > QD_F32_INFINITY) return (uint16_t)((bits | QD_F32_QUIET) >> 16);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline size_t qd_float_size(qd_dtype dtype) {
    return dtype == QD_F32 ? 4 : 2;
}

/* An "encoding" is a value's bits in its own dtype. Those of positive values count up as the values do. */
static inline float qd_float_of_encoding(uint32_t encoding, qd_dtype dtype) {
    if (dtype == QD_F16) return qd_f16_to_float((uint16_t)encoding);
    return qd_float_from_bits(dtype == QD_BF16 ? encoding << 16 : encoding);
}

static inline uint32_t qd_nearest_encoding(float value, qd_dtype dtype) {
    if (dtype == QD_F16) return qd_f16_from_float(value);
    return dtype == QD_BF16 ? qd_bf16_from_float(value) : qd_float_bits(value);
}

static inline float qd_load_float(const void *values, qd_dtype dtype, size_t index) {
    if (dtype == QD_F32) {
        float value;
        memcpy(&value, (const char *)values + index * sizeof value, sizeof value);
        return value;
    }
    uint16_t half;
    memcpy(&half, (const char *)values + index * sizeof half, sizeof half);
    return qd_float_of_encoding(half, dtype);
}

static inline void qd_store_float(void *values, qd_dtype dtype, size_t index, float value) {
    if (dtype == QD_F32) {
        memcpy((char *)values + index * sizeof value, &value, sizeof value);
        return;
    }
    uint16_t half = (uint16_t)qd_nearest_encoding(value, dtype);
    memcpy((char *)values + index * sizeof half, &half, sizeof half);
}

#endif
