/* `int8` where each value is a group of its own, as in the columns of a matrix with one row. */
#ifndef QD_SCALED_SINGLES_H
#define QD_SCALED_SINGLES_H

#include "scheme.h"

typedef struct {
    const uint8_t *values;
    qd_dtype dtype, scale_dtype;
    size_t n_values;
    uint8_t *codes, *scales;
} qd_singles;

/* Encodes values from `first` on, and stops before any that is huge, tiny or not finite. Returns how far it
 * got. The bytes are those of the encoder for any groups. */
size_t qd_encode_int8_singles(const qd_singles *row, size_t first, qd_error_sums *sums);

#endif
