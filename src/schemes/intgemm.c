/* `intgemm8` and `intgemm16`, Marian's integers: value = code / multiplier, with one multiplier a tensor. */
#include "arithmetic.h"
#include "columns.h"
#include "options.h"
#include "values.h"

#include <math.h>
#include <string.h>

enum { CODES, MULTIPLIER };
enum { LINE_WORDS = 16 };

#define MULTIPLIER_16 1024.0F
#define LARGEST_STEP 0x1.02p121F /* 127 of them are finite */

static qd_status parse(qd_options *options, qd_spec *spec) {
    return qd_option_flag(options, "transposed", &spec->is_transposed);
}

static void print(const qd_spec *spec, qd_scheme_text *text) {
    if (spec->is_transposed) qd_print_option(text, ":transposed");
}

static qd_status configure(qd_codec *codec, qd_dtype dtype) {
    qd_extent view = codec->matrix.view;
    qd_status fits = qd_require_floats(codec);
    if (codec->spec.is_transposed) {
        fits = qd_take_columns(codec, 1);
        qd_add_column_part(codec, "codes", dtype, codec->cell.n_rows);
    } else {
        codec->cell = (qd_extent){1, 1};
        codec->parts[codec->n_parts++] = (qd_part_layout){"codes", dtype, view, {1, 1}, 1};
    }
    qd_extent all = {qd_max(view.n_rows, 1), qd_max(view.n_cols, 1)};
    codec->parts[codec->n_parts++] =
        (qd_part_layout){"multiplier", QD_F32, {view.n_rows > 0, view.n_cols > 0}, all, 1, .is_common = true};
    return fits;
}

static qd_status configure_8(qd_codec *codec) {
    return configure(codec, QD_I8);
}

static qd_status configure_16(qd_codec *codec) {
    return configure(codec, QD_I16);
}

static float step_of(float multiplier) {
    return fminf(1 / multiplier, LARGEST_STEP);
}

static void decode_run(const qd_held *held, uint64_t row, uint64_t col, size_t n_values, float *values) {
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

static void encode_rows(qd_interleaver *from, uint8_t *restrict codes) {
    qd_extent step = {1, QD_STRIP_COLS};
    qd_region all = {0, 0, 1, qd_area(from->region)};
    for (uint64_t i = 0, n_runs = qd_grid_count(all, step); i < n_runs; i++) {
        qd_region run = qd_grid_at(all, step, i);
        uint32_t words[QD_STRIP_COLS];
        qd_interleave(from, run, words);
        if (from->bundle.bits == 8)
            for (size_t c = 0; c < run.n_cols; c++) codes[run.col + c] = (uint8_t)words[c];
        else
            for (size_t c = 0; c < run.n_cols; c++) memcpy(codes + 2 * (run.col + c), &words[c], 2);
    }
}

/* The kernel does a quarter or half of the transposition. The rest moves words, a cache line at a time. */
static void encode_columns(qd_interleaver *from, uint8_t *restrict codes) {
    size_t code_bytes = from->bundle.bits / 8, word_rows = sizeof(uint32_t) / code_bytes;
    size_t column_bytes = from->region.n_rows * code_bytes;
    qd_extent step = {LINE_WORDS * word_rows, QD_STRIP_COLS};
    qd_region all = {0, 0, from->region.n_rows, from->region.n_cols};
    uint32_t words[LINE_WORDS][QD_STRIP_COLS + LINE_WORDS] = {0};
    for (uint64_t i = 0, n_blocks = qd_grid_count(all, step); i < n_blocks; i++) {
        qd_region block = qd_grid_at(all, step, i);
        for (size_t r = 0; r < block.n_rows; r += word_rows)
            qd_interleave(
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

static qd_status encode(const qd_codec *codec, qd_region region, const void *values, qd_dtype dtype,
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
    qd_interleaver from = {values, dtype, region, bundle};
    (codec->parts[CODES].width > 1 ? encode_columns : encode_rows)(&from, parts[CODES]);
    qd_held held = {codec, region, (const void *const *)parts};
    return qd_measure_by_runs(&held, decode_run, values, dtype, &from.sums, sums);
}

static void decode(const qd_codec *codec, qd_region region, const void *const parts[], void *values,
                   qd_dtype dtype) {
    qd_decode_by_runs(&(qd_held){codec, region, parts}, decode_run, values, dtype);
}

const qd_scheme qd_scheme_intgemm8 = {
    .name = "intgemm8",
    .options_help = "[:transposed]",
    .summary = "Marian's 8-bit integers, with one scale a tensor",
    .family = QD_MARIAN_SCHEMES,
    .needs_peak = true,
    .parse = parse,
    .print = print,
    .configure = configure_8,
    .encode = encode,
    .decode = decode,
};

const qd_scheme qd_scheme_intgemm16 = {
    .name = "intgemm16",
    .options_help = "[:transposed]",
    .summary = "Marian's 16-bit integers, in steps of 1/1024",
    .family = QD_MARIAN_SCHEMES,
    .needs_peak = true,
    .saturates_at = 32,
    .parse = parse,
    .print = print,
    .configure = configure_16,
    .encode = encode,
    .decode = decode,
};
