#include "values.h"

#include "arithmetic.h"
#include "floats.h"
#include "kernels.h"
#include "narrow_floats.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

qd_status qd_require_floats(const qd_codec *codec) {
    qd_dtype dtype = codec->matrix.dtype;
    if (qd_dtype_is_wide_float(dtype) || qd_dtype_is_f8(dtype)) return QD_OK;
    return qd_fail("%s takes real floats of 8 bits or more, not %s", codec->scheme->name,
                   qd_dtype_name(dtype));
}

double qd_value_at(const void *values, qd_dtype dtype, size_t index) {
    if (qd_kernels_take(dtype)) return qd_load_float(values, dtype, index);
    if (qd_dtype_is_f8(dtype)) return qd_f8_values(dtype)[((const uint8_t *)values)[index]];
    double value;
    memcpy(&value, (const uint8_t *)values + index * sizeof value, sizeof value);
    return value;
}

/* Rounding twice could turn a near tie into a tie. Truncating, and setting the last bit where that lost
 * anything, keeps the value on its side of every tie of a narrower type. */
float qd_float_bound_for(qd_dtype dtype, double value) {
    float nearest = (float)value;
    if (dtype == QD_F32 || nearest == value || isnan(value)) return nearest;
    return qd_float_from_bits((qd_float_bits(nearest) - (fabsf(nearest) > fabs(value))) | 1);
}

static void to_floats(const uint8_t *from, qd_dtype dtype, float *to, qd_dtype final_dtype, size_t n_values) {
    if (qd_kernels_take(dtype)) {
        qd_kernels()->convert(from, dtype, to, QD_F32, n_values);
    } else if (qd_dtype_is_f8(dtype)) {
        const float *table = qd_f8_values(dtype);
        for (size_t i = 0; i < n_values; i++) to[i] = table[from[i]];
    } else {
        for (size_t i = 0; i < n_values; i++) {
            double value = qd_value_at(from, QD_F64, i);
            if (isfinite(value) && fabs(value) > FLT_MAX) value = copysign(FLT_MAX, value);
            to[i] = qd_float_bound_for(final_dtype, value);
        }
    }
}

static void from_floats(const float *from, uint8_t *to, qd_dtype dtype, size_t n_values) {
    if (qd_kernels_take(dtype))
        qd_kernels()->convert(from, QD_F32, to, dtype, n_values);
    else if (qd_dtype_is_f8(dtype))
        for (size_t i = 0; i < n_values; i++) to[i] = qd_f8_nearest(dtype, from[i]);
    else
        for (size_t i = 0; i < n_values; i++)
            memcpy(to + i * sizeof(double), &(double){from[i]}, sizeof(double));
}

void qd_convert_values(const void *from, qd_dtype from_dtype, void *to, qd_dtype to_dtype, size_t n_values) {
    if (qd_kernels_take(from_dtype) && qd_kernels_take(to_dtype)) {
        qd_kernels()->convert(from, from_dtype, to, to_dtype, n_values);
        return;
    }
    for (size_t first = 0; first < n_values; first += QD_MAX_RUN) {
        float floats[QD_MAX_RUN];
        size_t n = qd_min(QD_MAX_RUN, n_values - first);
        to_floats((const uint8_t *)from + first * qd_value_bytes(from_dtype), from_dtype, floats, to_dtype,
                  n);
        from_floats(floats, (uint8_t *)to + first * qd_value_bytes(to_dtype), to_dtype, n);
    }
}

qd_status qd_refuse_value(const void *values, qd_dtype dtype, qd_region region, size_t index,
                          qd_dtype limit) {
    double value = qd_value_at(values, dtype, index);
    if (isfinite(value))
        qd_set_message("%.9g overflows %s, whose largest value is %.9g,", value, qd_dtype_name(limit),
                       qd_largest_finite(limit));
    else
        qd_set_message("cannot quantize the %s", isnan(value) ? "NaN" : "infinity");
    return qd_fail("%s at row %" PRIu64 ", column %" PRIu64, qd_message(), region.row + index / region.n_cols,
                   region.col + index % region.n_cols);
}

/* Returns false if the values need a closer look. */
static bool find_peak_quickly(const void *values, qd_dtype dtype, size_t n_values, float *peak) {
    if (!qd_kernels_take(dtype)) return false;
    qd_reach reach = qd_kernels()->reach(values, dtype, n_values);
    *peak = fmaxf(reach.below, reach.above);
    return isfinite(reach.below) && isfinite(reach.above);
}

float qd_find_peak(const void *values, qd_dtype dtype, size_t n_values) {
    float peak;
    if (find_peak_quickly(values, dtype, n_values, &peak)) return peak;
    double largest = 0;
    for (size_t i = 0; i < n_values; i++) {
        double magnitude = fabs(qd_value_at(values, dtype, i));
        if (magnitude > largest && isfinite(magnitude)) largest = magnitude;
    }
    return (float)fmin(largest, FLT_MAX);
}

size_t qd_find_worst(const void *values, qd_dtype dtype, size_t n_values) {
    size_t worst = 0;
    double largest = 0;
    for (size_t i = 0; i < n_values && isfinite(largest); i++) {
        double magnitude = fabs(qd_value_at(values, dtype, i));
        if (magnitude <= largest) continue;
        largest = magnitude;
        worst = i;
    }
    return worst;
}

static bool is_within(double value, double lowest, double highest) {
    return value >= lowest && value <= highest;
}

size_t qd_find_outside(const void *values, qd_dtype dtype, size_t n_values, double lowest, double highest) {
    if (qd_dtype_is_f8(dtype)) {
        const float *table = qd_f8_values(dtype);
        for (int code = 0; code <= UINT8_MAX; code++) {
            const char *found =
                is_within(table[code], lowest, highest) ? NULL : memchr(values, code, n_values);
            if (found) n_values = (size_t)(found - (const char *)values);
        }
        return n_values;
    }
    if (find_peak_quickly(values, dtype, n_values, &(float){0})) return n_values;
    size_t index = 0;
    while (index < n_values && is_within(qd_value_at(values, dtype, index), lowest, highest)) index++;
    return index;
}

qd_status qd_require_finite(const float *values, qd_region region) {
    qd_reach reach = qd_kernels()->reach(values, QD_F32, qd_area(region));
    if (isfinite(reach.below) && isfinite(reach.above)) return QD_OK;
    size_t index = 0;
    while (isfinite(values[index])) index++;
    return qd_refuse_value(values, QD_F32, region, index, QD_F32);
}
