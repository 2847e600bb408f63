#include "scaled.h"

#include "arithmetic.h"
#include "floats.h"
#include "values.h"

typedef struct {
    const qd_kernel_table *kernels;
    qd_code code;
    qd_dtype scale_dtype, dtype;
    uint64_t group; /* columns that share a scale */
} decoder;

/* One row of the parts, from the byte and the group that hold the region's first column. */
typedef struct {
    const uint8_t *codes, *scales, *zeros;
    uint64_t first_byte, first_group;
} stored_row;

/* Where every column has its own scale, the kernel only unpacks. Takes at most QD_MAX_RUN values. */
static void decode_ungrouped(const decoder *with, qd_coded_run run, void *values, qd_dtype dtype) {
    float decoded[QD_MAX_RUN], scales[QD_MAX_RUN];
    qd_coded_run unscaled = {run.code, run.codes, run.n_values, run.n_values, &(float){1}, QD_F32, NULL};
    with->kernels->decode(&unscaled, decoded, QD_F32);
    with->kernels->convert(run.scales, run.scale_dtype, scales, QD_F32, run.n_values);
    if (run.zeros)
        for (size_t i = 0; i < run.n_values; i++) decoded[i] += (float)(QD_MIDDLE_ZERO - run.zeros[i]);
    for (size_t i = 0; i < run.n_values; i++) {
        uint32_t bits = qd_float_bits(decoded[i] * scales[i]);
        /* The encoding before infinity's is that of the largest finite value. */
        decoded[i] = qd_float_from_bits(bits - ((bits & ~QD_F32_SIGN) == QD_F32_INFINITY));
    }
    with->kernels->convert(decoded, QD_F32, values, dtype, run.n_values);
}

/* `col` starts a byte. It also starts a group, unless the values end within its own. */
static void decode_run(const decoder *with, const stored_row *row, uint64_t col, size_t n_values,
                       void *values, qd_dtype dtype) {
    size_t group_index = col / with->group - row->first_group;
    qd_coded_run run = {
        .code = with->code,
        .codes = row->codes + (qd_code_bytes(with->code, col) - row->first_byte),
        .n_values = n_values,
        .group = with->group,
        .scales = row->scales + group_index * qd_float_size(with->scale_dtype),
        .scale_dtype = with->scale_dtype,
        .zeros = row->zeros ? row->zeros + group_index : NULL,
    };
    if (with->group == 1)
        decode_ungrouped(with, run, values, dtype);
    else
        with->kernels->decode(&run, values, dtype);
}

/* A region may start in the middle of a byte. */
static void decode_high_nibble(const decoder *with, const stored_row *row, void *value) {
    uint8_t code = row->codes[0] >> 4;
    stored_row shifted = {.codes = &code, .scales = row->scales, .zeros = row->zeros};
    float decoded;
    decode_run(with, &shifted, 0, 1, &decoded, QD_F32);
    qd_convert_values(&decoded, QD_F32, value, with->dtype, 1);
}

static void decode_row(const decoder *with, const stored_row *row, uint64_t col, uint64_t end,
                       uint8_t *values) {
    bool is_direct = qd_kernels_take(with->dtype);
    while (col < end) {
        size_t n = is_direct && with->group > 1 ? end - col : qd_min(end - col, QD_MAX_RUN);
        if (col % with->group != 0) n = qd_min(n, with->group - col % with->group);
        if (with->code == QD_CODE_INT4 && col % 2 != 0) {
            n = 1;
            decode_high_nibble(with, row, values);
        } else if (is_direct) {
            decode_run(with, row, col, n, values, with->dtype);
        } else {
            float decoded[QD_MAX_RUN];
            decode_run(with, row, col, n, decoded, QD_F32);
            qd_convert_values(decoded, QD_F32, values, with->dtype, n);
        }
        col += n;
        values += n * qd_value_bytes(with->dtype);
    }
}

void qd_scaled_decode(const qd_codec *codec, qd_region region, const void *const parts[], void *values,
                      qd_dtype dtype) {
    if (qd_area(region) == 0) return;
    const qd_part_layout *scales_part = &codec->parts[QD_SCALES];
    decoder with = {qd_kernels(), qd_scaled_code(codec), scales_part->dtype, dtype, scales_part->per.n_cols};
    qd_region codes = qd_part_region(&codec->parts[QD_CODES], region),
              scales = qd_part_region(scales_part, region);
    size_t row_bytes = region.n_cols * qd_value_bytes(dtype);
    for (uint64_t r = 0; r < region.n_rows; r++) {
        size_t first_scale = ((region.row + r) / scales_part->per.n_rows - scales.row) * scales.n_cols;
        stored_row row = {
            .codes = (const uint8_t *)parts[QD_CODES] + r * codes.n_cols,
            .scales = (const uint8_t *)parts[QD_SCALES] + first_scale * qd_float_size(with.scale_dtype),
            .zeros = qd_has_zero_points(codec) ? (const uint8_t *)parts[QD_ZERO_POINTS] + first_scale : NULL,
            .first_byte = codes.col,
            .first_group = scales.col,
        };
        decode_row(&with, &row, region.col, region.col + region.n_cols, (uint8_t *)values + r * row_bytes);
    }
}
