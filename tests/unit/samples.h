/* Seeded test data, and matrices encoded from it. Memory lasts until the case ends. */
#ifndef UNIT_SAMPLES_H
#define UNIT_SAMPLES_H

#include "scheme.h"

/* Advances *seed. */
uint64_t random_bits(uint64_t *seed);

/* `numbers` rounded to a float dtype. */
void *values_from(const double numbers[], size_t n_values, qd_dtype dtype);

void *gaussian_values(uint64_t seed, size_t n_values, qd_dtype dtype, double deviation);

typedef struct {
    qd_codec codec;
    void *parts[QD_MAX_PARTS];
    qd_error_sums sums;
} encoded_matrix;

/* Encodes `values`, of the matrix's dtype, in one call. */
qd_status encode_matrix(encoded_matrix *encoded, const char *scheme, qd_matrix matrix, const void *values);

void *decode_matrix(const encoded_matrix *encoded, qd_dtype dtype);

/* A dense copy of `region` of an array that is `n_cols` wide. */
void *cut_region(const void *array, qd_dtype dtype, uint64_t n_cols, qd_region region);

/* The relative error, by the definition and in long double. */
double reference_error(const void *source, qd_dtype source_dtype, const void *decoded, qd_dtype decoded_dtype,
                       size_t n_values);

/* To within a part in 10,000. */
bool is_close(double actual, double expected);

qd_status open_codec(qd_codec *codec, const char *scheme, qd_matrix matrix);

#endif
