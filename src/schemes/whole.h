/* Decoding a whole scheme into any columns and any float type. */
#ifndef QD_WHOLE_H
#define QD_WHOLE_H

#include "scheme.h"

typedef struct {
    const qd_codec *codec;
    const void *state;
    void *scratch;
    float *room; /* for `n_room_rows` rows of the view */
    uint64_t n_room_rows;
} qd_whole_decoder;

/* Writes `n_cols` values of each row, from column `col` on. */
void qd_decode_whole(qd_whole_decoder with, qd_row_list rows, uint64_t col, uint64_t n_cols, void *values,
                     qd_dtype dtype);

#endif
