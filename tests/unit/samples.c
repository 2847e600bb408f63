#include "samples.h"

#include "harness.h"
#include "values.h"

#include <math.h>
#include <string.h>

/* The upper halves of two steps of a linear congruential generator, whose lower bits are poor. */
uint64_t random_bits(uint64_t *seed) {
    uint64_t bits = 0;
    for (int half = 0; half < 2; half++) {
        *seed = *seed * 6364136223846793005U + 1442695040888963407U;
        bits = bits << 32 | *seed >> 32;
    }
    return bits;
}

void *values_from(const double numbers[], size_t n_values, qd_dtype dtype) {
    void *values = unit_allocate(qd_dtype_bytes(dtype, n_values));
    if (dtype == QD_F64) return memcpy(values, numbers, n_values * sizeof *numbers);
    qd_convert_values(numbers, QD_F64, values, dtype, n_values);
    return values;
}

static double random_fraction(uint64_t *seed) {
    return (double)((random_bits(seed) >> 11) + 1) * 0x1p-53;
}

void *gaussian_values(uint64_t seed, size_t n_values, qd_dtype dtype, double deviation) {
    double *numbers = unit_allocate(n_values * sizeof *numbers);
    for (size_t i = 0; i < n_values; i++) {
        double radius = sqrt(-2 * log(random_fraction(&seed)));
        numbers[i] = deviation * radius * cos(2 * M_PI * random_fraction(&seed));
    }
    return values_from(numbers, n_values, dtype);
}

qd_status open_codec(qd_codec *codec, const char *scheme, qd_matrix matrix) {
    qd_spec spec;
    QD_TRY(qd_spec_parse(scheme, &spec));
    return qd_codec_open(codec, &spec, matrix);
}

qd_status encode_matrix(encoded_matrix *encoded, const char *scheme, qd_matrix matrix, const void *values) {
    *encoded = (encoded_matrix){0};
    const qd_codec *codec = &encoded->codec;
    QD_TRY(open_codec(&encoded->codec, scheme, matrix));
    qd_region whole = qd_whole(matrix.view);
    if (codec->scheme->needs_peak) encoded->codec.peak = qd_find_peak(values, matrix.dtype, qd_area(whole));
    for (size_t i = 0; i < codec->n_parts; i++)
        encoded->parts[i] = unit_allocate_guarded(qd_part_bytes(&codec->parts[i], whole));
    return codec->scheme->encode(codec, whole, values, matrix.dtype, encoded->parts, &encoded->sums);
}

void *decode_matrix(const encoded_matrix *encoded, qd_dtype dtype) {
    const qd_codec *codec = &encoded->codec;
    qd_region whole = qd_whole(codec->matrix.view);
    void *values = unit_allocate_guarded(qd_dtype_bytes(dtype, qd_area(whole)));
    codec->scheme->decode(codec, whole, (const void *const *)encoded->parts, values, dtype);
    return values;
}

void *cut_region(const void *array, qd_dtype dtype, uint64_t n_cols, qd_region region) {
    size_t size = qd_value_bytes(dtype), row_bytes = region.n_cols * size;
    char *cut = unit_allocate(region.n_rows * row_bytes);
    for (size_t r = 0; r < region.n_rows; r++)
        memcpy(cut + r * row_bytes, (const char *)array + ((region.row + r) * n_cols + region.col) * size,
               row_bytes);
    return cut;
}

double reference_error(const void *source, qd_dtype source_dtype, const void *decoded, qd_dtype decoded_dtype,
                       size_t n_values) {
    long double difference = 0, norm = 0;
    for (size_t i = 0; i < n_values; i++) {
        long double was = qd_value_at(source, source_dtype, i), is = qd_value_at(decoded, decoded_dtype, i);
        difference += (is - was) * (is - was);
        norm += was * was;
    }
    return difference == 0 ? 0 : (double)sqrtl(difference / norm);
}

bool is_close(double actual, double expected) {
    return fabs(actual - expected) <= 1e-4 * fabs(expected);
}
