/* `packed16`: FBGEMM's F16, in tiles of 512 rows by 16 columns. The last row of tiles is only as high as it
 * needs to be, and so is a part of its own. */
#include "arithmetic.h"
#include "columns.h"
#include "values.h"

#include <inttypes.h>
#include <string.h>

enum { TILE_ROWS = 512, TILE_COLS = 16, HALF_BYTES = 2, TILE_ROW_BYTES = TILE_COLS * HALF_BYTES };

static qd_status configure(qd_codec *codec) {
    qd_extent view = codec->matrix.view;
    QD_TRY(qd_take_columns(codec, TILE_COLS));
    if (view.n_cols % TILE_COLS != 0)
        return qd_fail("packed16 takes a multiple of 16 columns, and it has %" PRIu64, view.n_cols);
    uint64_t n_last_rows = view.n_rows % TILE_ROWS;
    if (view.n_rows >= TILE_ROWS || n_last_rows == 0)
        codec->parts[codec->n_parts++] = (qd_part_layout){"tiles",
                                                          QD_F16,
                                                          {view.n_rows / TILE_ROWS, view.n_cols * TILE_ROWS},
                                                          {TILE_ROWS, TILE_COLS},
                                                          (uint64_t)TILE_ROWS * TILE_COLS};
    if (n_last_rows > 0)
        codec->parts[codec->n_parts++] = (qd_part_layout){
            "last_tiles", QD_F16, {1, view.n_cols * n_last_rows}, codec->cell, n_last_rows * TILE_COLS};
    return QD_OK;
}

/* Where a row meets the tile that holds `col`, and how far on it meets the next. */
static uint8_t *tile_row(const qd_held *held, uint64_t row, uint64_t col, size_t *stride_bytes) {
    const qd_codec *codec = held->codec;
    size_t part = row / TILE_ROWS < codec->matrix.view.n_rows / TILE_ROWS ? 0 : codec->n_parts - 1;
    *stride_bytes = codec->parts[part].width * HALF_BYTES;
    return qd_held_at(held, part, row, col) + row % TILE_ROWS * TILE_ROW_BYTES;
}

static void decode_run(const qd_held *held, uint64_t row, uint64_t col, size_t n_values, float *values) {
    uint16_t halves[QD_MAX_RUN + TILE_COLS];
    size_t stride_bytes, n_before = col % TILE_COLS;
    const uint8_t *from = tile_row(held, row, col, &stride_bytes);
    for (size_t i = 0; i * TILE_COLS < n_before + n_values; i++)
        memcpy(halves + i * TILE_COLS, from + i * stride_bytes, TILE_ROW_BYTES);
    qd_convert_values(halves + n_before, QD_F16, values, QD_F32, n_values);
}

static qd_status encode(const qd_codec *codec, qd_region region, const void *values, qd_dtype dtype,
                        void *const parts[], qd_error_sums *sums) {
    qd_held held = {codec, region, (const void *const *)parts};
    qd_extent step = {1, QD_MAX_RUN};
    const uint8_t *next = values;
    for (uint64_t i = 0, n_runs = qd_grid_count(region, step); i < n_runs; i++) {
        qd_region run = qd_grid_at(region, step, i);
        uint16_t halves[QD_MAX_RUN];
        size_t stride_bytes;
        uint8_t *to = tile_row(&held, run.row, run.col, &stride_bytes);
        qd_convert_values(next, dtype, halves, QD_F16, run.n_cols);
        for (size_t j = 0; j < run.n_cols / TILE_COLS; j++)
            memcpy(to + j * stride_bytes, halves + j * TILE_COLS, TILE_ROW_BYTES);
        next += run.n_cols * qd_value_bytes(dtype);
    }
    return qd_measure_by_runs(&held, decode_run, values, dtype, NULL, sums);
}

static void decode(const qd_codec *codec, qd_region region, const void *const parts[], void *values,
                   qd_dtype dtype) {
    qd_decode_by_runs(&(qd_held){codec, region, parts}, decode_run, values, dtype);
}

const qd_scheme qd_scheme_packed16 = {
    .name = "packed16",
    .options_help = "",
    .summary = "FBGEMM's 16-bit floats, in tiles",
    .family = QD_MARIAN_SCHEMES,
    .needs_peak = true,
    .saturates_at = 65504,
    .configure = configure,
    .encode = encode,
    .decode = decode,
};
