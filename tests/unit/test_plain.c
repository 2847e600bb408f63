/* `none` and the casts. */
#include "arithmetic.h"
#include "harness.h"
#include "samples.h"
#include "values.h"

#include <math.h>
#include <string.h>

typedef struct {
    const char *scheme;
    qd_dtype dtype;
    int precision, least_exponent; /* of the smallest subnormal */
    double largest;
} float_type;

static const float_type f16 = {"f16", QD_F16, 11, -24, 65504}, bf16 = {"bf16", QD_BF16, 8, -133, 0x1.fep127};

static double round_to(const float_type *type, double value) {
    if (value == 0 || !isfinite(value)) return value;
    int exponent = (int)fmax(ilogb(value) + 1 - type->precision, type->least_exponent);
    return ldexp(nearbyint(ldexp(value, -exponent)), exponent);
}

static bool same_value(double a, double b) {
    return (a == b && !signbit(a) == !signbit(b)) || (isnan(a) && isnan(b));
}

static qd_status encode_row(encoded_matrix *encoded, const char *scheme, qd_dtype dtype, const void *values,
                            size_t n_values) {
    return encode_matrix(encoded, scheme, (qd_matrix){dtype, {1, n_values}, false}, values);
}

/* Values that would overflow are replaced by 0 first. */
static void check_cast(const float_type *to, qd_dtype dtype, void *values, size_t n_values) {
    unit_context("%s to %s", qd_dtype_name(dtype), to->scheme);
    for (size_t i = 0; i < n_values; i++) {
        double value = qd_value_at(values, dtype, i);
        if (isfinite(value) && fabs(round_to(to, value)) > to->largest)
            memset((char *)values + i * qd_value_bytes(dtype), 0, qd_value_bytes(dtype));
    }
    encoded_matrix cast;
    if (!CHECK_OK(encode_row(&cast, to->scheme, dtype, values, n_values))) return;
    const void *widened = decode_matrix(&cast, QD_F32);
    size_t n_wrong = 0;
    for (size_t i = 0; i < n_values; i++)
        n_wrong += !same_value(qd_value_at(widened, QD_F32, i), round_to(to, qd_value_at(values, dtype, i)));
    CHECK(n_wrong == 0);
    CHECK(isfinite(qd_relative_error(cast.sums)));
}

static uint16_t *every_16_bits(void) {
    uint16_t *all = unit_allocate(65536 * sizeof *all);
    for (size_t i = 0; i < 65536; i++) all[i] = (uint16_t)i;
    return all;
}

static void every_f16_widens_exactly(void) {
    encoded_matrix kept;
    if (!CHECK_OK(encode_row(&kept, "none", QD_F16, every_16_bits(), 65536))) return;
    const void *widened = decode_matrix(&kept, QD_F32);
    for (int bits = 0; bits < 65536; bits++) {
        int exponent = bits >> 10 & 31, mantissa = bits & 1023;
        double magnitude = exponent ? ldexp(1024 + mantissa, exponent - 25) : ldexp(mantissa, -24);
        if (exponent == 31) magnitude = mantissa ? NAN : INFINITY;
        CHECK(same_value(qd_value_at(widened, QD_F32, (size_t)bits), bits >> 15 ? -magnitude : magnitude));
    }
}

static void every_16_bit_value_rounds_to_nearest_even(void) {
    check_cast(&f16, QD_BF16, every_16_bits(), 65536);
    check_cast(&bf16, QD_F16, every_16_bits(), 65536);
}

static void f32_rounds_to_nearest_even_around_ties(void) {
    static const uint32_t lower_halves[] = {0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001};
    for (size_t k = 0; k < QD_COUNT(lower_halves); k++) {
        uint32_t *floats = unit_allocate(65536 * sizeof *floats);
        for (uint32_t i = 0; i < 65536; i++) floats[i] = i << 16 | lower_halves[k];
        check_cast(&bf16, QD_F32, floats, 65536);
        check_cast(&f16, QD_F32, floats, 65536);
    }
}

static void f64_rounds_once(void) {
    double near_ties[] = {1 + 0x1p-8 + 0x1p-40, -1 - 0x3p-8 + 0x1p-40, 1 + 0x1p-11 + 0x1p-40,
                          65520 - 0x1p-30,      0x1p-25 + 0x1p-70,     1e-300};
    check_cast(&bf16, QD_F64, near_ties, QD_COUNT(near_ties));
    check_cast(&f16, QD_F64, near_ties, QD_COUNT(near_ties));
}

static void overflow_names_the_value_and_the_limit(void) {
    encoded_matrix cast;
    CHECK_OK(encode_row(&cast, "f16", QD_F32, (float[]){65519.996F, -INFINITY, NAN}, 3));
    CHECK_FAILS(encode_row(&cast, "f16", QD_F32, (float[]){NAN, INFINITY, -65520}, 3), QD_FAILED,
                "-65520 overflows F16, whose largest value is 65504, at row 0, column 2");
    CHECK_FAILS(encode_row(&cast, "bf16", QD_F32, (float[]){0x1.ffp127F}, 1), QD_FAILED, "overflows BF16");
    CHECK_FAILS(encode_row(&cast, "f32", QD_F64, (double[]){1e300}, 1), QD_FAILED, "1e+300 overflows F32");
    CHECK_FAILS(encode_row(&cast, "f16", QD_F8_E8M0, (uint8_t[]){127 + 16}, 1), QD_FAILED,
                "65536 overflows F16");
}

static void decoding_saturates(void) {
    encoded_matrix cast;
    const uint16_t largest_and_infinite[] = {0x7bff, 0xfbff, 0x7c00};
    if (!CHECK_OK(encode_row(&cast, "bf16", QD_F16, largest_and_infinite, 3))) return;
    CHECK(qd_value_at(cast.parts[0], QD_BF16, 0) == 65536);
    CHECK(memcmp(decode_matrix(&cast, QD_F16), largest_and_infinite, sizeof largest_and_infinite) == 0);
    if (!CHECK_OK(encode_row(&cast, "none", QD_F64, (double[]){-1e300}, 1))) return;
    CHECK(qd_value_at(decode_matrix(&cast, QD_F32), QD_F32, 0) == -0x1.fffffep127);
}

static void f8_types_widen_and_come_back(void) {
    static const struct {
        qd_dtype dtype;
        double second, largest;
        size_t n_nans;
    } types[] = {
        {QD_F8_E4M3, 0x1p-9, 448, 2},       {QD_F8_E5M2, 0x1p-16, 57344, 6},
        {QD_F8_E4M3FNUZ, 0x1p-10, 240, 1},  {QD_F8_E5M2FNUZ, 0x1p-17, 57344, 1},
        {QD_F8_E8M0, 0x1p-126, 0x1p127, 1},
    };
    uint8_t all[256];
    for (size_t i = 0; i < 256; i++) all[i] = (uint8_t)i;
    for (size_t t = 0; t < QD_COUNT(types); t++) {
        unit_context("%s", qd_dtype_name(types[t].dtype));
        encoded_matrix cast;
        if (!CHECK_OK(encode_row(&cast, "bf16", types[t].dtype, all, 256))) continue;
        const uint8_t *restored = decode_matrix(&cast, types[t].dtype);
        double largest = 0;
        size_t n_nans = 0;
        for (size_t i = 0; i < 256; i++) {
            double value = qd_value_at(cast.parts[0], QD_BF16, i);
            if (isfinite(value)) largest = fmax(largest, value);
            n_nans += isnan(value) != 0;
            CHECK(isnan(value) ? isnan(qd_value_at(restored, types[t].dtype, i)) : restored[i] == i);
        }
        CHECK(qd_value_at(cast.parts[0], QD_BF16, 1) == types[t].second);
        CHECK(largest == types[t].largest && n_nans == types[t].n_nans && cast.sums.difference == 0);
    }
}

static void none_keeps_the_bytes_of_every_dtype(void) {
    for (qd_dtype dtype = 0; dtype < QD_N_DTYPES; dtype++) {
        unit_context("%s", qd_dtype_name(dtype));
        const uint16_t *bytes = every_16_bits() + 0x7bf0;
        encoded_matrix kept;
        if (!CHECK_OK(encode_row(&kept, "none", dtype, bytes, 100))) continue;
        CHECK(qd_part_bytes(&kept.codec.parts[0], (qd_region){0, 0, 1, 100}) == qd_dtype_bytes(dtype, 100));
        CHECK(memcmp(decode_matrix(&kept, dtype), bytes, qd_dtype_bytes(dtype, 100)) == 0);
    }
}

static void sub_byte_cells_fall_on_bytes(void) {
    qd_codec codec;
    if (!CHECK_OK(open_codec(&codec, "none", (qd_matrix){QD_F6_E2M3, {1, 18}, false}))) return;
    qd_region last = qd_part_region(&codec.parts[0], (qd_region){0, 8, 1, 10});
    CHECK(codec.cell.n_cols == 4 && codec.parts[0].dtype == QD_U8 && last.col == 6 && last.n_cols == 8);
    if (!CHECK_OK(open_codec(&codec, "none", (qd_matrix){QD_F4, {1, 18}, false}))) return;
    CHECK(codec.cell.n_cols == 2 && codec.parts[0].extent.n_cols == 9);
}

const unit_case unit_cases[] = {
    UNIT_CASE(every_f16_widens_exactly),
    UNIT_CASE(every_16_bit_value_rounds_to_nearest_even),
    UNIT_CASE(f32_rounds_to_nearest_even_around_ties),
    UNIT_CASE(f64_rounds_once),
    UNIT_CASE(overflow_names_the_value_and_the_limit),
    UNIT_CASE(decoding_saturates),
    UNIT_CASE(f8_types_widen_and_come_back),
    UNIT_CASE(none_keeps_the_bytes_of_every_dtype),
    UNIT_CASE(sub_byte_cells_fall_on_bytes),
    {0},
};
