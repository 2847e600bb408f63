/* A matrix whose rows, or columns, are scaled to given lengths, as DoRA does to a weight.
 *
 * A norm is always summed from the start of its row or column, in the same pieces, so it is the same whatever
 * run is read. Whole rows are measured where they have been read to. A part of a row costs a pass over that
 * row, and any read by columns a pass over the matrix, so the evaluator holds the factors that it has found.
 */
#include "arithmetic.h"
#include "kernels.h"
#include "node.h"
#include "values.h"

#include <math.h>
#include <stddef.h>
#include <string.h>

enum { MATRIX, LENGTHS, WINDOW = QD_MAX_SCALED_COLUMNS, CHUNK_VALUES = 16 * QD_MAX_RUN };

typedef struct {
    float values[CHUNK_VALUES];
    double squares[WINDOW]; /* or lengths, as they are stored */
} scratch;

/* Of all columns, or of a window of rows. */
typedef struct {
    uint64_t window; /* its number, plus one */
    bool is_scaled[WINDOW];
    float factors[WINDOW]; /* a length, until it is scaled */
} held_factors;

qd_extent qd_rescaled_matrix(const qd_array *array) {
    return (qd_extent){array->shape[0], qd_shape_elements(array->shape + 1, array->n_dims - 1)};
}

qd_status qd_expr_rescale(qd_arena *arena, const qd_array *matrix, const qd_array *lengths,
                          bool is_by_columns, qd_array *result) {
    QD_TRY(qd_require_float_type(lengths->dtype));
    if (matrix->dtype != QD_F32 || matrix->n_dims < 2) return qd_fail("it is not a matrix of F32");
    qd_extent extent = qd_rescaled_matrix(matrix);
    if (qd_shape_elements(lengths->shape, lengths->n_dims) != (is_by_columns ? extent.n_cols : extent.n_rows))
        return qd_fail("it does not have one magnitude for each output");
    if (is_by_columns && extent.n_cols > QD_MAX_SCALED_COLUMNS)
        return qd_fail("it has more than %d columns with magnitudes, the limit", QD_MAX_SCALED_COLUMNS);
    qd_array inputs[] = {[MATRIX] = *matrix, [LENGTHS] = *lengths};
    qd_expr expr = {.op = QD_RESCALE,
                    .n_inputs = 2,
                    .inputs = inputs,
                    .axis = is_by_columns,
                    .held = {.serial = qd_next_serial()}};
    return qd_expr_node(arena, *matrix, expr, result);
}

static qd_status read_values(const qd_node *n, uint64_t first, uint64_t n_values, void *into) {
    return qd_node_read(n, MATRIX, first * sizeof(float), n_values * sizeof(float), into);
}

static qd_status hold_window(const qd_node *n, scratch *s, held_factors *held, uint64_t window) {
    if (held->window == window + 1) return QD_OK;
    held->window = 0;
    const qd_array *lengths = &n->expr->inputs[LENGTHS];
    uint64_t count = qd_min(qd_shape_elements(lengths->shape, lengths->n_dims) - window * WINDOW, WINDOW);
    QD_TRY(qd_node_read(n, LENGTHS, qd_dtype_bytes(lengths->dtype, window * WINDOW),
                        qd_dtype_bytes(lengths->dtype, count), s->squares));
    qd_convert_values(s->squares, lengths->dtype, held->factors, QD_F32, count);
    memset(held->is_scaled, 0, count);
    held->window = window + 1;
    return QD_OK;
}

/* Zeros have no direction, and stay zeros. */
static void set_factor(held_factors *held, uint64_t index, double squares) {
    held->factors[index] = squares == 0 ? 0 : (float)(held->factors[index] / sqrt(squares));
    held->is_scaled[index] = true;
}

static void add_squares(const char *values, uint64_t n_values, double *sum) {
    for (uint64_t i = 0; i < n_values; i += QD_MAX_RUN) {
        const char *run = values + i * sizeof(float);
        *sum += qd_kernels()->measure(run, QD_F32, run, QD_F32, qd_min(n_values - i, QD_MAX_RUN)).source;
    }
}

/* `whole` is the row if it has been read, and otherwise NULL. */
static qd_status measure_row(const qd_node *n, scratch *s, uint64_t row, const char *whole, double *squares) {
    uint64_t n_cols = qd_rescaled_matrix(n->array).n_cols;
    if (whole) add_squares(whole, n_cols, squares);
    for (uint64_t col = 0, count; !whole && col < n_cols; col += count) {
        count = qd_min(n_cols - col, CHUNK_VALUES);
        QD_TRY(read_values(n, row * n_cols + col, count, s->values));
        add_squares((const char *)s->values, count, squares);
    }
    return QD_OK;
}

static qd_status measure_columns(const qd_node *n, scratch *s, held_factors *held) {
    qd_extent matrix = qd_rescaled_matrix(n->array);
    memset(s->squares, 0, matrix.n_cols * sizeof *s->squares);
    for (uint64_t row = 0, n_rows; row < matrix.n_rows; row += n_rows) {
        n_rows = qd_min(matrix.n_rows - row, CHUNK_VALUES / qd_max(matrix.n_cols, 1));
        QD_TRY(read_values(n, row * matrix.n_cols, n_rows * matrix.n_cols, s->values));
        for (const float *v = s->values; v < s->values + n_rows * matrix.n_cols; v += matrix.n_cols)
            for (uint64_t col = 0; col < matrix.n_cols; col++) s->squares[col] += (double)v[col] * v[col];
    }
    for (uint64_t col = 0; col < matrix.n_cols; col++) set_factor(held, col, s->squares[col]);
    return QD_OK;
}

_Static_assert((int)WINDOW <= (int)CHUNK_VALUES, "a chunk must hold a row that is scaled by columns");

/* With a stride of 0, one factor serves the whole row. */
static inline void scale_row(char *restrict row, uint64_t n_cols, const float *restrict factors,
                             size_t stride) {
    for (uint64_t col = 0; col < n_cols; col++) {
        float value;
        memcpy(&value, row + col * sizeof value, sizeof value);
        value *= factors[col * stride];
        memcpy(row + col * sizeof value, &value, sizeof value);
    }
}

qd_status qd_read_rescaled(const qd_node *n, qd_region region, char *into) {
    scratch *s;
    held_factors *held;
    QD_TRY(qd_node_reserve(n, sizeof *s, &s));
    QD_TRY(qd_node_hold(n, sizeof *held, offsetof(held_factors, is_scaled), &held));
    uint64_t n_cols = qd_rescaled_matrix(n->array).n_cols;
    QD_TRY(read_values(n, region.row * n_cols + region.col, qd_area(region), into));
    for (uint64_t row = region.row; row < region.row + region.n_rows; row++) {
        char *values = into + (row - region.row) * region.n_cols * sizeof(float);
        QD_TRY(hold_window(n, s, held, n->expr->axis ? 0 : row / WINDOW));
        if (n->expr->axis) {
            if (!held->is_scaled[0]) QD_TRY(measure_columns(n, s, held));
            scale_row(values, region.n_cols, held->factors + region.col, 1);
            continue;
        }
        if (!held->is_scaled[row % WINDOW]) {
            double squares = 0;
            QD_TRY(measure_row(n, s, row, region.n_cols == n_cols ? values : NULL, &squares));
            set_factor(held, row % WINDOW, squares);
        }
        scale_row(values, region.n_cols, &held->factors[row % WINDOW], 0);
    }
    return QD_OK;
}
