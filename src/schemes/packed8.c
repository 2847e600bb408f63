/* `packed8avx2` and `packed8avx512`: FBGEMM's 7-bit codes, with a scale and a zero point for each column.
 * Tiles are stored whole, and in a tile the codes of four rows of a column lie together. */
#include "arithmetic.h"
#include "columns.h"
#include "floats.h"
#include "values.h"

#include <math.h>

enum { CODES, SCALES, ZERO_POINTS, OFFSETS };
enum { LOWEST_CODE = -64, HIGHEST_CODE = 63 };

static qd_status lay_out_tiles(qd_codec *codec, qd_extent tile) {
    qd_extent view = codec->matrix.view;
    QD_TRY(qd_take_columns(codec, tile.n_cols));
    uint64_t width = tile.n_rows * tile.n_cols;
    qd_extent extent = {qd_ceil_div(view.n_rows, tile.n_rows), qd_ceil_div(view.n_cols, tile.n_cols) * width};
    codec->parts[codec->n_parts++] = (qd_part_layout){"codes", QD_I8, extent, tile, width};
    qd_add_column_part(codec, "scales", QD_F32, 1);
    qd_add_column_part(codec, "zero_points", QD_I32, 1);
    qd_add_column_part(codec, "offsets", QD_I32, 1);
    return QD_OK;
}

static qd_status configure_avx2(qd_codec *codec) {
    return lay_out_tiles(codec, (qd_extent){512, 8});
}

static qd_status configure_avx512(qd_codec *codec) {
    return lay_out_tiles(codec, (qd_extent){256, 32});
}

/* Where a row meets the first column of the tile that holds `col`. */
static uint8_t *tile_row(const qd_held *held, uint64_t row, uint64_t col) {
    qd_extent tile = held->codec->parts[CODES].per;
    uint64_t within = row % QD_BUNDLE_ROWS;
    return qd_held_at(held, CODES, row, col) + (row % tile.n_rows - within) * tile.n_cols + within;
}

static void decode_run(const qd_held *held, uint64_t row, uint64_t col, size_t n_values, float *values) {
    const qd_part_layout *part = &held->codec->parts[CODES];
    const uint8_t *codes = tile_row(held, row, col), *scales = qd_held_at(held, SCALES, row, col),
                  *zeros = qd_held_at(held, ZERO_POINTS, row, col);
    for (size_t i = 0, tile = 0, within = col % part->per.n_cols; i < n_values; i++) {
        int32_t zero;
        memcpy(&zero, zeros + i * sizeof zero, sizeof zero);
        float code = (int8_t)codes[tile * part->width + within * QD_BUNDLE_ROWS];
        float value = (code - (float)zero) * qd_load_float(scales, QD_F32, i);
        values[i] = isinf(value) ? copysignf(FLT_MAX, value) : value;
        if (++within == part->per.n_cols) within = 0, tile++;
    }
}

typedef struct {
    float scales[QD_STRIP_COLS], zeros[QD_STRIP_COLS];
} column_steps;

static void choose_steps(const qd_interleaver *from, qd_region strip, column_steps *steps) {
    float lows[QD_STRIP_COLS], highs[QD_STRIP_COLS], spare[QD_STRIP_COLS];
    for (size_t c = 0; c < QD_STRIP_COLS; c++) highs[c] = -(lows[c] = c < strip.n_cols ? FLT_MAX : 0);
    for (uint64_t r = 0; r < strip.n_rows; r++)
        qd_kernels()->bound_columns(
            qd_as_floats(from->values, from->dtype, r * from->region.n_cols + strip.col, strip.n_cols, spare),
            strip.n_cols, lows, highs);
    for (size_t c = 0; c < QD_STRIP_COLS; c++) {
        float scale = fminf(highs[c] - lows[c], FLT_MAX) / (HIGHEST_CODE - LOWEST_CODE);
        /* FBGEMM divides by zero where a column is constant, as padding is. */
        bool is_ordinary = scale >= FLT_MIN && isfinite(highs[c]);
        steps->scales[c] =
            is_ordinary ? scale : fmaxf(fminf(fabsf(highs[c]), FLT_MAX) / HIGHEST_CODE, FLT_MIN);
        steps->zeros[c] = is_ordinary ? truncf(HIGHEST_CODE - highs[c] / scale) : 0;
    }
}

static void encode_strip(const qd_held *held, qd_interleaver from, qd_region strip, qd_error_sums *sums) {
    const qd_part_layout *part = &held->codec->parts[CODES];
    uint64_t col = held->region.col + strip.col;
    column_steps steps;
    choose_steps(&from, strip, &steps);
    from.bundle.scales = steps.scales;
    from.bundle.zeros = steps.zeros;
    uint32_t words[QD_STRIP_COLS], offsets[QD_STRIP_COLS] = {0};
    for (uint64_t r = 0; r < strip.n_rows; r += QD_BUNDLE_ROWS) {
        qd_interleave(
            &from, (qd_region){r, strip.col, qd_min(QD_BUNDLE_ROWS, strip.n_rows - r), strip.n_cols}, words);
        uint8_t *to = tile_row(held, r, col);
        for (size_t c = 0, tile = 0; c < strip.n_cols; c += part->per.n_cols, tile++)
            memcpy(to + tile * part->width, words + c,
                   qd_min(part->per.n_cols, strip.n_cols - c) * sizeof *words);
        for (size_t c = 0; c < strip.n_cols; c++)
            for (unsigned shift = 0; shift < 32; shift += 8)
                offsets[c] += (uint32_t)(int8_t)(words[c] >> shift);
    }
    for (size_t c = 0; c < strip.n_cols; c++) {
        words[c] = (uint32_t)(int64_t)steps.zeros[c];
        offsets[c] -= words[c] * (uint32_t)strip.n_rows;
    }
    memcpy(qd_held_at(held, SCALES, 0, col), steps.scales, strip.n_cols * sizeof *steps.scales);
    memcpy(qd_held_at(held, ZERO_POINTS, 0, col), words, strip.n_cols * sizeof *words);
    memcpy(qd_held_at(held, OFFSETS, 0, col), offsets, strip.n_cols * sizeof *offsets);
    sums->difference += from.sums.difference;
    sums->source += from.sums.source;
}

static qd_status encode(const qd_codec *codec, qd_region region, const void *values, qd_dtype dtype,
                        void *const parts[], qd_error_sums *sums) {
    if (qd_area(region) == 0) return QD_OK;
    qd_held held = {codec, region, (const void *const *)parts};
    qd_interleaver from = {
        values, dtype, region, {.bits = 8, .lowest = LOWEST_CODE, .highest = HIGHEST_CODE}};
    qd_error_sums quick = {0, 0};
    memset(parts[CODES], 0, qd_part_bytes(&codec->parts[CODES], region));
    for (uint64_t c = 0; c < region.n_cols; c += QD_STRIP_COLS)
        encode_strip(&held, from, (qd_region){0, c, region.n_rows, qd_min(QD_STRIP_COLS, region.n_cols - c)},
                     &quick);
    return qd_measure_by_runs(&held, decode_run, values, dtype, &quick, sums);
}

static void decode(const qd_codec *codec, qd_region region, const void *const parts[], void *values,
                   qd_dtype dtype) {
    qd_decode_by_runs(&(qd_held){codec, region, parts}, decode_run, values, dtype);
}

const qd_scheme qd_scheme_packed8avx2 = {
    .name = "packed8avx2",
    .options_help = "",
    .summary = "FBGEMM's 7-bit integers, in tiles for AVX2",
    .family = QD_MARIAN_SCHEMES,
    .configure = configure_avx2,
    .encode = encode,
    .decode = decode,
};

const qd_scheme qd_scheme_packed8avx512 = {
    .name = "packed8avx512",
    .options_help = "",
    .summary = "FBGEMM's 7-bit integers, in tiles for AVX-512",
    .family = QD_MARIAN_SCHEMES,
    .configure = configure_avx512,
    .encode = encode,
    .decode = decode,
};
