/* Marian's schemes. They serve matrix products whose inputs meet the rows, so most of them store a column's
 * values together, and their cell is one or more whole columns.
 *
 * The integer ones transpose as they round. A kernel rounds a few rows of a strip of columns, and gives each
 * column one 32-bit word with the codes of those rows. What is left is to move whole words to their places.
 * Each decoder gives a run of one row, and runs.h does the rest. */
#include "arithmetic.h"
#include "floats.h"
#include "kernels.h"
#include "options.h"
#include "runs.h"
#include "values.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum { CODES }; /* the first part of the integer schemes */
enum { MAX_CELL_VALUES = 1 << 20, STRIP_COLS = 256 };

/* Makes the cell `n_cols` whole columns. Fails if they are too tall. */
static qd_status take_columns(qd_codec *codec, uint64_t n_cols) {
    uint64_t n_rows = qd_max(codec->matrix.view.n_rows, 1);
    codec->cell = (qd_extent){n_rows, n_cols};
    if (n_rows > MAX_CELL_VALUES / n_cols)
        return qd_fail("%s takes at most %" PRIu64 " rows, and it has %" PRIu64,
                       qd_spec_text(&codec->spec).text, MAX_CELL_VALUES / n_cols, n_rows);
    return qd_require_floats(codec);
}

/* Declares a part with `width` elements for each column. */
static void add_column_part(qd_codec *codec, const char *name, qd_dtype dtype, uint64_t width) {
    qd_extent view = codec->matrix.view;
    codec->parts[codec->n_parts++] = (qd_part_layout){.name = name,
                                                      .dtype = dtype,
                                                      .extent = {view.n_rows > 0, view.n_cols * width},
                                                      .per = {codec->cell.n_rows, 1},
                                                      .width = width};
}

/* A dense region's values, and the error of those that have been rounded. */
typedef struct {
    const void *values;
    qd_dtype dtype;
    qd_region region;
    qd_bundle bundle; /* says how to round; the rest of it is filled in */
    qd_error_sums sums;
} interleaver;

/* Gives a word for each column of `rows`, which counts within the region: at most as many rows as fill a
 * word, and STRIP_COLS columns. */
static void interleave(interleaver *from, qd_region rows, uint32_t columns[STRIP_COLS]) {
    float spare[QD_BUNDLE_ROWS][STRIP_COLS];
    qd_bundle bundle = from->bundle;
    bundle.n_rows = rows.n_rows;
    bundle.n_cols = rows.n_cols;
    for (size_t r = 0; r < rows.n_rows; r++)
        bundle.rows[r] = qd_as_floats(from->values, from->dtype,
                                      (rows.row + r) * from->region.n_cols + rows.col, rows.n_cols, spare[r]);
    qd_squares squares = qd_kernels()->interleave(&bundle, columns);
    from->sums.difference += squares.difference;
    from->sums.source += squares.source;
}

/* `intgemm8` and `intgemm16`, Marian's integers: value = code / multiplier, with one multiplier a tensor. */

enum { MULTIPLIER = CODES + 1, LINE_WORDS = 16 };

#define MULTIPLIER_16 1024.0F
#define LARGEST_STEP 0x1.02p121F /* 127 of them are finite */

static qd_status parse_intgemm(qd_options *options, qd_spec *spec) {
    return qd_option_flag(options, "transposed", &spec->is_transposed);
}

static void print_intgemm(const qd_spec *spec, qd_scheme_text *text) {
    if (spec->is_transposed) qd_print_option(text, ":transposed");
}

static qd_status configure_intgemm(qd_codec *codec, qd_dtype dtype) {
    qd_extent view = codec->matrix.view;
    qd_status fits = qd_require_floats(codec);
    if (codec->spec.is_transposed) {
        fits = take_columns(codec, 1);
        add_column_part(codec, "codes", dtype, codec->cell.n_rows);
    } else {
        codec->cell = (qd_extent){1, 1};
        codec->parts[codec->n_parts++] =
            (qd_part_layout){.name = "codes", .dtype = dtype, .extent = view, .per = {1, 1}, .width = 1};
    }
    qd_extent all = {qd_max(view.n_rows, 1), qd_max(view.n_cols, 1)};
    codec->parts[codec->n_parts++] = (qd_part_layout){.name = "multiplier",
                                                      .dtype = QD_F32,
                                                      .extent = {view.n_rows > 0, view.n_cols > 0},
                                                      .per = all,
                                                      .width = 1,
                                                      .is_common = true};
    return fits;
}

static qd_status configure_intgemm8(qd_codec *codec) {
    return configure_intgemm(codec, QD_I8);
}

static qd_status configure_intgemm16(qd_codec *codec) {
    return configure_intgemm(codec, QD_I16);
}

static float step_of(float multiplier) {
    return fminf(1 / multiplier, LARGEST_STEP);
}

static void decode_intgemm_run(const qd_held *held, uint64_t row, uint64_t col, size_t n_values,
                               float *values) {
    const qd_part_layout *part = &held->codec->parts[CODES];
    const uint8_t *codes = qd_held_at(held, CODES, row, col);
    float multiplier;
    memcpy(&multiplier, held->parts[MULTIPLIER], sizeof multiplier);
    float step = step_of(multiplier);
    size_t at = row % part->per.n_rows, stride = part->width;
    for (size_t i = 0; part->dtype == QD_I8 && i < n_values; i++)
        values[i] = (float)(int8_t)codes[at + i * stride] * step;
    for (size_t i = 0; part->dtype == QD_I16 && i < n_values; i++) {
        int16_t code;
        memcpy(&code, codes + (at + i * stride) * sizeof code, sizeof code);
        values[i] = (float)code * step;
    }
}

static void encode_rows(interleaver *from, uint8_t *restrict codes) {
    qd_extent step = {1, STRIP_COLS};
    qd_region all = {0, 0, 1, qd_area(from->region)};
    for (uint64_t i = 0, n_runs = qd_grid_count(all, step); i < n_runs; i++) {
        qd_region run = qd_grid_at(all, step, i);
        uint32_t words[STRIP_COLS];
        interleave(from, run, words);
        if (from->bundle.bits == 8)
            for (size_t c = 0; c < run.n_cols; c++) codes[run.col + c] = (uint8_t)words[c];
        else
            for (size_t c = 0; c < run.n_cols; c++) memcpy(codes + 2 * (run.col + c), &words[c], 2);
    }
}

/* The kernel does a quarter or half of the transposition. The rest moves words, a cache line at a time. */
static void encode_columns(interleaver *from, uint8_t *restrict codes) {
    size_t code_bytes = from->bundle.bits / 8, word_rows = sizeof(uint32_t) / code_bytes;
    size_t column_bytes = from->region.n_rows * code_bytes;
    qd_extent step = {LINE_WORDS * word_rows, STRIP_COLS};
    qd_region all = {0, 0, from->region.n_rows, from->region.n_cols};
    uint32_t words[LINE_WORDS][STRIP_COLS + LINE_WORDS] = {0};
    for (uint64_t i = 0, n_blocks = qd_grid_count(all, step); i < n_blocks; i++) {
        qd_region block = qd_grid_at(all, step, i);
        for (size_t r = 0; r < block.n_rows; r += word_rows)
            interleave(
                from,
                (qd_region){block.row + r, block.col, qd_min(word_rows, block.n_rows - r), block.n_cols},
                words[r / word_rows]);
        uint8_t *to = codes + block.col * column_bytes + block.row * code_bytes;
        for (size_t c = 0; block.n_rows == step.n_rows && c < block.n_cols; c++, to += column_bytes)
            for (size_t w = 0; w < LINE_WORDS; w++) memcpy(to + 4 * w, &words[w][c], 4);
        for (size_t c = 0; block.n_rows < step.n_rows && c < block.n_cols; c++, to += column_bytes)
            for (size_t b = 0; b < block.n_rows * code_bytes; b++)
                to[b] = (uint8_t)(words[b / 4][c] >> b % 4 * 8);
    }
}

static qd_status encode_intgemm(const qd_codec *codec, qd_region region, const void *values, qd_dtype dtype,
                                void *const parts[], qd_error_sums *sums) {
    if (qd_area(region) == 0) return QD_OK;
    /* As in Marian, a tensor of zeros has an infinite multiplier and the lowest code throughout. */
    qd_bundle bundle = {
        .bits = 8, .lowest = -INT8_MAX, .highest = INT8_MAX, .multiplier = INT8_MAX / codec->peak};
    if (codec->parts[CODES].dtype == QD_I16)
        bundle =
            (qd_bundle){.bits = 16, .lowest = INT16_MIN, .highest = INT16_MAX, .multiplier = MULTIPLIER_16};
    bundle.step = step_of(bundle.multiplier);
    memcpy(parts[MULTIPLIER], &bundle.multiplier, sizeof bundle.multiplier);
    interleaver from = {.values = values, .dtype = dtype, .region = region, .bundle = bundle};
    (codec->parts[CODES].width > 1 ? encode_columns : encode_rows)(&from, parts[CODES]);
    qd_held held = {.codec = codec, .region = region, .parts = (const void *const *)parts};
    return qd_measure_by_runs(&held, decode_intgemm_run, values, dtype, &from.sums, sums);
}

static void decode_intgemm(const qd_codec *codec, qd_region region, const void *const parts[], void *values,
                           qd_dtype dtype) {
    qd_decode_by_runs(&(qd_held){.codec = codec, .region = region, .parts = parts}, decode_intgemm_run,
                      values, dtype);
}

const qd_scheme qd_scheme_intgemm8 = {
    .name = "intgemm8",
    .options_help = "[:transposed]",
    .summary = "Marian's 8-bit integers, with one scale a tensor",
    .family = QD_MARIAN_SCHEMES,
    .needs_peak = true,
    .parse = parse_intgemm,
    .print = print_intgemm,
    .configure = configure_intgemm8,
    .encode = encode_intgemm,
    .decode = decode_intgemm,
};

const qd_scheme qd_scheme_intgemm16 = {
    .name = "intgemm16",
    .options_help = "[:transposed]",
    .summary = "Marian's 16-bit integers, in steps of 1/1024",
    .family = QD_MARIAN_SCHEMES,
    .needs_peak = true,
    .saturates_at = 32,
    .parse = parse_intgemm,
    .print = print_intgemm,
    .configure = configure_intgemm16,
    .encode = encode_intgemm,
    .decode = decode_intgemm,
};

/* `packed8avx2` and `packed8avx512`: FBGEMM's 7-bit codes, with a scale and a zero point for each column.
 * Tiles are stored whole, and in a tile the codes of four rows of a column lie together. */

enum { SCALES = CODES + 1, ZERO_POINTS, OFFSETS };
enum { LOWEST_CODE = -64, HIGHEST_CODE = 63 };

static qd_status lay_out_tiles(qd_codec *codec, qd_extent tile) {
    qd_extent view = codec->matrix.view;
    QD_TRY(take_columns(codec, tile.n_cols));
    uint64_t width = tile.n_rows * tile.n_cols;
    qd_extent extent = {qd_ceil_div(view.n_rows, tile.n_rows), qd_ceil_div(view.n_cols, tile.n_cols) * width};
    codec->parts[codec->n_parts++] =
        (qd_part_layout){.name = "codes", .dtype = QD_I8, .extent = extent, .per = tile, .width = width};
    add_column_part(codec, "scales", QD_F32, 1);
    add_column_part(codec, "zero_points", QD_I32, 1);
    add_column_part(codec, "offsets", QD_I32, 1);
    return QD_OK;
}

static qd_status configure_avx2(qd_codec *codec) {
    return lay_out_tiles(codec, (qd_extent){512, 8});
}

static qd_status configure_avx512(qd_codec *codec) {
    return lay_out_tiles(codec, (qd_extent){256, 32});
}

/* Where a row meets the first column of the tile that holds `col`. */
static uint8_t *packed8_row(const qd_held *held, uint64_t row, uint64_t col) {
    qd_extent tile = held->codec->parts[CODES].per;
    uint64_t within = row % QD_BUNDLE_ROWS;
    return qd_held_at(held, CODES, row, col) + (row % tile.n_rows - within) * tile.n_cols + within;
}

static void decode_packed8_run(const qd_held *held, uint64_t row, uint64_t col, size_t n_values,
                               float *values) {
    const qd_part_layout *part = &held->codec->parts[CODES];
    const uint8_t *codes = packed8_row(held, row, col), *scales = qd_held_at(held, SCALES, row, col),
                  *zeros = qd_held_at(held, ZERO_POINTS, row, col);
    for (size_t i = 0, tile = 0, within = col % part->per.n_cols; i < n_values; i++) {
        int32_t zero;
        memcpy(&zero, zeros + i * sizeof zero, sizeof zero);
        float code = (int8_t)codes[tile * part->width + within * QD_BUNDLE_ROWS];
        float value = (code - (float)zero) * qd_load_float(scales, QD_F32, i);
        values[i] = isinf(value) ? copysignf(FLT_MAX, value) : value;
        if (++within < part->per.n_cols) continue;
        within = 0;
        tile++;
    }
}

typedef struct {
    float scales[STRIP_COLS], zeros[STRIP_COLS];
} column_steps;

static void choose_steps(const interleaver *from, qd_region strip, column_steps *steps) {
    float lows[STRIP_COLS], highs[STRIP_COLS], spare[STRIP_COLS];
    for (size_t c = 0; c < STRIP_COLS; c++) highs[c] = -(lows[c] = c < strip.n_cols ? FLT_MAX : 0);
    for (uint64_t r = 0; r < strip.n_rows; r++)
        qd_kernels()->bound_columns(
            qd_as_floats(from->values, from->dtype, r * from->region.n_cols + strip.col, strip.n_cols, spare),
            strip.n_cols, lows, highs);
    for (size_t c = 0; c < STRIP_COLS; c++) {
        float scale = fminf(highs[c] - lows[c], FLT_MAX) / (HIGHEST_CODE - LOWEST_CODE);
        /* FBGEMM divides by zero where a column is constant, as padding is. */
        bool is_ordinary = scale >= FLT_MIN && isfinite(highs[c]);
        steps->scales[c] =
            is_ordinary ? scale : fmaxf(fminf(fabsf(highs[c]), FLT_MAX) / HIGHEST_CODE, FLT_MIN);
        steps->zeros[c] = is_ordinary ? truncf(HIGHEST_CODE - highs[c] / scale) : 0;
    }
}

static void encode_strip(const qd_held *held, interleaver from, qd_region strip, qd_error_sums *sums) {
    const qd_part_layout *part = &held->codec->parts[CODES];
    uint64_t col = held->region.col + strip.col;
    column_steps steps;
    choose_steps(&from, strip, &steps);
    from.bundle.scales = steps.scales;
    from.bundle.zeros = steps.zeros;
    uint32_t words[STRIP_COLS], offsets[STRIP_COLS] = {0};
    for (uint64_t r = 0; r < strip.n_rows; r += QD_BUNDLE_ROWS) {
        interleave(&from, (qd_region){r, strip.col, qd_min(QD_BUNDLE_ROWS, strip.n_rows - r), strip.n_cols},
                   words);
        uint8_t *to = packed8_row(held, r, col);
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

static qd_status encode_packed8(const qd_codec *codec, qd_region region, const void *values, qd_dtype dtype,
                                void *const parts[], qd_error_sums *sums) {
    if (qd_area(region) == 0) return QD_OK;
    qd_held held = {.codec = codec, .region = region, .parts = (const void *const *)parts};
    interleaver from = {.values = values,
                        .dtype = dtype,
                        .region = region,
                        .bundle = {.bits = 8, .lowest = LOWEST_CODE, .highest = HIGHEST_CODE}};
    qd_error_sums quick = {0, 0};
    memset(parts[CODES], 0, qd_part_bytes(&codec->parts[CODES], region));
    for (uint64_t c = 0; c < region.n_cols; c += STRIP_COLS)
        encode_strip(&held, from, (qd_region){0, c, region.n_rows, qd_min(STRIP_COLS, region.n_cols - c)},
                     &quick);
    return qd_measure_by_runs(&held, decode_packed8_run, values, dtype, &quick, sums);
}

static void decode_packed8(const qd_codec *codec, qd_region region, const void *const parts[], void *values,
                           qd_dtype dtype) {
    qd_decode_by_runs(&(qd_held){.codec = codec, .region = region, .parts = parts}, decode_packed8_run,
                      values, dtype);
}

const qd_scheme qd_scheme_packed8avx2 = {
    .name = "packed8avx2",
    .options_help = "",
    .summary = "FBGEMM's 7-bit integers, in tiles for AVX2",
    .family = QD_MARIAN_SCHEMES,
    .configure = configure_avx2,
    .encode = encode_packed8,
    .decode = decode_packed8,
};

const qd_scheme qd_scheme_packed8avx512 = {
    .name = "packed8avx512",
    .options_help = "",
    .summary = "FBGEMM's 7-bit integers, in tiles for AVX-512",
    .family = QD_MARIAN_SCHEMES,
    .configure = configure_avx512,
    .encode = encode_packed8,
    .decode = decode_packed8,
};

/* `packed16`: FBGEMM's F16, in tiles of 512 rows by 16 columns. The last row of tiles is only as high as it
 * needs to be, and so is a part of its own. */

enum { TILE_ROWS = 512, TILE_COLS = 16, HALF_BYTES = 2, TILE_ROW_BYTES = TILE_COLS * HALF_BYTES };

static qd_status configure_packed16(qd_codec *codec) {
    qd_extent view = codec->matrix.view;
    QD_TRY(take_columns(codec, TILE_COLS));
    if (view.n_cols % TILE_COLS != 0)
        return qd_fail("packed16 takes a multiple of 16 columns, and it has %" PRIu64, view.n_cols);
    uint64_t n_last_rows = view.n_rows % TILE_ROWS;
    if (view.n_rows >= TILE_ROWS || n_last_rows == 0)
        codec->parts[codec->n_parts++] =
            (qd_part_layout){.name = "tiles",
                             .dtype = QD_F16,
                             .extent = {view.n_rows / TILE_ROWS, view.n_cols * TILE_ROWS},
                             .per = {TILE_ROWS, TILE_COLS},
                             .width = (uint64_t)TILE_ROWS * TILE_COLS};
    if (n_last_rows > 0)
        codec->parts[codec->n_parts++] = (qd_part_layout){.name = "last_tiles",
                                                          .dtype = QD_F16,
                                                          .extent = {1, view.n_cols * n_last_rows},
                                                          .per = codec->cell,
                                                          .width = n_last_rows * TILE_COLS};
    return QD_OK;
}

/* Where a row meets the tile that holds `col`, and how far on it meets the next. */
static uint8_t *packed16_row(const qd_held *held, uint64_t row, uint64_t col, size_t *stride_bytes) {
    const qd_codec *codec = held->codec;
    size_t part = row / TILE_ROWS < codec->matrix.view.n_rows / TILE_ROWS ? 0 : codec->n_parts - 1;
    *stride_bytes = codec->parts[part].width * HALF_BYTES;
    return qd_held_at(held, part, row, col) + row % TILE_ROWS * TILE_ROW_BYTES;
}

static void decode_packed16_run(const qd_held *held, uint64_t row, uint64_t col, size_t n_values,
                                float *values) {
    uint16_t halves[QD_MAX_RUN + TILE_COLS];
    size_t stride_bytes, n_before = col % TILE_COLS;
    const uint8_t *from = packed16_row(held, row, col, &stride_bytes);
    for (size_t i = 0; i * TILE_COLS < n_before + n_values; i++)
        memcpy(halves + i * TILE_COLS, from + i * stride_bytes, TILE_ROW_BYTES);
    qd_convert_values(halves + n_before, QD_F16, values, QD_F32, n_values);
}

static qd_status encode_packed16(const qd_codec *codec, qd_region region, const void *values, qd_dtype dtype,
                                 void *const parts[], qd_error_sums *sums) {
    qd_held held = {.codec = codec, .region = region, .parts = (const void *const *)parts};
    qd_extent step = {1, QD_MAX_RUN};
    const uint8_t *next = values;
    for (uint64_t i = 0, n_runs = qd_grid_count(region, step); i < n_runs; i++) {
        qd_region run = qd_grid_at(region, step, i);
        uint16_t halves[QD_MAX_RUN];
        size_t stride_bytes;
        uint8_t *to = packed16_row(&held, run.row, run.col, &stride_bytes);
        qd_convert_values(next, dtype, halves, QD_F16, run.n_cols);
        for (size_t j = 0; j < run.n_cols / TILE_COLS; j++)
            memcpy(to + j * stride_bytes, halves + j * TILE_COLS, TILE_ROW_BYTES);
        next += run.n_cols * qd_value_bytes(dtype);
    }
    return qd_measure_by_runs(&held, decode_packed16_run, values, dtype, NULL, sums);
}

static void decode_packed16(const qd_codec *codec, qd_region region, const void *const parts[], void *values,
                            qd_dtype dtype) {
    qd_decode_by_runs(&(qd_held){.codec = codec, .region = region, .parts = parts}, decode_packed16_run,
                      values, dtype);
}

const qd_scheme qd_scheme_packed16 = {
    .name = "packed16",
    .options_help = "",
    .summary = "FBGEMM's 16-bit floats, in tiles",
    .family = QD_MARIAN_SCHEMES,
    .needs_peak = true,
    .saturates_at = 65504,
    .configure = configure_packed16,
    .encode = encode_packed16,
    .decode = decode_packed16,
};
