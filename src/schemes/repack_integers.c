/* int4 and int8 into GGUF's blocks of 32. Each block takes the scale of its group, and keeps its codes:
 *
 *   symmetric int4    q4_0
 *   asymmetric int4   q5_0, whose levels hold every code less its zero point; or q4_1, with an offset of
 *                     -zero * scale, which F16 has to round
 *   int8              q8_0
 *
 * F16 holds a BF16 scale from 2^-17 to 65280. A smaller one is rounded and the codes stay, which loses far
 * less than rounding the values again. Whatever is lost is measured. */
#include "arithmetic.h"
#include "blocks.h"
#include "floats.h"
#include "repack.h"
#include "scaled.h"
#include "values.h"

#include <math.h>

enum { RUN = 32 };

static bool has_whole_blocks(const qd_codec *from, const qd_scheme *scheme) {
    if (from->scheme != scheme) return false;
    qd_extent group = from->parts[QD_SCALES].per;
    return group.n_rows == 1 && group.n_cols % RUN == 0 && qd_kernels_take(from->matrix.dtype);
}

static bool is_int4(const qd_codec *from) {
    return has_whole_blocks(from, &qd_scheme_int4);
}

static bool is_symmetric_int4(const qd_codec *from) {
    return is_int4(from) && !qd_has_zero_points(from);
}

static bool is_int8(const qd_codec *from) {
    return has_whole_blocks(from, &qd_scheme_int8);
}

static bool has_wide_scales(const qd_codec *from) {
    return from->parts[QD_SCALES].dtype == QD_F32;
}

static bool always(const qd_codec *from) {
    (void)from;
    return true;
}

/* A group's scale and zero point, and what the blocks make of them. */
typedef struct {
    double scale, step_error, offset_error;
    int zero, shift; /* to add to a code less that, for its level */
    uint16_t halves[2];
} group_scale;

static bool narrow(const qd_held *from, const qd_span_search *search, uint64_t row, uint64_t col,
                   group_scale *group) {
    const qd_codec *codec = from->codec;
    group->scale = qd_value_at(qd_held_at(from, QD_SCALES, row, col), codec->parts[QD_SCALES].dtype, 0);
    group->zero = qd_has_zero_points(codec)          ? *qd_held_at(from, QD_ZERO_POINTS, row, col)
                  : codec->scheme == &qd_scheme_int4 ? QD_MIDDLE_ZERO
                                                     : 0;
    float wanted[] = {(float)group->scale, search->has_offsets ? (float)(-group->zero * group->scale) : 0};
    if (group->zero > 15 || !(fabsf(wanted[0]) <= qd_largest_finite(QD_F16)) ||
        fabsf(wanted[1]) > qd_largest_finite(QD_F16))
        return false;
    qd_convert_values(wanted, QD_F32, group->halves, QD_F16, QD_COUNT(wanted));
    double step = qd_f16_to_float(group->halves[0]);
    group->shift = search->has_offsets ? group->zero : -search->lowest;
    group->step_error = step - group->scale;
    group->offset_error = search->has_offsets ? qd_f16_to_float(group->halves[1]) + step * group->zero : 0;
    return true;
}

static void move_block(const uint8_t *codes, bool is_paired, group_scale *group, const qd_block_type *type,
                       uint8_t *stored, qd_error_sums *sums) {
    int8_t steps[RUN];
    uint8_t levels[RUN];
    if (!is_paired) memcpy(steps, codes, RUN);
    for (size_t i = 0; is_paired && i < RUN / 2; i++) {
        steps[2 * i] = (int8_t)((codes[i] & 15) - group->zero);
        steps[2 * i + 1] = (int8_t)((codes[i] >> 4) - group->zero);
    }
    int sum = 0, squares = 0;
    for (size_t i = 0; i < RUN; i++) {
        levels[i] = (uint8_t)(steps[i] + group->shift);
        sum += steps[i];
        squares += steps[i] * steps[i];
    }
    type->pack(&(qd_block){.levels = levels, .halves = {group->halves[0], group->halves[1]}}, stored);
    double a = group->step_error, b = group->offset_error;
    sums->source += group->scale * group->scale * squares;
    if (a != 0 || b != 0) sums->difference += fmax(0, a * a * squares + 2 * a * b * sum + b * b * RUN);
}

static bool move(const qd_held *from, const qd_scheme *to, uint8_t *stored, qd_error_sums *sums) {
    const qd_block_type *type = to->details;
    bool is_paired = from->codec->scheme == &qd_scheme_int4;
    uint64_t length = from->codec->parts[QD_SCALES].per.n_cols;
    qd_region region = from->region;
    const uint8_t *codes = from->parts[QD_CODES];
    qd_error_sums own = {0};
    for (uint64_t row = region.row; row < region.row + region.n_rows; row++) {
        for (uint64_t col = region.col, end = col + region.n_cols; col < end;) {
            group_scale group;
            if (!narrow(from, &type->search, row, col, &group)) return false;
            for (uint64_t next = qd_min(end, col - col % length + length); col < next; col += RUN) {
                move_block(codes, is_paired, &group, type, stored, &own);
                codes += RUN >> is_paired;
                stored += type->n_bytes;
            }
        }
    }
    sums->difference += own.difference;
    sums->source += own.source;
    return true;
}

#define INTO(name, takes_codec, rounds_codec)                                                                \
    static bool move_into_##name(const qd_held *from, void *const parts[], qd_error_sums *sums) {            \
        return move(from, &qd_scheme_##name, parts[0], sums);                                                \
    }                                                                                                        \
    const qd_repack qd_repack_integers_##name = {.to = &qd_spec_##name,                                      \
                                                 .takes = (takes_codec),                                     \
                                                 .rounds_scales = (rounds_codec),                            \
                                                 .move = move_into_##name}

INTO(q4_0, is_symmetric_int4, has_wide_scales);
INTO(q4_1, is_int4, always);
INTO(q5_0, is_int4, has_wide_scales);
INTO(q8_0, is_int8, has_wide_scales);
