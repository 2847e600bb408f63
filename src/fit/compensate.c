/* With H = S U^T U S, the error E of a row costs |U S E|^2. U is upper triangular, so term k of that sum
 * holds only the errors from place k on. The places are therefore rounded from the last to the first, each to
 * the level that best cancels its term, given the errors so far. That is GPTQ, without its inverse.
 *
 * The places go by spans, and for each:
 *
 *  1. One product gathers what the finished spans add to its terms.
 *  2. A triangular solve gives the values that would cancel all of those. The scheme's own encoder
 *     chooses its scales for them, weighing each column by what its error still costs.
 *  3. If the scheme rounds each value by itself, the span is rounded again with those scales, place by place.
 *     Otherwise, as with a codebook, the encoder's codes stay, and only later spans make up for them.
 *
 * A scale that reaches beyond a span is chosen beforehand, from the source's values.
 *
 * All rows take each step together, so the arrays here have a line for each place, with an entry for each
 * row. */
#include "compensate.h"

#include "arithmetic.h"
#include "blas.h"
#include "hessian.h"
#include "scaled.h"
#include "values.h"

#include <math.h>

enum { SPAN = QD_HESSIAN_SPAN, STRIDE = 16 /* places that are rounded between two products */ };

/* The columns of a correlation's factor have length 1, but for F16's rounding. */
#define LENGTH_TOLERANCE 0x1p-8F
#define LEAST_DIAGONAL 0x1p-8F

typedef struct {
    qd_codec codec;
    qd_region rows, span;
    const void *values;
    qd_dtype dtype;
    qd_hessian_source hessian;
    void *const *parts;
    bool has_wide_scales;

    float *scales; /* S */
    int32_t *order;
    uint16_t *halves;
    float *factor; /* the span's rows of U, from its first place on */
    uint64_t pitch;
    float *lengths;                           /* of U's columns, squared, as far as they were read */
    float *errors;                            /* S E, of the block */
    float *weights, *terms, *steps, *offsets; /* of the span, in lines */
    float *dense, *other_dense;               /* likewise, in rows */
    uint8_t *levels, *dense_levels;
    void *span_parts[QD_MAX_PARTS];
    uint64_t columns[SPAN]; /* of each place, within the span */
} compensator;

bool qd_can_compensate(const qd_codec *codec) {
    return qd_can_be_guided(codec) && (codec->scheme->put_levels || SPAN % codec->cell.n_cols == 0);
}

static void *take(char *room, uint64_t *used, uint64_t n_bytes) {
    void *bytes = room ? room + *used : NULL;
    *used += qd_round_up(n_bytes, QD_BUFFER_ALIGNMENT);
    return bytes;
}

/* Returns the bytes that it took. */
static uint64_t divide_room(compensator *c, uint64_t n_rows, char *room) {
    uint64_t used = 0, n_cols = c->codec.matrix.view.n_cols, widest = qd_widest_hessian_block(n_cols);
    uint64_t n_places = qd_min(SPAN, n_cols), n_values = n_places * n_rows;
    c->scales = take(room, &used, n_cols * sizeof(float));
    c->order = take(room, &used, n_cols * sizeof(int32_t));
    c->halves = take(room, &used, n_places * widest * sizeof(uint16_t));
    c->factor = take(room, &used, n_places * widest * sizeof(float));
    c->lengths = take(room, &used, widest * sizeof(float));
    c->errors = take(room, &used, widest * n_rows * sizeof(float));
    float **arrays[] = {&c->weights, &c->terms, &c->steps, &c->offsets, &c->dense, &c->other_dense};
    for (size_t i = 0; i < QD_COUNT(arrays); i++) *arrays[i] = take(room, &used, n_values * sizeof(float));
    c->levels = take(room, &used, n_values);
    c->dense_levels = take(room, &used, n_values);
    /* A span that starts inside a group meets one more. */
    for (size_t i = 0; i < c->codec.n_parts; i++) {
        const qd_part_layout *part = &c->codec.parts[i];
        uint64_t n_elements = (qd_ceil_div(n_places, part->per.n_cols) + 1) * part->width;
        c->span_parts[i] = take(room, &used, qd_dtype_bytes(part->dtype, n_rows * n_elements));
    }
    return used;
}

uint64_t qd_compensation_bytes(const qd_codec *codec, uint64_t n_rows) {
    return divide_room(&(compensator){.codec = *codec}, n_rows, NULL);
}

static void move_span_parts(const compensator *c, bool is_back) {
    for (size_t i = 0; i < c->codec.n_parts; i++) {
        const qd_part_layout *part = &c->codec.parts[i];
        qd_region all = qd_part_region(part, c->rows), some = qd_part_region(part, c->span);
        uint64_t n_bytes = qd_dtype_bytes(part->dtype, some.n_cols);
        for (uint64_t row = 0; row < some.n_rows; row++) {
            char *in_all = (char *)c->parts[i] + qd_dtype_bytes(part->dtype, row * all.n_cols + some.col);
            char *in_span = (char *)c->span_parts[i] + row * n_bytes;
            memcpy(is_back ? in_all : in_span, is_back ? in_span : in_all, n_bytes);
        }
    }
}

/* Between the span's rows and its lines, a few rows at a time for the cache's sake. */
#define FOR_EACH_VALUE(c, statement)                                                                         \
    for (uint64_t n_rows = (c)->span.n_rows, n_cols = (c)->span.n_cols, top = 0; top < n_rows;               \
         top += STRIDE)                                                                                      \
        for (uint64_t place = 0; place < n_cols; place++)                                                    \
            for (uint64_t row = top; row < qd_min(top + STRIDE, n_rows); row++) {                            \
                uint64_t in_line = place * n_rows + row, in_row = row * n_cols + (c)->columns[place];        \
                statement;                                                                                   \
            }

static void to_lines(const compensator *c, const float *dense, float *lines) {
    FOR_EACH_VALUE(c, lines[in_line] = dense[in_row])
}

static float scale_at(const compensator *c, uint64_t place) {
    return c->scales[c->span.col + c->columns[place]];
}

static qd_status refuse_hessian(void) {
    return qd_fail("its Hessian in the imatrix is damaged; run qdist calibrate again");
}

/* Finds the span that ends at this place of the block. */
static qd_status find_span(compensator *c, qd_hessian_block block, uint64_t end, bool *is_done) {
    const int32_t *order = c->order + block.col;
    uint64_t last = (uint64_t)order[end - 1] - block.col;
    if (last >= block.n_cols || is_done[last / SPAN]) return refuse_hessian();
    is_done[last / SPAN] = true;
    c->span = c->rows;
    c->span.col = block.col + last / SPAN * SPAN;
    c->span.n_cols = qd_min(SPAN, block.col + block.n_cols - c->span.col);
    bool is_taken[SPAN] = {0};
    for (uint64_t place = 0; place < c->span.n_cols; place++) {
        uint64_t column = c->columns[place] = (uint64_t)order[end - c->span.n_cols + place] - c->span.col;
        if (column >= c->span.n_cols || is_taken[column]) return refuse_hessian();
        is_taken[column] = true;
    }
    return QD_OK;
}

static bool has_unit_lengths(const float *lengths, uint64_t n, bool is_whole) {
    int n_sound = 0;
    float least = is_whole ? 1 - LENGTH_TOLERANCE : 0;
    for (uint64_t i = 0; i < n; i++) n_sound += (lengths[i] >= least) & (lengths[i] <= 1 + LENGTH_TOLERANCE);
    return n_sound == (int)n;
}

static qd_status load_factor(compensator *c, qd_hessian_block block, uint64_t first) {
    uint64_t n = c->pitch = block.n_cols - first, n_values = qd_triangle_offset(n, c->span.n_cols);
    float *lengths = c->lengths + first;
    QD_TRY(c->hessian.read(c->hessian.context, QD_FACTOR,
                           block.offset + qd_triangle_offset(block.n_cols, first), n_values, c->halves));
    memset(lengths, 0, c->span.n_cols * sizeof *lengths);
    for (uint64_t place = 0; place < c->span.n_cols; place++) {
        float *row = c->factor + place * n;
        qd_convert_values(c->halves + qd_triangle_offset(n, place), QD_F16, row + place, QD_F32, n - place);
        if (!(row[place] >= LEAST_DIAGONAL)) return refuse_hessian();
        for (uint64_t i = place; i < n; i++) lengths[i] += row[i] * row[i];
    }
    return has_unit_lengths(lengths, n, first == 0) ? QD_OK : refuse_hessian();
}

static void load_weights(const compensator *c) {
    for (uint64_t row = 0; row < c->span.n_rows; row++) {
        uint64_t first = row * c->rows.n_cols + c->span.col;
        qd_convert_values((const char *)c->values + first * qd_value_bytes(c->dtype), c->dtype,
                          c->dense + row * c->span.n_cols, QD_F32, c->span.n_cols);
    }
    to_lines(c, c->dense, c->weights);
}

/* Adds to the terms of the first `n_terms` places what the errors of some later places give. */
static void gather_terms(const compensator *c, uint64_t n_terms, const float *errors, uint64_t first,
                         uint64_t n_places) {
    int n_rows = (int)c->span.n_rows;
    if (n_terms == 0 || n_places == 0) return;
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, (int)n_terms, n_rows, (int)n_places, 1,
                c->factor + first, (int)c->pitch, errors + first * c->span.n_rows, n_rows, 1, c->terms,
                n_rows);
}

static qd_status encode_span(compensator *c) {
    uint64_t n_places = c->span.n_cols;
    float *shifts = c->steps, importance[SPAN], inverses[SPAN];
    memcpy(shifts, c->terms, qd_area(c->span) * sizeof *shifts);
    cblas_strsm(CblasRowMajor, CblasLeft, CblasUpper, CblasNoTrans, CblasNonUnit, (int)n_places,
                (int)c->span.n_rows, 1, c->factor, (int)c->pitch, shifts, (int)c->span.n_rows);
    for (uint64_t place = 0; place < n_places; place++) {
        float share = 0, scale = scale_at(c, place);
        for (uint64_t i = 0; i <= place; i++)
            share += c->factor[i * c->pitch + place] * c->factor[i * c->pitch + place];
        importance[c->columns[place]] = share * scale * scale;
        inverses[place] = 1 / scale;
    }
    FOR_EACH_VALUE(c, c->dense[in_row] += shifts[in_line] * inverses[place])
    qd_codec codec = c->codec;
    codec.importance.values = importance;
    return codec.scheme->encode(&codec, c->span, c->dense, QD_F32, c->span_parts, &(qd_error_sums){0});
}

/* `targets` becomes the decoded values. */
static void round_line(qd_levels of, uint64_t n_rows, const float *restrict steps,
                       const float *restrict offsets, float *restrict targets, uint8_t *restrict levels) {
    float lowest = (float)of.lowest, highest = (float)of.highest;
    for (uint64_t row = 0; row < n_rows; row++) {
        float step = steps[row], is_flat = (float)(step == 0);
        targets[row] = (targets[row] - offsets[row]) * (1 - is_flat) / (step + is_flat);
    }
    if (of.alphabet) {
        memset(levels, 0, n_rows);
        for (int i = 0; i < of.highest; i++) {
            float midpoint = (float)(of.alphabet[i] + of.alphabet[i + 1]) / 2;
            for (uint64_t row = 0; row < n_rows; row++) levels[row] += targets[row] > midpoint;
        }
        for (uint64_t row = 0; row < n_rows; row++)
            targets[row] = steps[row] * (float)of.alphabet[levels[row]];
        return;
    }
    for (uint64_t row = 0; row < n_rows; row++) {
        float within = targets[row] > lowest ? targets[row] : lowest;
        int level = (int)((within < highest ? within : highest) - lowest + 0.5F);
        levels[row] = (uint8_t)level;
        targets[row] = steps[row] * (float)(level + of.lowest) + offsets[row];
    }
}

static void round_place(const compensator *c, qd_levels of, uint64_t place, uint64_t n_pending,
                        float *errors) {
    uint64_t n_rows = c->span.n_rows, line = place * n_rows;
    const float *factor = c->factor + place * c->pitch, *weights = c->weights + line;
    float *restrict terms = c->terms + line, scale = scale_at(c, place),
                    inverse = 1 / (factor[place] * scale);
    for (uint64_t later = place + 1; later <= place + n_pending; later++)
        for (uint64_t row = 0; row < n_rows; row++)
            terms[row] += factor[later] * errors[later * n_rows + row];
    for (uint64_t row = 0; row < n_rows; row++) terms[row] = weights[row] + terms[row] * inverse;
    round_line(of, n_rows, c->steps + line, c->offsets + line, terms, c->levels + line);
    for (uint64_t row = 0; row < n_rows; row++) errors[line + row] = (weights[row] - terms[row]) * scale;
}

static void round_span(const compensator *c, float *errors) {
    const qd_scheme *scheme = c->codec.scheme;
    qd_levels of =
        scheme->list_steps(&c->codec, c->span, (const void *const *)c->span_parts, c->dense, c->other_dense);
    to_lines(c, c->dense, c->steps);
    to_lines(c, c->other_dense, c->offsets);
    for (uint64_t end = c->span.n_cols, first; end > 0; end = first) {
        first = end - qd_min(end, STRIDE);
        for (uint64_t place = end; place-- > first;) round_place(c, of, place, end - 1 - place, errors);
        gather_terms(c, first, errors, first, end - first);
    }
    FOR_EACH_VALUE(c, c->dense_levels[in_row] = c->levels[in_line])
    scheme->put_levels(&c->codec, c->span, c->dense_levels, c->span_parts);
}

static void keep_codes(const compensator *c, float *errors) {
    c->codec.scheme->decode(&c->codec, c->span, (const void *const *)c->span_parts, c->dense, QD_F32);
    FOR_EACH_VALUE(c, errors[in_line] = (c->weights[in_line] - c->dense[in_row]) * scale_at(c, place))
}

static qd_status compensate_block(compensator *c, qd_hessian_block block) {
    bool is_done[QD_MAX_BLOCK_COLS / SPAN] = {0};
    for (uint64_t end = block.n_cols, first; end > 0; end = first) {
        QD_TRY(find_span(c, block, end, is_done));
        first = end - c->span.n_cols;
        float *errors = c->errors + first * c->span.n_rows;
        QD_TRY(load_factor(c, block, first));
        load_weights(c);
        memset(c->terms, 0, qd_area(c->span) * sizeof *c->terms);
        gather_terms(c, c->span.n_cols, errors, c->span.n_cols, block.n_cols - end);
        if (c->has_wide_scales)
            move_span_parts(c, false);
        else
            QD_TRY(encode_span(c));
        (c->codec.scheme->put_levels ? round_span : keep_codes)(c, errors);
        move_span_parts(c, true);
    }
    return QD_OK;
}

static void measure(compensator *c, qd_error_sums *sums) {
    c->span = c->rows;
    for (; c->span.col < c->rows.n_cols; c->span.col += SPAN) {
        c->span.n_cols = qd_min(SPAN, c->rows.n_cols - c->span.col);
        move_span_parts(c, false);
        c->codec.scheme->decode(&c->codec, c->span, (const void *const *)c->span_parts, c->dense, QD_F32);
        for (uint64_t row = 0; row < c->rows.n_rows; row++)
            qd_measure_error((const char *)c->values +
                                 (row * c->rows.n_cols + c->span.col) * qd_value_bytes(c->dtype),
                             c->dtype, c->dense + row * c->span.n_cols, QD_F32, c->span.n_cols, sums);
    }
}

qd_status qd_compensate(const qd_codec *codec, qd_region rows, const void *values, qd_dtype dtype,
                        qd_hessian_source hessian, void *room, void *const parts[], qd_error_sums *sums) {
    compensator c = {.codec = *codec,
                     .rows = rows,
                     .values = values,
                     .dtype = dtype,
                     .hessian = hessian,
                     .parts = parts,
                     .has_wide_scales = SPAN % codec->cell.n_cols != 0};
    qd_prepare_blas();
    divide_room(&c, rows.n_rows, room);
    QD_TRY(hessian.read(hessian.context, QD_SUMS, 0, rows.n_cols, c.scales));
    QD_TRY(hessian.read(hessian.context, QD_ORDER, 0, rows.n_cols, c.order));
    c.codec.importance.values = c.scales;
    c.codec.importance.set_rows = codec->matrix.view.n_rows;
    if (c.has_wide_scales)
        QD_TRY(codec->scheme->encode(&c.codec, rows, values, dtype, parts, &(qd_error_sums){0}));
    qd_column_scales(c.scales, rows.n_cols, c.scales);
    for (qd_hessian_block block = {0}; qd_next_hessian_block(rows.n_cols, &block);)
        QD_TRY(compensate_block(&c, block));
    measure(&c, sums);
    return QD_OK;
}
