#include "scaled.h"

#include "arithmetic.h"
#include "floats.h"
#include "quantizer.h"
#include "values.h"

#include <math.h>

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

static inline void gather(uint8_t *to, const uint8_t *from, size_t n_values, size_t stride,
                          size_t value_bytes) {
    for (size_t i = 0; i < n_values; i++) memcpy(to + i * value_bytes, from + i * stride, value_bytes);
}

/* The constant sizes turn the copies into moves. */
static void gather_column(const band *in, size_t col, uint8_t *column) {
    size_t size = in->quantizer.value_bytes, n_rows = in->quantizer.n_rows,
           stride = in->quantizer.values_row_bytes;
    const uint8_t *top = in->values + col * size;
    if (size == 2)
        gather(column, top, n_rows, stride, 2);
    else if (size == 4)
        gather(column, top, n_rows, stride, 4);
    else
        gather(column, top, n_rows, stride, size);
}

/* Columns must come from left to right, because an even one clears its neighbour's nibbles. */
static void scatter_codes(const band *in, size_t col, const uint8_t *codes) {
    size_t n_rows = in->quantizer.n_rows, stride = in->quantizer.codes_row_bytes;
    if (in->quantizer.code != QD_CODE_INT4) {
        uint8_t *top = in->codes + col;
        for (size_t r = 0; r < n_rows; r++) top[r * stride] = codes[r];
        return;
    }
    uint8_t *top = in->codes + col / 2;
    for (size_t r = 0; r < n_rows; r++) {
        int code = codes[r / 2] >> (r % 2 * 4) & 15;
        top[r * stride] = (uint8_t)(col % 2 ? top[r * stride] | code << 4 : code);
    }
}

/* A group within a column is quantized as a row. */
static bool encode_columns(const band *in, qd_error_sums *sums) {
    uint8_t column[QD_MAX_COLUMN_GROUP * sizeof(double)], codes[QD_MAX_COLUMN_GROUP];
    qd_quantizer as_row = in->quantizer;
    as_row.n_rows = 1;
    for (size_t col = 0; col < in->n_cols; col++) {
        qd_group group = {.values = column, .codes = codes, .n_cols = in->quantizer.n_rows};
        gather_column(in, col, column);
        if (!qd_quantize_groups(&as_row, &group, 1, sums)) return false;
        scatter_codes(in, col, codes);
        store_step(in, col, group.step);
    }
    return true;
}

/* Names the first value that is not finite, or else the largest. */
static qd_status refuse_region(const qd_codec *codec, qd_region region, const void *values, qd_dtype dtype) {
    size_t worst = 0;
    double largest = 0;
    for (size_t i = 0; i < qd_area(region) && isfinite(largest); i++) {
        double magnitude = fabs(qd_value_at(values, dtype, i));
        if (magnitude <= largest) continue;
        largest = magnitude;
        worst = i;
    }
    return qd_refuse_value(values, dtype, region, worst, codec->parts[QD_SCALES].dtype);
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
        if (!is_encoded) return refuse_region(codec, region, values, dtype);
    }
    return QD_OK;
}
