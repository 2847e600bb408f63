#include "values.h"

#include "arithmetic.h"
#include "floats.h"
#include "kernels.h"

#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <string.h>

/* The 8-bit floats, which go by tables. */

enum { SIGN = 0x80, N_TYPES = QD_F8_E8M0 - QD_F8_E4M3 + 1 };

/* Encodings above `largest` are NaN, but for `infinity`. Where NaN is SIGN there is no negative zero. */
typedef struct {
    int mantissa_bits, bias;
    uint8_t largest, infinity, nan;
    bool is_exponent_only; /* no sign, no zero and no subnormals */
} f8_type;

static const f8_type types[QD_N_DTYPES] = {
    [QD_F8_E4M3] = {.mantissa_bits = 3, .bias = 7, .largest = 0x7e, .nan = 0x7f},
    [QD_F8_E5M2] = {.mantissa_bits = 2, .bias = 15, .largest = 0x7b, .infinity = 0x7c, .nan = 0x7f},
    [QD_F8_E4M3FNUZ] = {.mantissa_bits = 3, .bias = 8, .largest = 0x7f, .nan = SIGN},
    [QD_F8_E5M2FNUZ] = {.mantissa_bits = 2, .bias = 16, .largest = 0x7f, .nan = SIGN},
    [QD_F8_E8M0] = {.bias = 127, .largest = 0xfe, .nan = 0xff, .is_exponent_only = true},
};

static float value_of(const f8_type *type, int encoding) {
    if (encoding == type->nan) return NAN;
    if (type->is_exponent_only) return ldexpf(1, encoding - type->bias);
    if (encoding & SIGN) return -value_of(type, encoding - SIGN);
    if (encoding > type->largest) return encoding == type->infinity ? INFINITY : NAN;
    int leading_one = 1 << type->mantissa_bits, exponent = encoding / leading_one;
    int significand = encoding % leading_one + (exponent ? leading_one : 0);
    return ldexpf((float)significand, (exponent ? exponent : 1) - type->bias - type->mantissa_bits);
}

static pthread_once_t tables_once = PTHREAD_ONCE_INIT;
static float tables[N_TYPES][256];

static void fill_tables(void) {
    for (int i = 0; i < N_TYPES; i++)
        for (int encoding = 0; encoding < 256; encoding++)
            tables[i][encoding] = value_of(&types[QD_F8_E4M3 + i], encoding);
}

const float *qd_f8_values(qd_dtype dtype) {
    pthread_once(&tables_once, fill_tables);
    return tables[dtype - QD_F8_E4M3];
}

static int nearest_magnitude(const float values[], int largest, double magnitude) {
    int below = 0;
    for (int stride = 128; stride > 0; stride /= 2)
        if (below + stride <= largest && values[below + stride] <= magnitude) below += stride;
    if (below == largest) return below;
    double midpoint = ((double)values[below] + values[below + 1]) / 2;
    return below + (magnitude > midpoint || (magnitude == midpoint && below % 2));
}

uint8_t qd_f8_nearest(qd_dtype dtype, float value) {
    const f8_type *type = &types[dtype];
    if (isnan(value) || (isinf(value) && !type->infinity)) return type->nan;
    int magnitude =
        isinf(value) ? type->infinity : nearest_magnitude(qd_f8_values(dtype), type->largest, fabsf(value));
    bool has_sign = !type->is_exponent_only && (magnitude > 0 || type->nan != SIGN);
    return (uint8_t)(has_sign && signbit(value) ? magnitude | SIGN : magnitude);
}

/* Converting and searching. */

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

/* The error of decoded values against their source. */

static void measure_in_double(const void *source, qd_dtype source_dtype, const void *decoded,
                              qd_dtype decoded_dtype, size_t n_values, qd_error_sums *sums) {
    for (size_t i = 0; i < n_values; i++) {
        double was = qd_value_at(source, source_dtype, i), is = qd_value_at(decoded, decoded_dtype, i);
        if (isfinite(was)) sums->source += was * was;
        if (was == is || (isnan(was) && isnan(is))) continue;
        sums->difference += isfinite(was) && isfinite(is) ? (is - was) * (is - was) : INFINITY;
    }
}

static bool is_all_zero(const void *values, qd_dtype dtype, size_t n_values) {
    qd_reach reach = qd_kernels()->reach(values, dtype, n_values);
    return reach.below == 0 && reach.above == 0;
}

/* Returns false, having added nothing, where floats overflow, underflow or meet a NaN. */
static bool measure_in_float(const void *source, qd_dtype source_dtype, const void *decoded,
                             qd_dtype decoded_dtype, size_t n_values, qd_error_sums *sums) {
    if (!qd_kernels_take(source_dtype) || !qd_kernels_take(decoded_dtype)) return false;
    qd_squares squares = qd_kernels()->measure(source, source_dtype, decoded, decoded_dtype, n_values);
    if (!isfinite(squares.source) || !isfinite(squares.difference)) return false;
    if (squares.source < 0x1p-60F)
        return is_all_zero(source, source_dtype, n_values) && is_all_zero(decoded, decoded_dtype, n_values);
    sums->difference += squares.difference;
    sums->source += squares.source;
    return true;
}

void qd_measure_error(const void *source, qd_dtype source_dtype, const void *decoded, qd_dtype decoded_dtype,
                      size_t n_values, qd_error_sums *sums) {
    for (size_t first = 0; first < n_values; first += QD_MAX_RUN) {
        const uint8_t *was = (const uint8_t *)source + first * qd_value_bytes(source_dtype);
        const uint8_t *is = (const uint8_t *)decoded + first * qd_value_bytes(decoded_dtype);
        size_t n = qd_min(QD_MAX_RUN, n_values - first);
        if (!measure_in_float(was, source_dtype, is, decoded_dtype, n, sums))
            measure_in_double(was, source_dtype, is, decoded_dtype, n, sums);
    }
}

void qd_add_columns(const void *values, qd_dtype dtype, qd_extent extent, double *sums) {
    float widened[QD_MAX_RUN];
    for (uint64_t done = 0, col = 0, n; done < extent.n_rows * extent.n_cols; done += n) {
        n = qd_min(QD_MAX_RUN, extent.n_rows * extent.n_cols - done);
        qd_convert_values((const uint8_t *)values + done * qd_value_bytes(dtype), dtype, widened, QD_F32, n);
        for (uint64_t at = 0, n_across; at < n;
             at += n_across, col = col + n_across < extent.n_cols ? col + n_across : 0) {
            n_across = qd_min(n - at, extent.n_cols - col);
            for (uint64_t i = 0; i < n_across; i++) sums[col + i] += widened[at + i];
        }
    }
}

double qd_relative_error(qd_error_sums sums) {
    if (sums.difference == 0) return 0;
    return isinf(sums.difference) ? INFINITY : sqrt(sums.difference) / sqrt(sums.source);
}
