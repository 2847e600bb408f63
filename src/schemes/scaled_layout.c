#include "scaled.h"

#include "arithmetic.h"
#include "options.h"
#include "values.h"

#include <inttypes.h>

enum { DEFAULT_COLUMN_GROUP = 128, TOUCHY_COLUMN_GROUP = 32 };

static const qd_dtype code_dtypes[] = {
    [QD_CODE_INT8] = QD_I8, [QD_CODE_INT4] = QD_U8, [QD_CODE_FP8] = QD_F8_E4M3};

qd_status qd_parse_group(qd_options *options, qd_spec *spec) {
    uint64_t axis = 0;
    QD_TRY(qd_option_number(options, "group", 1, UINT32_MAX, &spec->group));
    QD_TRY(qd_option_number(options, "axis", 0, 1, &axis));
    if (qd_option_is_given(options, "axis")) spec->axis = axis == 0 ? QD_DOWN_COLUMNS : QD_ALONG_ROWS;
    return QD_OK;
}

void qd_scaled_print(const qd_spec *spec, qd_scheme_text *text) {
    if (spec->block) qd_print_option(text, ":block=%" PRIu32, spec->block);
    if (spec->group) qd_print_option(text, ":group=%" PRIu64, spec->group);
    if (spec->axis) qd_print_option(text, ":axis=%d", spec->axis == QD_ALONG_ROWS);
    if (spec->is_asymmetric) qd_print_option(text, ":asym");
}

qd_extent qd_choose_group(qd_codec *codec, uint64_t default_length) {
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
    codec->parts[codec->n_parts++] = (qd_part_layout){name, dtype, extent, per, 1};
}

qd_status qd_scaled_layout(qd_codec *codec, qd_code code, qd_extent group, bool has_zero_points) {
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
