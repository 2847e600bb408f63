/* Ordinary floats are subtracted in F32, where a difference is 0 only if they are equal. Whatever that cannot
 * measure goes through long double, which holds every 64-bit integer and the square of every double. */
#include "gaps.h"

#include "arithmetic.h"
#include "kernels.h"
#include "values.h"

#include <float.h>
#include <math.h>
#include <string.h>

#define LEAST_SAFE_TO_SQUARE 0x1p-40F

static bool is_real(qd_dtype dtype) {
    return dtype != QD_C64 && qd_dtype_bits(dtype) >= 8;
}

bool qd_are_comparable(qd_dtype first, qd_dtype second) {
    return first == second || (is_real(first) && is_real(second));
}

static long double number_at(qd_typed_values values, uint64_t index) {
    qd_dtype dtype = values.dtype;
    if (qd_dtype_is_wide_float(dtype) || qd_dtype_is_f8(dtype))
        return qd_value_at(values.bytes, dtype, index);
    uint64_t bits = 0, sign = (uint64_t)1 << (qd_dtype_bits(dtype) - 1);
    memcpy(&bits, (const char *)values.bytes + index * qd_value_bytes(dtype), qd_value_bytes(dtype));
    bool is_signed = dtype == QD_I8 || dtype == QD_I16 || dtype == QD_I32 || dtype == QD_I64;
    return is_signed && bits & sign ? (long double)(bits - sign) - (long double)sign : (long double)bits;
}

static void measure_slowly(qd_typed_values first, qd_typed_values second, uint64_t n_values,
                           qd_error_sums *sums, qd_gap *gap) {
    long double source = 0, difference = 0;
    for (uint64_t i = 0; i < n_values; i++) {
        long double a = number_at(first, i), b = number_at(second, i);
        if (isfinite(a)) source += a * a;
        if (a == b || (isnan(a) && isnan(b))) continue;
        long double distance = isfinite(a) && isfinite(b) ? fabsl(b - a) : INFINITY;
        gap->n_differing++;
        gap->largest = fmax(gap->largest, (double)distance);
        difference += distance * distance;
    }
    sums->source += (double)fminl(source, DBL_MAX);
    sums->difference += difference > 0 ? fmax((double)difference, DBL_TRUE_MIN) : 0;
}

/* Returns false, having added nothing, unless floats can do it. */
static bool measure_quickly(qd_typed_values first, qd_typed_values second, uint64_t n_values,
                            qd_error_sums *sums, qd_gap *gap) {
    if (!qd_kernels_take(first.dtype) || !qd_kernels_take(second.dtype)) return false;
    static const float signs[] = {1, -1};
    float differences[QD_MAX_RUN];
    for (size_t i = 0; i < 2; i++) {
        qd_typed_values term = i ? second : first;
        qd_kernels()->sum_terms(&(qd_terms){.values = {term.bytes},
                                            .weights = &signs[i],
                                            .n_terms = 1,
                                            .dtype = term.dtype,
                                            .continues = i > 0,
                                            .divisor = 1},
                                n_values, differences);
    }
    qd_reach reach = qd_kernels()->reach(differences, QD_F32, n_values);
    float largest = fmaxf(reach.below, reach.above);
    if (!isfinite(reach.below) || !isfinite(reach.above) || (largest > 0 && largest < LEAST_SAFE_TO_SQUARE))
        return false;
    qd_measure_error(first.bytes, first.dtype, second.bytes, second.dtype, n_values, sums);
    uint32_t n_differing = 0;
    for (uint64_t i = 0; largest > 0 && i < n_values; i++) n_differing += differences[i] != 0;
    gap->n_differing += n_differing;
    gap->largest = fmax(gap->largest, largest);
    return true;
}

static qd_typed_values skip(qd_typed_values values, uint64_t n_values) {
    return (qd_typed_values){.bytes = (const char *)values.bytes + qd_dtype_bytes(values.dtype, n_values),
                             .dtype = values.dtype};
}

void qd_measure_gap(qd_typed_values first, qd_typed_values second, uint64_t n_values, qd_error_sums *sums,
                    qd_gap *gap) {
    /* Complex numbers count as pairs of floats, and values of under 8 bits as the bytes that hold them. */
    if (!is_real(first.dtype)) {
        qd_dtype unit = first.dtype == QD_C64 ? QD_F32 : QD_U8;
        n_values = qd_dtype_bytes(first.dtype, n_values) / qd_value_bytes(unit);
        first.dtype = second.dtype = unit;
    }
    for (uint64_t done = 0, n; done < n_values; done += n) {
        n = qd_min(QD_MAX_RUN, n_values - done);
        if (!measure_quickly(skip(first, done), skip(second, done), n, sums, gap))
            measure_slowly(skip(first, done), skip(second, done), n, sums, gap);
    }
}

bool qd_rounds_to(const float *values, qd_typed_values stored, uint64_t n_values) {
    for (uint64_t done = 0, n; done < n_values; done += n) {
        double rounded[QD_MAX_RUN];
        n = qd_min(QD_MAX_RUN, n_values - done);
        qd_convert_values(values + done, QD_F32, rounded, stored.dtype, n);
        if (memcmp(rounded, skip(stored, done).bytes, qd_dtype_bytes(stored.dtype, n)) != 0) return false;
    }
    return true;
}
