#include "narrow_floats.h"

#include <math.h>
#include <pthread.h>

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
