#include "columns.h"

#include "arithmetic.h"
#include "values.h"

#include <inttypes.h>

enum { MAX_CELL_VALUES = 1 << 20 };

qd_status qd_take_columns(qd_codec *codec, uint64_t n_cols) {
    uint64_t n_rows = qd_max(codec->matrix.view.n_rows, 1);
    codec->cell = (qd_extent){n_rows, n_cols};
    if (n_rows > MAX_CELL_VALUES / n_cols)
        return qd_fail("%s takes at most %" PRIu64 " rows, and it has %" PRIu64,
                       qd_spec_text(&codec->spec).text, MAX_CELL_VALUES / n_cols, n_rows);
    return qd_require_floats(codec);
}

void qd_add_column_part(qd_codec *codec, const char *name, qd_dtype dtype, uint64_t width) {
    qd_extent view = codec->matrix.view;
    codec->parts[codec->n_parts++] =
        (qd_part_layout){name, dtype, {view.n_rows > 0, view.n_cols * width}, {codec->cell.n_rows, 1}, width};
}

void qd_interleave(qd_interleaver *from, qd_region rows, uint32_t columns[QD_STRIP_COLS]) {
    float spare[QD_BUNDLE_ROWS][QD_STRIP_COLS];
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
