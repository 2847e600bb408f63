/* The error of decoded values against their source. */
#include "arithmetic.h"
#include "kernels.h"
#include "values.h"

#include <math.h>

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
