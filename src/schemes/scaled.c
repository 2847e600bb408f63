/* The scaled schemes `int8`, `int4` and `fp8`: their options, parts and decoder. scaled.h has the formula,
 * and scaled_encode.c the encoder. */
#include "scaled.h"

#include "arithmetic.h"
#include "floats.h"
#include "options.h"
#include "values.h"

#include <inttypes.h>

enum { DEFAULT_COLUMN_GROUP = 128, TOUCHY_COLUMN_GROUP = 32 };

static const qd_dtype code_dtypes[] = {
    [QD_CODE_INT8] = QD_I8, [QD_CODE_INT4] = QD_U8, [QD_CODE_FP8] = QD_F8_E4M3};

static qd_status parse_group(qd_options *options, qd_spec *spec) {
    uint64_t axis = 0;
    QD_TRY(qd_option_number(options, "group", 1, UINT32_MAX, &spec->group));
    QD_TRY(qd_option_number(options, "axis", 0, 1, &axis));
    if (qd_option_is_given(options, "axis")) spec->axis = axis == 0 ? QD_DOWN_COLUMNS : QD_ALONG_ROWS;
    return QD_OK;
}

static void print(const qd_spec *spec, qd_scheme_text *text) {
    if (spec->block) qd_print_option(text, ":block=%" PRIu32, spec->block);
    if (spec->group) qd_print_option(text, ":group=%" PRIu64, spec->group);
    if (spec->axis) qd_print_option(text, ":axis=%d", spec->axis == QD_ALONG_ROWS);
    if (spec->is_asymmetric) qd_print_option(text, ":asym");
}

/* Settles the spec's group and axis. A default length of 0 is the whole row. */
static qd_extent choose_group(qd_codec *codec, uint64_t default_length) {
    qd_spec *spec = &codec->spec;
    qd_matrix matrix = codec->matrix;
    bool is_down =
        spec->axis ? spec->axis == QD_DOWN_COLUMNS : matrix.inputs_first || matrix.has_touchy_columns;
    uint64_t length = spec->group ? spec->group : default_length;
    if (is_down && default_length == 0) default_length = DEFAULT_COLUMN_GROUP;
    if (is_down && length == 0) length = matrix.has_touchy_columns ? TOUCHY_COLUMN_GROUP : default_length;

    uint64_t available = is_down ? matrix.view.n_rows : matrix.view.n_cols;
    uint64_t limit = is_down ? QD_MAX_COLUMN_GROUP : QD_MAX_GROUP;
    if (available > limit && (length == 0 || length > limit)) length = limit;
    spec->group = length == default_length ? 0 : length;
    spec->axis = is_down ? QD_DOWN_COLUMNS : QD_ANY_AXIS;
    return is_down ? (qd_extent){length, 1} : (qd_extent){1, length ? length : available};
}

static void add_part(qd_codec *codec, const char *name, qd_dtype dtype, qd_extent per) {
    qd_extent view = codec->matrix.view;
    qd_extent extent = {qd_ceil_div(view.n_rows, per.n_rows), qd_ceil_div(view.n_cols, per.n_cols)};
    codec->parts[codec->n_parts++] =
        (qd_part_layout){.name = name, .dtype = dtype, .extent = extent, .per = per, .width = 1};
}

static qd_status lay_out(qd_codec *codec, qd_code code, qd_extent group, bool has_zero_points) {
    qd_matrix matrix = codec->matrix;
    group.n_rows = qd_max(1, qd_min(group.n_rows, matrix.view.n_rows));
    group.n_cols = qd_max(1, qd_min(group.n_cols, matrix.view.n_cols));
    uint64_t values_per_byte = code == QD_CODE_INT4 ? 2 : 1;
    codec->cell = (qd_extent){group.n_rows, qd_round_up(group.n_cols, values_per_byte)};
    add_part(codec, "codes", code_dtypes[code], (qd_extent){1, values_per_byte});
    add_part(codec, "scales", qd_kernels_take(matrix.dtype) ? matrix.dtype : QD_F32, group);
    if (has_zero_points) add_part(codec, "zero_points", QD_U8, group);
    return qd_require_floats(codec);
}

qd_code qd_scaled_code(const qd_codec *codec) {
    qd_dtype dtype = codec->parts[QD_CODES].dtype;
    return dtype == QD_I8 ? QD_CODE_INT8 : dtype == QD_U8 ? QD_CODE_INT4 : QD_CODE_FP8;
}

/* Decoding walks each row in runs that the kernel can take: whole bytes, and whole groups or part of one. */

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
    qd_coded_run unscaled = {.code = run.code,
                             .codes = run.codes,
                             .n_values = run.n_values,
                             .group = run.n_values,
                             .scales = &(float){1},
                             .scale_dtype = QD_F32};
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

static void decode(const qd_codec *codec, qd_region region, const void *const parts[], void *values,
                   qd_dtype dtype) {
    if (qd_area(region) == 0) return;
    const qd_part_layout *scales_part = &codec->parts[QD_SCALES];
    decoder with = {.kernels = qd_kernels(),
                    .code = qd_scaled_code(codec),
                    .scale_dtype = scales_part->dtype,
                    .dtype = dtype,
                    .group = scales_part->per.n_cols};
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

/* `int8`: codes from -127 to 127, and a scale for each row or group. */

static qd_status configure_int8(qd_codec *codec) {
    return lay_out(codec, QD_CODE_INT8, choose_group(codec, 0), false);
}

const qd_scheme qd_scheme_int8 = {
    .name = "int8",
    .options_help = "[:group=N][:axis=0|1]",
    .summary = "8-bit integers, with a scale for each row or group",
    .family = QD_SCALED_SCHEMES,
    .heeds_importance = true,
    .list_steps = qd_scaled_list_steps,
    .put_levels = qd_scaled_put_levels,
    .parse = parse_group,
    .print = print,
    .configure = configure_int8,
    .encode = qd_scaled_encode,
    .decode = decode,
};

/* `int4`: two codes a byte, and a searched scale for each group; with `asym`, a zero point too. */

enum { DEFAULT_INT4_GROUP = 128 };

static qd_status require_even_group(const qd_spec *spec) {
    if (spec->group % 2 == 0) return QD_OK;
    return qd_fail_usage("the group of int4 must be even, because a byte holds two codes");
}

static qd_status parse_int4(qd_options *options, qd_spec *spec) {
    QD_TRY(parse_group(options, spec));
    QD_TRY(require_even_group(spec));
    return qd_option_flag(options, "asym", &spec->is_asymmetric);
}

static qd_status configure_int4(qd_codec *codec) {
    QD_TRY(require_even_group(&codec->spec));
    return lay_out(codec, QD_CODE_INT4, choose_group(codec, DEFAULT_INT4_GROUP), codec->spec.is_asymmetric);
}

const qd_scheme qd_scheme_int4 = {
    .name = "int4",
    .options_help = "[:group=N][:axis=0|1][:asym]",
    .summary = "4-bit integers, with a searched scale for each 128",
    .family = QD_SCALED_SCHEMES,
    .heeds_importance = true,
    .list_steps = qd_scaled_list_steps,
    .put_levels = qd_scaled_put_levels,
    .parse = parse_int4,
    .print = print,
    .configure = configure_int4,
    .encode = qd_scaled_encode,
    .decode = decode,
};

/* `fp8`: E4M3 codes, and a scale for each row or square block. */

enum { MAX_BLOCK = 1024 };
_Static_assert(MAX_BLOCK <= QD_MAX_GROUP / MAX_BLOCK, "a block must fit in a cell");

static qd_status parse_fp8(qd_options *options, qd_spec *spec) {
    uint64_t block = 0;
    QD_TRY(qd_option_number(options, "block", 1, MAX_BLOCK, &block));
    spec->block = (uint32_t)block;
    if (block && (qd_option_is_given(options, "group") || qd_option_is_given(options, "axis")))
        return qd_fail_usage("fp8 takes either block, or group and axis, not both");
    return parse_group(options, spec);
}

static qd_status configure_fp8(qd_codec *codec) {
    qd_spec *spec = &codec->spec;
    if (spec->block > MAX_BLOCK) return qd_fail("fp8 takes blocks of at most %d rows", MAX_BLOCK);
    /* A block would give the touchy columns the scale of their neighbours. */
    if (codec->matrix.has_touchy_columns && !codec->matrix.is_singled_out) spec->block = 0;
    qd_extent group = spec->block ? (qd_extent){spec->block, spec->block} : choose_group(codec, 0);
    return lay_out(codec, QD_CODE_FP8, group, false);
}

const qd_scheme qd_scheme_fp8 = {
    .name = "fp8",
    .options_help = "[:group=N][:axis=0|1][:block=N]",
    .summary = "8-bit floats (E4M3), with a scale for each row or block",
    .family = QD_SCALED_SCHEMES,
    .heeds_importance = true,
    .parse = parse_fp8,
    .print = print,
    .configure = configure_fp8,
    .encode = qd_scaled_encode,
    .decode = decode,
};
