/* Measuring the error of decoded values. */
#include "arithmetic.h"
#include "harness.h"
#include "samples.h"

#include <math.h>

static qd_error_sums measure(const double source[], const double decoded[], size_t n_values, qd_dtype dtype) {
    qd_error_sums sums = {0, 0};
    qd_measure_error(values_from(source, n_values, dtype), dtype, values_from(decoded, n_values, dtype),
                     dtype, n_values, &sums);
    return sums;
}

static void sums_follow_the_definition_at_any_magnitude(void) {
    static const double deviations[] = {1, 1e-20, 1e-38, 1e20, 1e37};
    enum { N_VALUES = 5001 };
    for (size_t i = 0; i < QD_COUNT(deviations); i++) {
        for (qd_dtype from = QD_F16; from <= QD_F64; from++) {
            for (qd_dtype to = QD_F16; to <= QD_F64; to++) {
                if (deviations[i] != 1 && from == QD_F16) continue;
                unit_context("%s against %s near %g", qd_dtype_name(to), qd_dtype_name(from), deviations[i]);
                void *source = gaussian_values(i, N_VALUES, from, deviations[i]);
                void *decoded = gaussian_values(i, N_VALUES, to, deviations[i] * 1.01);
                qd_error_sums sums = {0, 0};
                qd_measure_error(source, from, decoded, to, N_VALUES, &sums);
                CHECK(
                    is_close(qd_relative_error(sums), reference_error(source, from, decoded, to, N_VALUES)));
            }
        }
    }
}

static void equal_special_values_differ_by_nothing(void) {
    for (qd_dtype dtype = QD_F16; dtype <= QD_F64; dtype++) {
        qd_error_sums sums =
            measure((double[]){NAN, INFINITY, -0.0, 3, 4}, (double[]){NAN, INFINITY, 0, 3, 5}, 5, dtype);
        CHECK(sums.difference == 1 && sums.source == 25);
        CHECK(is_close(qd_relative_error(sums), 0.2));
    }
}

static void unequal_special_values_differ_infinitely(void) {
    static const double pairs[][2] = {
        {NAN, 1}, {1, NAN}, {INFINITY, -INFINITY}, {1, INFINITY}, {INFINITY, NAN}};
    for (size_t i = 0; i < QD_COUNT(pairs); i++)
        CHECK(qd_relative_error(measure(&pairs[i][0], &pairs[i][1], 1, QD_BF16)) == INFINITY);
}

static void zeros_have_no_error_unless_they_change(void) {
    CHECK(qd_relative_error(measure((double[]){0}, (double[]){0}, 1, QD_F32)) == 0);
    CHECK(qd_relative_error(measure((double[]){0}, (double[]){1e-30}, 1, QD_F32)) == INFINITY);
}

const unit_case unit_cases[] = {
    UNIT_CASE(sums_follow_the_definition_at_any_magnitude),
    UNIT_CASE(equal_special_values_differ_by_nothing),
    UNIT_CASE(unequal_special_values_differ_infinitely),
    UNIT_CASE(zeros_have_no_error_unless_they_change),
    {0},
};
