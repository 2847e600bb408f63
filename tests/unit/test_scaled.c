/* `int8`, `int4` and `fp8`: their stored form, their error and the values that strain them. */
#include "arithmetic.h"
#include "floats.h"
#include "harness.h"
#include "samples.h"
#include "scaled.h"
#include "values.h"

#include <inttypes.h>
#include <math.h>

static const char *const schemes[] = {"int8", "int8:axis=0", "int4", "int4:asym", "int4:axis=0:asym",
                                      "fp8",  "fp8:block=16"};

static bool encode_numbers(encoded_matrix *encoded, const char *scheme, const double numbers[], size_t n) {
    return CHECK_OK(encode_matrix(encoded, scheme, (qd_matrix){QD_BF16, {1, n}, false},
                                  values_from(numbers, n, QD_BF16)));
}

static void known_values_give_known_bytes(void) {
    encoded_matrix row;
    if (!encode_numbers(&row, "int8", (double[]){-63.5, 0.25, 0.75, 1, 0}, 5)) return;
    CHECK(memcmp(row.parts[QD_CODES], (int8_t[]){-127, 0, 2, 2, 0}, 5) == 0);
    CHECK(qd_value_at(row.parts[QD_SCALES], QD_BF16, 0) == 0.5);
    CHECK(row.sums.difference == 0.125);

    if (!encode_numbers(&row, "int4", (double[]){-16, 14, 0, 2, -6}, 5)) return;
    CHECK(memcmp(row.parts[QD_CODES], (uint8_t[]){0xf0, 0x98, 0x05}, 3) == 0);
    CHECK(qd_value_at(row.parts[QD_SCALES], QD_BF16, 0) == 2 && row.sums.difference == 0);

    if (!encode_numbers(&row, "int4:asym", (double[]){-3, 12, 0, 5}, 4)) return;
    CHECK(memcmp(row.parts[QD_CODES], (uint8_t[]){0xf0, 0x83}, 2) == 0);
    CHECK(*(uint8_t *)row.parts[QD_ZERO_POINTS] == 3 && row.sums.difference == 0);
}

static void fp8_rounds_every_bf16_to_nearest_even(void) {
    const size_t n = 2 * ((size_t)qd_bf16_from_float(448) + 1);
    uint16_t *values = unit_allocate(n * sizeof *values);
    for (size_t i = 0; i < n; i++) values[i] = (uint16_t)(i / 2 | i % 2 << 15);
    encoded_matrix row;
    if (!CHECK_OK(encode_matrix(&row, "fp8", (qd_matrix){QD_BF16, {1, n}, false}, values))) return;
    CHECK(qd_value_at(row.parts[QD_SCALES], QD_BF16, 0) == 1);
    for (size_t i = 0; i < n; i++)
        CHECK(((uint8_t *)row.parts[QD_CODES])[i] ==
              qd_f8_nearest(QD_F8_E4M3, qd_load_float(values, QD_BF16, i)));
}

/* As docs/schemes.md has it. */
static float value_by_formula(const encoded_matrix *encoded, size_t row, size_t col) {
    const qd_part_layout *codes = &encoded->codec.parts[QD_CODES], *scales = &encoded->codec.parts[QD_SCALES];
    const uint8_t *code_row = (const uint8_t *)encoded->parts[QD_CODES] + row * codes->extent.n_cols;
    size_t group = row / scales->per.n_rows * scales->extent.n_cols + col / scales->per.n_cols;
    float scale = qd_load_float(encoded->parts[QD_SCALES], scales->dtype, group);
    CHECK(isfinite(scale) && !signbit(scale));
    if (codes->dtype == QD_I8) return (float)(int8_t)code_row[col] * scale;
    if (codes->dtype == QD_F8_E4M3) return qd_f8_values(QD_F8_E4M3)[code_row[col]] * scale;
    int zero =
        qd_has_zero_points(&encoded->codec) ? ((const uint8_t *)encoded->parts[QD_ZERO_POINTS])[group] : 8;
    return (float)((code_row[col / 2] >> (col % 2 * 4) & 15) - zero) * scale;
}

static void check_decoding(const encoded_matrix *encoded) {
    qd_matrix matrix = encoded->codec.matrix;
    const void *widened = decode_matrix(encoded, QD_F32), *restored = decode_matrix(encoded, matrix.dtype);
    for (size_t i = 0; i < qd_area(qd_whole(matrix.view)); i++) {
        float expected = value_by_formula(encoded, i / matrix.view.n_cols, i % matrix.view.n_cols);
        if (isinf(expected)) expected = copysignf(FLT_MAX, expected);
        CHECK(qd_value_at(widened, QD_F32, i) == expected);
        double narrowed = 0;
        qd_convert_values(&expected, QD_F32, &narrowed, matrix.dtype, 1);
        CHECK(qd_value_at(restored, matrix.dtype, i) == qd_value_at(&narrowed, matrix.dtype, 0));
    }
}

/* Samples saturate, so the large deviations put many values at their type's very limit. */
static void formula_and_error_hold_at_any_magnitude(void) {
    static const struct {
        qd_dtype dtype;
        double deviation, most_error;
    } cases[] = {
        {QD_BF16, 1, 0.13},      {QD_BF16, 0, 0},      {QD_BF16, 2e38, 0.13}, {QD_BF16, 1e-38, 0.13},
        {QD_BF16, 1e-40, 0.13},  {QD_F16, 4e4, 0.13},  {QD_F16, 1e-5, 0.13},  {QD_F16, 6e-8, 0.13},
        {QD_F32, 2e38, 0.13},    {QD_F32, 1e11, 0.13}, {QD_F32, 1e-12, 0.13}, {QD_F32, 1e-38, 0.13},
        {QD_F32, 1e-44, 0.15},   {QD_F64, 1e37, 0.13}, {QD_F64, 1e-43, 0.13}, {QD_F64, 1e-60, 1},
        {QD_F8_E5M2, 1e4, 0.13},
    };
    const qd_extent view = {19, 141};
    const size_t n = qd_area(qd_whole(view));
    for (size_t s = 0; s < QD_COUNT(schemes); s++) {
        for (size_t i = 0; i < QD_COUNT(cases); i++) {
            qd_dtype dtype = cases[i].dtype;
            unit_context("%s on %s near %g", schemes[s], qd_dtype_name(dtype), cases[i].deviation);
            const void *values = gaussian_values(i, n, dtype, cases[i].deviation);
            encoded_matrix encoded;
            if (!CHECK_OK(encode_matrix(&encoded, schemes[s], (qd_matrix){dtype, view, false}, values)))
                continue;
            check_decoding(&encoded);
            double error = reference_error(values, dtype, decode_matrix(&encoded, QD_F32), QD_F32, n);
            CHECK(is_close(qd_relative_error(encoded.sums), error) && error <= cases[i].most_error);
        }
    }
}

static void one_sided_and_lone_values_survive(void) {
    static const double rows[][4] = {{3, 3, 3, 3}, {-3, -3, -3, -3}, {0, 0, 1e-3, 0}, {1e30, 1e-30, -1, 0}};
    for (size_t s = 0; s < QD_COUNT(schemes); s++) {
        for (size_t i = 0; i < QD_COUNT(rows); i++) {
            unit_context("%s on row %zu", schemes[s], i);
            encoded_matrix row;
            if (encode_numbers(&row, schemes[s], rows[i], 4)) CHECK(qd_relative_error(row.sums) < 0.008);
        }
    }
}

/* Rows of ordinary, zero, tiny and huge values share batches, and each row ends in a short group. */
static void a_row_is_encoded_as_if_alone(void) {
    static const char *const grouped[] = {"int8", "fp8:group=32", "int4:group=32", "int4:group=64:asym"};
    static const double deviations[] = {1, 0, 0.02, 3, 1, 1, 1, 1, 0, 1, 1e-30, 1, 0, 1e30, 1, 1, 1, 0, 5};
    enum { N_ROWS = QD_COUNT(deviations), N_COLS = 70 };
    uint16_t values[N_ROWS][N_COLS];
    for (size_t r = 0; r < N_ROWS; r++)
        memcpy(values[r], gaussian_values(r, N_COLS, QD_BF16, deviations[r]), sizeof values[r]);
    for (size_t s = 0; s < QD_COUNT(grouped); s++) {
        encoded_matrix all, row;
        if (!CHECK_OK(encode_matrix(&all, grouped[s], (qd_matrix){QD_BF16, {N_ROWS, N_COLS}}, values)))
            return;
        for (size_t r = 0; r < N_ROWS; r++) {
            unit_context("%s on row %zu", grouped[s], r);
            if (!CHECK_OK(encode_matrix(&row, grouped[s], (qd_matrix){QD_BF16, {1, N_COLS}}, values[r])))
                return;
            for (size_t i = 0; i < row.codec.n_parts; i++) {
                size_t n_bytes = qd_part_bytes(&row.codec.parts[i], qd_whole(row.codec.matrix.view));
                CHECK(memcmp((uint8_t *)all.parts[i] + r * n_bytes, row.parts[i], n_bytes) == 0);
            }
        }
    }
}

/* Beside a zero, a value has the scale and the error that it has alone, but takes the encoder's usual way. */
static void check_single_values(const uint8_t *values, qd_dtype dtype, size_t n) {
    size_t size = qd_value_bytes(dtype);
    uint8_t *pairs = memset(unit_allocate(2 * n * size), 0, 2 * n * size);
    for (size_t i = 0; i < n; i++) memcpy(pairs + 2 * i * size, values + i * size, size);
    encoded_matrix alone, paired;
    if (!CHECK_OK(encode_matrix(&alone, "int8:axis=0", (qd_matrix){dtype, {1, n}, false}, values)) ||
        !CHECK_OK(encode_matrix(&paired, "int8:group=2", (qd_matrix){dtype, {1, 2 * n}, false}, pairs)))
        return;
    size_t n_equal = 0;
    for (size_t i = 0; i < n; i++)
        n_equal += ((int8_t *)alone.parts[QD_CODES])[i] == ((int8_t *)paired.parts[QD_CODES])[2 * i];
    CHECK(n_equal == n && memcmp(alone.parts[QD_SCALES], paired.parts[QD_SCALES], n * size) == 0);
    CHECK(alone.sums.difference == paired.sums.difference && alone.sums.source == paired.sums.source);
}

static void groups_of_one_value_are_like_any_others(void) {
    for (size_t d = 0; d < 2; d++) {
        qd_dtype dtype = d ? QD_F16 : QD_BF16;
        unit_context("every %s", qd_dtype_name(dtype));
        size_t n = 2 * (size_t)qd_nearest_encoding(INFINITY, dtype);
        uint16_t *values = unit_allocate(n * sizeof *values);
        for (size_t i = 0; i < n; i++) values[i] = (uint16_t)(i / 2 | i % 2 << 15);
        check_single_values((const uint8_t *)values, dtype, n);
    }
    for (int exponent = -36; exponent <= 36; exponent += 12) {
        unit_context("F32 near 2^%d", exponent);
        check_single_values(gaussian_values(1, 1001, QD_F32, ldexp(1, exponent)), QD_F32, 1001);
    }
}

static void refusal_gives_the_cause_and_the_place(void) {
    static const struct {
        qd_dtype dtype;
        double value;
        const char *cause;
    } cases[] = {
        {QD_BF16, NAN, "the NaN"},           {QD_F16, -NAN, "the NaN"},
        {QD_F32, -INFINITY, "the infinity"}, {QD_F64, INFINITY, "the infinity"},
        {QD_F8_E4M3, NAN, "the NaN"},        {QD_F64, -1e300, "-1e+300 overflows F32"},
    };
    const qd_region region = {128, 0, 3, 70};
    double numbers[3 * 70] = {1};
    uint8_t room[3][sizeof numbers];
    for (size_t s = 0; s < QD_COUNT(schemes); s++) {
        for (size_t i = 0; i < QD_COUNT(cases); i++) {
            unit_context("%s with %g", schemes[s], cases[i].value);
            numbers[2 * 70 + 67] = cases[i].value;
            qd_codec codec;
            if (!CHECK_OK(open_codec(&codec, schemes[s], (qd_matrix){cases[i].dtype, {131, 70}, false})))
                continue;
            qd_status status = codec.scheme->encode(
                &codec, region, values_from(numbers, QD_COUNT(numbers), cases[i].dtype), cases[i].dtype,
                (void *[]){room[0], room[1], room[2]}, &(qd_error_sums){0, 0});
            CHECK_FAILS(status, QD_FAILED, cases[i].cause);
            CHECK(unit_message_has("at row 130, column 67"));
        }
    }
}

static void gaussian_weights_meet_the_error_targets(void) {
    static const struct {
        const char *scheme;
        double target;
    } cases[] = {{"int8", 0.0095},       {"fp8", 0.028},       {"fp8:block=128", 0.028},  {"int4", 0.102},
                 {"int4:axis=0", 0.102}, {"int4:asym", 0.096}, {"int4:group=5632", 0.111}};
    const qd_matrix matrix = {QD_BF16, {128, 5632}, false};
    const size_t n = qd_area(qd_whole(matrix.view));
    const void *values = gaussian_values(7, n, QD_BF16, 0.02);
    for (size_t i = 0; i < QD_COUNT(cases); i++) {
        encoded_matrix encoded;
        if (!CHECK_OK(encode_matrix(&encoded, cases[i].scheme, matrix, values))) continue;
        double error = reference_error(values, QD_BF16, decode_matrix(&encoded, QD_BF16), QD_BF16, n);
        unit_context("%s has error %g", cases[i].scheme, error);
        CHECK(error <= cases[i].target);
    }
}

static void largest_group_overflows_no_sum(void) {
    const qd_matrix matrix = {QD_F32, {1, QD_MAX_GROUP + 1}, false};
    float *values = unit_allocate(matrix.view.n_cols * sizeof *values);
    for (size_t i = 0; i < matrix.view.n_cols; i++) values[i] = 0xfp30F;
    encoded_matrix row;
    if (!CHECK_OK(encode_matrix(&row, "int4:group=2000000:asym", matrix, values))) return;
    CHECK(row.codec.parts[QD_SCALES].extent.n_cols == 2 && qd_relative_error(row.sums) < 1e-5);
}

/* The data owes nothing to libm, so the checksum holds for every compiler, level and architecture. A change
 * that means to alter the encoders' choices changes it too. */
static void output_is_the_same_everywhere(void) {
    double numbers[20 * 333];
    uint64_t seed = 3;
    for (size_t i = 0; i < QD_COUNT(numbers); i++) {
        uint64_t bits = random_bits(&seed);
        numbers[i] = (double)(int32_t)bits * (double)(bits >> 32) * 0x1p-63;
    }
    qd_checksum checksum;
    qd_checksum_start(&checksum);
    for (size_t s = 0; s < QD_COUNT(schemes); s++) {
        for (qd_dtype dtype = QD_F16; dtype <= QD_F64; dtype++) {
            qd_matrix matrix = {dtype, {20, 333}, false};
            encoded_matrix encoded;
            if (!CHECK_OK(encode_matrix(&encoded, schemes[s], matrix,
                                        values_from(numbers, QD_COUNT(numbers), dtype))))
                return;
            qd_checksum_add(&checksum, &encoded.sums, sizeof encoded.sums);
            for (size_t i = 0; i < encoded.codec.n_parts; i++)
                qd_checksum_add(&checksum, encoded.parts[i],
                                qd_part_bytes(&encoded.codec.parts[i], qd_whole(matrix.view)));
        }
    }
    unit_context("the checksum is 0x%016" PRIx64, qd_checksum_value(&checksum));
    CHECK(qd_checksum_value(&checksum) == 0x0ae60053e17b4d5dU);
}

const unit_case unit_cases[] = {
    UNIT_CASE(known_values_give_known_bytes),
    UNIT_CASE(fp8_rounds_every_bf16_to_nearest_even),
    UNIT_CASE(formula_and_error_hold_at_any_magnitude),
    UNIT_CASE(one_sided_and_lone_values_survive),
    UNIT_CASE(a_row_is_encoded_as_if_alone),
    UNIT_CASE(groups_of_one_value_are_like_any_others),
    UNIT_CASE(refusal_gives_the_cause_and_the_place),
    UNIT_CASE(gaussian_weights_meet_the_error_targets),
    UNIT_CASE(largest_group_overflows_no_sum),
    UNIT_CASE(output_is_the_same_everywhere),
    {0},
};
