#include "scaled.h"

#include "arithmetic.h"
#include "floats.h"
#include "quantizer.h"
#include "values.h"

/* One row of groups. */
typedef struct {
    qd_quantizer quantizer;
    const uint8_t *values;
    size_t n_cols;
    uint8_t *codes, *scales, *zeros;
} band;

static void store_step(const band *in, size_t index, qd_step step) {
    qd_store_float(in->scales, in->quantizer.scale_dtype, index, step.scale);
    if (in->zeros) in->zeros[index] = (uint8_t)step.zero;
}

static bool encode_groups(const band *in, size_t group_cols, qd_error_sums *sums) {
    const qd_quantizer *quantizer = &in->quantizer;
    for (size_t col = 0, n_done = 0; col < in->n_cols;) {
        qd_group groups[QD_GROUP_BATCH];
        size_t n_groups = 0;
        for (; n_groups < QD_GROUP_BATCH && col < in->n_cols; col += group_cols)
            groups[n_groups++] = (qd_group){.values = in->values + col * quantizer->value_bytes,
                                            .codes = in->codes + qd_code_bytes(quantizer->code, col),
                                            .n_cols = qd_min(group_cols, in->n_cols - col)};
        if (!qd_quantize_groups(quantizer, groups, n_groups, sums)) return false;
        for (size_t i = 0; i < n_groups; i++) store_step(in, n_done++, groups[i].step);
    }
    return true;
}

/* Neighbouring columns, each laid out as a row. They move together, so that a cache line is fetched once. */
enum { STRIP_VALUES = 2 * QD_MAX_COLUMN_GROUP };
typedef struct {
    size_t col, n_cols;
    uint8_t values[STRIP_VALUES * sizeof(double)], codes[STRIP_VALUES];
} strip;

static inline void gather_values_of_size(const band *in, strip *into, size_t size) {
    size_t n_rows = in->quantizer.n_rows, n_cols = into->n_cols;
    const uint8_t *row = in->values + into->col * size;
    for (size_t r = 0; r < n_rows; r++, row += in->quantizer.values_row_bytes)
        for (size_t c = 0; c < n_cols; c++)
            memcpy(into->values + (c * n_rows + r) * size, row + c * size, size);
}

/* The constant sizes turn the copies into moves. */
static void gather_values(const band *in, strip *into) {
    if (in->quantizer.value_bytes == 2)
        gather_values_of_size(in, into, 2);
    else if (in->quantizer.value_bytes == 4)
        gather_values_of_size(in, into, 4);
    else
        gather_values_of_size(in, into, in->quantizer.value_bytes);
}

static void scatter_codes(const band *in, const strip *from) {
    size_t n_rows = in->quantizer.n_rows, n_cols = from->n_cols;
    uint8_t *row = in->codes + qd_code_bytes(in->quantizer.code, from->col);
    for (size_t r = 0; r < n_rows; r++, row += in->quantizer.codes_row_bytes) {
        if (in->quantizer.code != QD_CODE_INT4) {
            for (size_t c = 0; c < n_cols; c++) row[c] = from->codes[c * n_rows + r];
            continue;
        }
        const uint8_t *pairs = from->codes + r / 2;
        unsigned shift = r % 2 * 4;
        for (size_t c = 0; c < n_cols; c += 2) {
            unsigned odd = c + 1 < n_cols ? pairs[(c + 1) * n_rows] >> shift : 0;
            row[c / 2] = (uint8_t)((pairs[c * n_rows] >> shift & 15) | odd << 4);
        }
    }
}

static bool encode_columns(const band *in, qd_error_sums *sums) {
    size_t n_rows = in->quantizer.n_rows;
    size_t strip_cols =
        qd_min(QD_GROUP_BATCH, STRIP_VALUES / n_rows / 2 * 2); /* whole bytes of 4-bit codes */
    qd_quantizer as_rows = in->quantizer;
    as_rows.n_rows = 1;
    strip columns;
    for (columns.col = 0; columns.col < in->n_cols; columns.col += strip_cols) {
        columns.n_cols = qd_min(strip_cols, in->n_cols - columns.col);
        gather_values(in, &columns);
        qd_group groups[QD_GROUP_BATCH];
        for (size_t c = 0; c < columns.n_cols; c++)
            groups[c] = (qd_group){.values = columns.values + c * n_rows * as_rows.value_bytes,
                                   .codes = columns.codes + c * n_rows,
                                   .n_cols = n_rows};
        if (!qd_quantize_groups(&as_rows, groups, columns.n_cols, sums)) return false;
        scatter_codes(in, &columns);
        for (size_t c = 0; c < columns.n_cols; c++) store_step(in, columns.col + c, groups[c].step);
    }
    return true;
}

qd_status qd_scaled_encode(const qd_codec *codec, qd_region region, const void *values, qd_dtype dtype,
                           void *const parts[], qd_error_sums *sums) {
    if (qd_area(region) == 0) return QD_OK;
    qd_extent group = codec->parts[QD_SCALES].per;
    qd_code code = qd_scaled_code(codec);
    qd_quantizer quantizer = {
        .kernels = qd_kernels(),
        .code = code,
        .has_zero_points = qd_has_zero_points(codec),
        .dtype = dtype,
        .scale_dtype = codec->parts[QD_SCALES].dtype,
        .value_bytes = qd_value_bytes(dtype),
        .values_row_bytes = region.n_cols * qd_value_bytes(dtype),
        .codes_row_bytes = qd_code_bytes(code, region.n_cols),
    };
    size_t n_across = qd_ceil_div(region.n_cols, group.n_cols);
    for (size_t row = 0, n_done = 0; row < region.n_rows; row += group.n_rows, n_done += n_across) {
        quantizer.n_rows = qd_min(group.n_rows, region.n_rows - row);
        band in = {
            .quantizer = quantizer,
            .values = (const uint8_t *)values + row * quantizer.values_row_bytes,
            .n_cols = region.n_cols,
            .codes = (uint8_t *)parts[QD_CODES] + row * quantizer.codes_row_bytes,
            .scales = (uint8_t *)parts[QD_SCALES] + n_done * qd_float_size(quantizer.scale_dtype),
            .zeros = quantizer.has_zero_points ? (uint8_t *)parts[QD_ZERO_POINTS] + n_done : NULL,
        };
        bool is_encoded =
            group.n_cols == 1 ? encode_columns(&in, sums) : encode_groups(&in, group.n_cols, sums);
        if (!is_encoded)
            return qd_refuse_value(values, dtype, region, qd_find_worst(values, dtype, qd_area(region)),
                                   quantizer.scale_dtype);
    }
    return QD_OK;
}
