/* Floats must be the original's, rounded to their type. Codes may come from any honest encoder, so they are
 * measured against the original and our own encoding of it, in five ways:
 *
 *   the whole tensor  may have a few times our error: GPTQ and an imatrix trade it for one that matters
 *   any 32 values     may have more still, but not so much that a damaged block could hide in the mean
 *   the codes         must be nearly the nearest for the stored scales, where all encoders choose those
 *   its peers         if one tensor has exactly our codes, the others of its scheme must have our error
 *   the order         of values that share a scale must be the original's, if the encoder only rounds
 *
 * The last three show a fine-tune whose change is smaller than the rounding. The order needs no margin: it
 * survives any choice of scales, any cast on the way and any rule for ties, whereas a fine-tune swaps some
 * close values on either side of a step.
 *
 * The margins follow the file's method (method.h), which the stored tensors carry: an importance if an
 * imatrix may have guided them, and `is_compensated`. Compensation leaves little of the last three, and may
 * move a few values by many times their size. Damage then shows in values that vanish or explode, and in long
 * runs that have lost their signs. */
#include "judgement.h"

#include "arithmetic.h"
#include "fp4.h"
#include "kernels.h"
#include "leaves.h"
#include "scaled.h"
#include "values.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum { WINDOW = 32, WINDOWS_AT_ONCE = 8, CELLS_BEYOND_CHANCE = 64 };

/* Ratios of errors. */
#define TENSOR_LIMIT 3.0
#define WINDOW_LIMIT 6.0
#define COMPENSATION_LIMIT 30.0 /* of a window; GPTQ reached 13 on SmolLM2, in int4 */
#define LEAST_SIZE_LEFT 0.5     /* of such a window */
#define NEAREST_LIMIT 1.02
#define REFITTED_LIMIT 1.35 /* llama-quantize reached 1.11 on SmolLM2, in Q4_0 with an imatrix */
#define PEER_LIMIT 1.01
#define GUIDED_PEER_LIMIT 2.0 /* an imatrix may guide some tensors and not others */

/* For a file that says it is compensated. The comments give the most that SmolLM2 reached. */
#define COMPENSATED_TENSOR_LIMIT 4.0   /* 2.2, in NVFP4 */
#define COMPENSATED_WINDOW_LIMIT 100.0 /* 33, in FP4 */
#define COMPENSATED_NEAREST_LIMIT 2.0  /* 1.23 in super-blocks; smaller blocks may be repacked integers */
#define COMPENSATED_FREE_ERROR                                                                               \
    0.1 /* relative; 0.036 in int8, whose scales are fixed beforehand and so clip */

/* At one or two bits, zeros are within those ratios. So a codebook's tensor may go only this share of the way
 * from our squared error to theirs, and a block that is no better than they are must keep its larger values'
 * signs. */
#define SHARE_OF_ZEROS 0.75
#define SIGNS_LOST_LIMIT 0.3 /* beyond the share that we lose; noise loses half */

/* Relative errors. */
#define LEAST_GUIDED_DAMAGE 0.9 /* of a window that an imatrix may have clipped; 0.6 has been seen */
#define MOST_CLIPPED 0.65       /* by our guided search, in int4 and MXFP4 */
#define MOST_CLIPPED_IN_NVFP4 0.35
#define LEAST_DAMAGE                                                                                         \
    0.125 /* of a window: one large value may be rounded luckily by us and badly by others                   \
           */
#define USUAL_CODEBOOK_ERROR 0.15 /* at least; we may have met a point by luck */
#define BF16_DETOUR 0x1p-9        /* of an original that was cast on its way to the encoder */
#define COMPUTED_LIMIT 1e-5       /* of values that each converter computes from a config */
#define SAME_FACTORS 1e-3         /* of a whole scheme's copy, which may have wider or narrower factors */

/* Encoders choose codes before they round a scale to F16, which is coarse for tiny scales. */
#define SUBNORMAL_SCALE_ERROR 2e-6

static double square(double x) {
    return x * x;
}

static void note_wrong(const qd_tile_pair *p, uint64_t index, qd_evidence *evidence) {
    uint64_t row = p->tile.row + index / p->tile.n_cols - p->slice.row;
    uint64_t col = p->tile.col + index % p->tile.n_cols - p->slice.col;
    if (!evidence->first_wrong)
        evidence->first_wrong = (uint32_t)(row * p->task->source->slice.n_cols + col + 1);
}

static void examine_floats(const qd_tile_pair *p, qd_evidence *evidence) {
    qd_dtype dtype = p->stored_dtype;
    bool is_computed = p->task->target->parts->store->kind == QD_STORE_MEMORY;
    for (uint64_t first = 0, n; first < qd_area(p->tile) && !evidence->first_wrong; first += n) {
        double rounded[QD_MAX_RUN];
        n = qd_min(QD_MAX_RUN, qd_area(p->tile) - first);
        const void *stored = (const char *)p->stored + first * qd_value_bytes(dtype);
        const void *wanted = (const char *)p->original + first * qd_value_bytes(p->original_dtype);
        if (p->original_dtype != dtype) {
            qd_convert_values(wanted, p->original_dtype, rounded, dtype, n);
            wanted = rounded;
        }
        if (memcmp(stored, wanted, n * qd_value_bytes(dtype)) == 0) continue;
        for (uint64_t i = 0; i < n; i++) {
            double is = qd_value_at(stored, dtype, i), was = qd_value_at(wanted, dtype, i);
            bool is_close = is_computed && fabs(is - was) <= COMPUTED_LIMIT * fabs(was);
            if (is != was && !is_close && !(isnan(is) && isnan(was))) note_wrong(p, first + i, evidence);
        }
    }
}

static qd_error_sums measure(const float *original, const float *values, uint64_t n_values) {
    qd_error_sums sums = {0};
    qd_measure_error(original, QD_F32, values, QD_F32, n_values, &sums);
    return sums;
}

/* The tile is encoded as a matrix of its own. Returns false if the scheme cannot take it. */
static bool encode_again(const qd_tile_pair *p, const qd_spec *spec, const float *original, float *decoded) {
    qd_codec codec;
    qd_matrix matrix = {.dtype = p->codec->matrix.dtype, .view = {p->tile.n_rows, p->tile.n_cols}};
    qd_region all = qd_whole(matrix.view);
    if (qd_codec_open(&codec, spec, matrix) != QD_OK) return false;
    codec.peak = qd_without_factors(&codec.spec) ? qd_nvfp4_peak(p->codec, p->parts) : p->task->peak;
    void *parts[QD_MAX_PARTS];
    uint64_t n_bytes = 0;
    for (size_t i = 0; i < codec.n_parts; i++) {
        parts[i] = p->code_room + n_bytes;
        n_bytes += qd_part_room(&codec.parts[i], matrix.view);
        if (n_bytes > p->code_room_bytes) return false;
    }
    if (codec.scheme->encode(&codec, all, original, QD_F32, parts, &(qd_error_sums){0}) != QD_OK)
        return false;
    codec.scheme->decode(&codec, all, (const void *const *)parts, decoded, QD_F32);
    return true;
}

/* GGUF's NVFP4 with factors, which has no encoder of its own. */
static bool has_factors_beside_blocks(const qd_codec *codec) {
    return qd_without_factors(&codec->spec) == &qd_spec_nvfp4;
}

/* A damaged factor would ruin our encoding too, and so excuse itself. */
static bool encode_under_factors(const qd_tile_pair *p, const float *original, float *decoded) {
    const float *factors = p->parts[p->codec->n_parts - 1];
    uint64_t n_values = qd_area(p->tile);
    for (uint64_t i = 0; i < n_values; i++) decoded[i] = original[i] / factors[i / p->tile.n_cols];
    if (!encode_again(p, &qd_spec_nvfp4, decoded, decoded)) return false;
    for (uint64_t i = 0; i < n_values; i++) decoded[i] *= factors[i / p->tile.n_cols];
    qd_error_sums error = measure(original, decoded, n_values);
    return error.difference <= square(MOST_CLIPPED_IN_NVFP4) * error.source;
}

/* Returns false if the scheme cannot take the tile. */
static bool make_ours(const qd_tile_pair *p, const float *original, float *ours) {
    const qd_spec *original_spec = p->task->target->scheme;
    if (has_factors_beside_blocks(p->codec) && qd_scheme_of(original_spec)->is_plain)
        return encode_under_factors(p, original, ours);
    if (p->codec->scheme->encode &&
        !(qd_without_factors(&p->codec->spec) && qd_without_factors(original_spec)))
        return encode_again(p, &p->codec->spec, original, ours);
    /* qdist makes such codes only by moving them. */
    memcpy(ours, original, qd_area(p->tile) * sizeof *ours);
    return true;
}

static bool has_one_scale(const qd_tensor *stored) {
    return stored->n_parts > 1 && qd_is_repeated(&stored->parts[1]);
}

/* The squared error of a value that an honest encoder may have on top of ours. */
static double allowance(const qd_tile_pair *p) {
    if (p->codec->scheme->round_again) return square(SUBNORMAL_SCALE_ERROR);
    if (!has_one_scale(p->task->source)) return 0;
    /* We would have given each row a scale. The finest step of FP8 is that of its subnormals. */
    double scale = qd_value_at(p->parts[1], p->codec->parts[1].dtype, 0);
    return square(qd_dtype_is_integer(p->codec->parts[0].dtype) ? scale : scale * 0x1p-9) / 12;
}

typedef struct {
    double usual;        /* the squared error of an average window of the tile */
    double least_damage; /* as a relative error */
    double compensation; /* the ratio of errors that it may explain, or 0 */
} tolerance;

/* GPTQ moves the errors of early columns into later ones, which may then be far off. But they grow by it,
 * whereas lost bytes make values vanish. */
static bool may_be_compensation(const float *stored, uint64_t n_values, qd_error_sums error, double most) {
    return error.difference <= most &&
           measure(stored, stored, n_values).source >= square(LEAST_SIZE_LEFT) * error.source;
}

static void look_for_damage(const qd_tile_pair *p, const float *original, const float *ours, tolerance t,
                            qd_evidence *evidence) {
    const float *stored = p->stored;
    uint64_t n_values = qd_area(p->tile);
    for (uint64_t first = 0, end; first < n_values && !evidence->first_wrong; first = end) {
        end = qd_min(first + (uint64_t)WINDOWS_AT_ONCE * WINDOW, n_values);
        if (measure(original + first, stored + first, end - first).difference <=
            square(WINDOW_LIMIT) * t.usual)
            continue;
        for (uint64_t at = first; at < end; at += WINDOW) {
            uint64_t n = qd_min(WINDOW, end - at);
            qd_error_sums error = measure(original + at, stored + at, n);
            double expected = fmax(t.usual, measure(original + at, ours + at, n).difference);
            bool is_far = error.difference >
                          fmax(square(WINDOW_LIMIT) * expected, square(t.least_damage) * error.source);
            if (is_far && !may_be_compensation(stored + at, n, error, square(t.compensation) * expected))
                note_wrong(p, at, evidence);
        }
    }
}

static bool has_lost_signs(const float *original, const float *stored, const float *ours, uint64_t n_values) {
    if (measure(stored, stored, n_values).source == 0) return true;
    double mean = 0, n_large = 0, n_lost = 0;
    for (uint64_t i = 0; i < n_values; i++) mean += fabsf(original[i]) / (double)n_values;
    for (uint64_t i = 0; i < n_values; i++) {
        if (fabsf(original[i]) <= mean) continue;
        n_large++;
        n_lost += (original[i] * (double)stored[i] < 0) - (original[i] * (double)ours[i] < 0);
    }
    return n_large >= WINDOW && n_lost > SIGNS_LOST_LIMIT * n_large;
}

/* A block that is tiny beside the others may vanish honestly, when its F16 scale underflows. */
static void look_for_lost_blocks(const qd_tile_pair *p, const float *original, const float *ours,
                                 double reference, qd_evidence *evidence) {
    const float *stored = p->stored;
    double usual = reference * QD_SPAN / (double)qd_area(p->tile);
    for (uint64_t at = 0; at + QD_SPAN <= qd_area(p->tile) && !evidence->first_wrong; at += QD_SPAN) {
        qd_error_sums error = measure(original + at, stored + at, QD_SPAN);
        if (error.difference > fmax(square(LEAST_GUIDED_DAMAGE) * error.source, 2 * usual) &&
            error.difference > 2 * measure(original + at, ours + at, QD_SPAN).difference &&
            has_lost_signs(original + at, stored + at, ours + at, QD_SPAN))
            note_wrong(p, at, evidence);
    }
}

/* Compensation changes many values, and the error of a whole tile only moderately. */
static bool may_be_compensated(const qd_tile_pair *p, const float *original, const float *ours,
                               double reference) {
    const float *stored = p->stored;
    uint64_t n_values = qd_area(p->tile), n_others = 0;
    for (uint64_t i = 0; i < n_values; i++) n_others += stored[i] != ours[i];
    return n_others > n_values / 8 &&
           measure(original, stored, n_values).difference <= square(WINDOW_LIMIT) * reference;
}

static double compensation_limit(const qd_tile_pair *p, const float *original, const float *ours,
                                 double reference) {
    if (p->task->source->is_compensated) return COMPENSATED_WINDOW_LIMIT;
    return !p->codec->scheme->round_again && may_be_compensated(p, original, ours, reference)
               ? COMPENSATION_LIMIT
               : 0;
}

static bool has_swapped_pair(const qd_tile_pair *p, const float *original, uint64_t first, uint64_t stride,
                             uint64_t n_values) {
    float was[WINDOW], is[WINDOW];
    for (uint64_t i = 0; i < WINDOW; i++) {
        uint64_t at = first + qd_min(i, n_values - 1) * stride;
        was[i] = original[at];
        is[i] = ((const float *)p->stored)[at];
    }
    int n_swapped = 0;
    for (uint64_t i = 0; i < n_values; i++)
        for (size_t j = 0; j < WINDOW; j++) n_swapped += (was[i] < was[j]) & (is[i] > is[j]);
    return n_swapped > 0;
}

/* Of the values under one scale. A super-block has a scale for each 16 or 32. */
static qd_extent extent_of_scale(const qd_codec *codec) {
    if (codec->n_parts > 1 && !has_factors_beside_blocks(codec)) return codec->parts[1].per;
    return (qd_extent){.n_rows = 1, .n_cols = codec->cell.n_cols == WINDOW ? WINDOW : WINDOW / 2};
}

/* Compares within runs along the rows, or down the columns if those have the scales. */
static bool is_out_of_order(const qd_tile_pair *p, const float *original) {
    qd_extent per = extent_of_scale(p->codec);
    qd_region tile = p->tile;
    bool goes_down = per.n_cols == 1;
    uint64_t n_lines = goes_down ? tile.n_cols : tile.n_rows, length = goes_down ? tile.n_rows : tile.n_cols;
    uint64_t start = goes_down ? tile.row : tile.col, group = goes_down ? per.n_rows : per.n_cols;
    uint64_t stride = goes_down ? tile.n_cols : 1, line_stride = goes_down ? 1 : tile.n_cols;
    for (uint64_t line = 0; line < n_lines; line++) {
        for (uint64_t at = 0, n; at < length; at += n) {
            n = qd_min(qd_min(WINDOW, length - at), group - (start + at) % group);
            if (has_swapped_pair(p, original, line * line_stride + at * stride, stride, n)) return true;
        }
    }
    return false;
}

static bool may_be_guided(const qd_tensor *stored, const qd_codec *codec) {
    return stored->importance && (qd_can_be_guided(codec) || has_factors_beside_blocks(codec));
}

/* llama-quantize writes GGUF's blocks too. Elsewhere, the reach of our own trials sets the bound. */
static double least_damage(const qd_tensor *stored, const qd_codec *codec) {
    if (!may_be_guided(stored, codec)) return LEAST_DAMAGE;
    if (codec->scheme->family == QD_BLOCK_SCHEMES) return LEAST_GUIDED_DAMAGE;
    if (codec->scheme->family == QD_SCALED_SCHEMES)
        return qd_scaled_code(codec) == QD_CODE_INT4 ? MOST_CLIPPED : LEAST_DAMAGE;
    return codec->parts[QD_SCALES].per.n_cols == QD_NVFP4_GROUP ? MOST_CLIPPED_IN_NVFP4 : MOST_CLIPPED;
}

static void examine_codes(const qd_tile_pair *p, qd_evidence *evidence) {
    uint64_t n_values = qd_area(p->tile);
    float *original = p->room, *ours = p->room + n_values;
    if (p->original != original)
        qd_convert_values(p->original, p->original_dtype, original, QD_F32, n_values);
    if (!make_ours(p, original, ours)) {
        /* Only a type with scales refuses values; one of floats may refuse a tile that is narrower than its
         * own. */
        for (uint64_t i = 0; i < n_values; i++) ours[i] = original[i] * (float)(1 + BF16_DETOUR);
    }
    double extra = allowance(p) * (double)n_values;
    double reference = measure(original, ours, n_values).difference + extra;
    bool is_same = memcmp(ours, p->stored, n_values * sizeof *ours) == 0;
    evidence->reference += reference;
    evidence->has_other_codes |= !is_same;
    if (is_same) {
        evidence->nearest += reference;
        return;
    }
    const qd_scheme *scheme = p->codec->scheme;
    bool is_compensated = p->task->source->is_compensated;
    if (!evidence->is_out_of_order && !scheme->codes_runs && !is_compensated)
        evidence->is_out_of_order = is_out_of_order(p, original);
    if (scheme->block_cols == QD_SPAN || is_compensated)
        look_for_lost_blocks(p, original, ours, reference, evidence);
    tolerance t = {.usual = reference * WINDOW / (double)n_values,
                   .least_damage = least_damage(p->task->source, p->codec),
                   .compensation = compensation_limit(p, original, ours, reference)};
    look_for_damage(p, original, ours, t, evidence);
    if (!scheme->round_again) return;
    evidence->may_be_refitted = !scheme->round_again(p->codec, p->tile, p->parts, original, ours);
    evidence->nearest += measure(original, ours, n_values).difference + extra;
    if (is_compensated) return;
    look_for_damage(p, original, ours, (tolerance){.usual = t.usual, .least_damage = LEAST_DAMAGE}, evidence);
}

void qd_examine_tile(const qd_tile_pair *pair, qd_evidence *evidence) {
    if (pair->codec->scheme->is_plain)
        examine_floats(pair, evidence);
    else if (!qd_is_whole(pair->codec))
        examine_codes(pair, evidence);
}

void qd_case_add(qd_case *c, const qd_tensor *stored, uint64_t slice, qd_evidence evidence) {
    c->reference += evidence.reference;
    c->nearest += evidence.nearest;
    c->may_be_refitted |= evidence.may_be_refitted;
    c->is_out_of_order |= evidence.is_out_of_order;
    c->has_other_codes |= evidence.has_other_codes;
    if (c->has_wrong_place || !evidence.first_wrong) return;
    qd_region region = qd_grid_at(qd_whole(stored->view), stored->slice, slice);
    c->has_wrong_place = true;
    c->wrong_row = region.row + (evidence.first_wrong - 1) / stored->slice.n_cols;
    c->wrong_col = region.col + (evidence.first_wrong - 1) % stored->slice.n_cols;
}

static bool has_peers(const qd_task *task, const qd_codec *codec) {
    return !codec->scheme->is_plain && !qd_is_whole(codec) && codec->scheme->family != QD_BLOCK_SCHEMES &&
           !has_one_scale(task->source) && !task->source->is_compensated;
}

bool qd_is_our_encoding(const qd_task *task, const qd_case *c) {
    qd_codec codec;
    return !c->has_other_codes && c->reference > 0 && qd_tensor_codec(task->source, &codec) == QD_OK &&
           has_peers(task, &codec) &&
           qd_grid_count(qd_whole(task->source->view), codec.cell) >= CELLS_BEYOND_CHANCE;
}

static qd_status refuse_error(const qd_case *c, const char *rival, double rival_difference) {
    return qd_fail(
        "its error is %.3g, and %s %.3g", qd_relative_error(c->error), rival,
        qd_relative_error((qd_error_sums){.difference = rival_difference, .source = c->error.source}));
}

static double most_error(const qd_tensor *stored, const qd_scheme *scheme, const qd_case *c) {
    double source = c->error.source, reference = c->reference, most;
    if (scheme->codes_runs)
        most = square(TENSOR_LIMIT) * fmax(reference, square(USUAL_CODEBOOK_ERROR) * source);
    else if (stored->is_compensated)
        most = fmax(square(COMPENSATED_TENSOR_LIMIT) * reference, square(COMPENSATED_FREE_ERROR) * source);
    else
        return square(TENSOR_LIMIT) * reference;
    return reference < source / 2 ? fmin(most, reference + SHARE_OF_ZEROS * (source - reference)) : most;
}

static bool is_far_from_nearest(const qd_tensor *stored, const qd_scheme *scheme, const qd_case *c,
                                double error) {
    if (stored->is_compensated)
        return scheme->block_cols == QD_SPAN && error > square(COMPENSATED_NEAREST_LIMIT) * c->nearest;
    return error > square(c->may_be_refitted ? REFITTED_LIMIT : NEAREST_LIMIT) * c->nearest;
}

static qd_status judge_codes(const qd_task *task, const qd_codec *codec, const qd_case *c,
                             qd_encoder encoder) {
    bool may_be_cast = qd_dtype_bits(task->target->dtype) > 16;
    double error = c->error.difference - (may_be_cast ? square(BF16_DETOUR) * c->error.source : 0);
    double peer_limit = may_be_guided(task->source, codec) ? GUIDED_PEER_LIMIT : PEER_LIMIT;
    if (c->has_wrong_place) {
        refuse_error(c, "its scheme gives", c->reference);
        return qd_fail("%s, with values far off from row %" PRIu64 ", column %" PRIu64, qd_message(),
                       c->wrong_row, c->wrong_col);
    }
    if (!(error <= most_error(task->source, codec->scheme, c)) ||
        (encoder.is_ours && has_peers(task, codec) &&
         c->error.difference > square(peer_limit) * c->reference))
        return refuse_error(c, "its scheme gives", c->reference);
    if (codec->scheme->round_again && is_far_from_nearest(task->source, codec->scheme, c, error))
        return refuse_error(c, "rounding to its own scales gives", c->nearest);
    if (encoder.only_rounds && c->is_out_of_order)
        return qd_fail("its values are in another order of size, which rounding cannot cause");
    return QD_OK;
}

qd_status qd_judge(const qd_task *task, const qd_case *c, qd_encoder encoder) {
    qd_codec codec;
    QD_TRY(qd_tensor_codec(task->source, &codec));
    double rel_error = qd_relative_error(c->error);
    if (codec.scheme->is_plain && c->has_wrong_place)
        return qd_fail("it has another value at row %" PRIu64 ", column %" PRIu64, c->wrong_row,
                       c->wrong_col);
    if (codec.scheme->is_plain) return isinf(c->error.difference) ? qd_fail("it has other values") : QD_OK;
    if (!qd_is_whole(&codec)) return judge_codes(task, &codec, c, encoder);
    /* A fit is too dear to repeat. Any does better than zeros. */
    bool is_copy = qd_same_spec(task->source->scheme, task->target->scheme);
    return rel_error < (is_copy ? SAME_FACTORS : 1) ? QD_OK : qd_fail("its error is %.3g", rel_error);
}
