/* The integer codes of the scaled schemes as levels, for groups that run along rows. */
#include "scaled.h"

#include "arithmetic.h"
#include "floats.h"

enum { HIGHEST_INT4 = 15 };

qd_levels qd_scaled_list_steps(const qd_codec *codec, qd_region region, const void *const parts[],
                               float *steps, float *offsets) {
    const qd_part_layout *part = &codec->parts[QD_SCALES];
    qd_region held = qd_part_region(part, region);
    bool is_int4 = qd_scaled_code(codec) == QD_CODE_INT4;
    const uint8_t *zeros = qd_has_zero_points(codec) ? parts[QD_ZERO_POINTS] : NULL;
    for (uint64_t row = 0, index = 0, done = 0; row < region.n_rows; row++) {
        for (uint64_t col = region.col, group = held.col; group < held.col + held.n_cols; group++, index++) {
            float step = qd_load_float(parts[QD_SCALES], part->dtype, index);
            int zero = zeros ? zeros[index] : is_int4 ? QD_MIDDLE_ZERO : 0;
            uint64_t end = qd_min((group + 1) * part->per.n_cols, region.col + region.n_cols);
            for (; col < end; col++, done++) {
                steps[done] = step;
                offsets[done] = step * (float)-zero;
            }
        }
    }
    return is_int4 ? (qd_levels){.highest = HIGHEST_INT4}
                   : (qd_levels){.lowest = -INT8_MAX, .highest = INT8_MAX};
}

void qd_scaled_put_levels(const qd_codec *codec, qd_region region, const uint8_t *levels,
                          void *const parts[]) {
    uint8_t *codes = parts[QD_CODES];
    if (qd_scaled_code(codec) == QD_CODE_INT8) {
        for (uint64_t i = 0; i < qd_area(region); i++) codes[i] = (uint8_t)(levels[i] - INT8_MAX);
        return;
    }
    for (uint64_t row = 0; row < region.n_rows; row++, levels += region.n_cols)
        for (uint64_t col = 0; col < region.n_cols; col += 2)
            *codes++ = (uint8_t)(levels[col] | (col + 1 < region.n_cols ? levels[col + 1] << 4 : 0));
}
