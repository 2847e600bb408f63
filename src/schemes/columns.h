/* What the schemes share that encode whole columns, for matrix products whose inputs meet the rows. */
#ifndef QD_COLUMNS_H
#define QD_COLUMNS_H

#include "kernels.h"
#include "runs.h"

enum { QD_STRIP_COLS = 256 };

/* Makes the cell `n_cols` whole columns. Fails if they are too tall. */
qd_status qd_take_columns(qd_codec *codec, uint64_t n_cols);

/* Declares a part with `width` elements for each column. */
void qd_add_column_part(qd_codec *codec, const char *name, qd_dtype dtype, uint64_t width);

/* A dense region's values, and the error of those that have been rounded. */
typedef struct {
    const void *values;
    qd_dtype dtype;
    qd_region region;
    qd_bundle bundle; /* says how to round; the rest of it is filled in */
    qd_error_sums sums;
} qd_interleaver;

/* Gives a word for each column of `rows`, which counts within the region: at most as many rows as fill a
 * word, and QD_STRIP_COLS columns. */
void qd_interleave(qd_interleaver *from, qd_region rows, uint32_t columns[QD_STRIP_COLS]);

#endif
