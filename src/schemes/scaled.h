/* What the schemes share that store codes, and a scale for each group of them:
 *
 *   value[r][c] = (code[r][c] - zero) * scale[r / group rows][c / group columns]
 *
 * A group is a run within a row, a run within a column, or a block. */
#ifndef QD_SCALED_H
#define QD_SCALED_H

#include "kernels.h"
#include "scheme.h"

enum { QD_CODES, QD_SCALES, QD_ZERO_POINTS };

/* A cell's limit, and that of a group within a column, for which a slice must hold as many rows. */
enum { QD_MAX_GROUP = 1 << 20, QD_MAX_COLUMN_GROUP = QD_MAX_RUN };

qd_code qd_scaled_code(const qd_codec *codec);

qd_status qd_scaled_encode(const qd_codec *codec, qd_region region, const void *values, qd_dtype dtype,
                           void *const parts[], qd_error_sums *sums);

/* Of any codec. An importance ranks the columns within a group, so it cannot guide scales that span rows. */
static inline bool qd_can_be_guided(const qd_codec *codec) {
    return codec->scheme->heeds_importance &&
           (codec->scheme->family != QD_SCALED_SCHEMES ||
            (codec->parts[QD_SCALES].per.n_rows == 1 && codec->parts[QD_SCALES].per.n_cols > 1));
}

qd_levels qd_scaled_list_steps(const qd_codec *codec, qd_region region, const void *const parts[],
                               float *steps, float *offsets);
void qd_scaled_put_levels(const qd_codec *codec, qd_region region, const uint8_t *levels,
                          void *const parts[]);

static inline bool qd_has_zero_points(const qd_codec *codec) {
    return codec->n_parts > QD_ZERO_POINTS;
}

#endif
