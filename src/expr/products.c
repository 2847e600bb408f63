/* A base plus a product of two thin matrices, as an adapter changes a weight.
 *
 * A value starts as the base's and takes its terms in order, so it does not matter how the work is cut. The
 * base is widened into the result a few rows at a time, and the kernel adds to those while they are in cache.
 * Every row needs all of the right factor, so the evaluator holds that in F32 from one read to the next. If
 * it does not fit in its share of --memory, each read takes it again, a panel at a time. Of the left factor
 * a band of rows is held. */
#include "arithmetic.h"
#include "kernels.h"
#include "node.h"
#include "values.h"

#include <stddef.h>
#include <string.h>

enum {
    LEFT,
    RIGHT,
    BASE,

    CHUNK_VALUES = 1 << 15,
    BAND_TERMS = 512,
    PANEL_TERMS = 16,
    PANEL_COLS = CHUNK_VALUES / PANEL_TERMS,
    /* Rows that lie a power of two apart would compete for one set of the cache. */
    PADDING = 16,
    SHARE_OF_MEMORY = 4,
};

typedef struct {
    float panel[PANEL_TERMS * (PANEL_COLS + PADDING)];
    char stored[CHUNK_VALUES * sizeof(float)];
} scratch;

/* What the evaluator holds for a node. */
typedef struct {
    qd_region band; /* of the left factor */
    uint64_t entry; /* of the stack whose right factor follows, plus one */
    float left[CHUNK_VALUES], right[];
} held_factors;

typedef struct {
    const qd_node *node;
    scratch *scratch;
    held_factors *held;
    bool holds_right;
    uint64_t n_rows, n_terms, n_cols; /* of one of the stack's products */
} multiplier;

static uint64_t from_end(const qd_array *array, size_t n) {
    return array->shape[array->n_dims - n];
}

qd_status qd_expr_add_product(qd_arena *arena, const qd_array *base, const qd_array *left,
                              const qd_array *right, float scale, qd_array *result) {
    qd_array inputs[] = {[LEFT] = *left, [RIGHT] = *right, [BASE] = base ? *base : *left};
    for (size_t i = 0; i < QD_COUNT(inputs); i++) QD_TRY(qd_require_float_type(inputs[i].dtype));
    size_t n_dims = left->n_dims;
    if (n_dims < 2 || n_dims > 3 || right->n_dims != n_dims || from_end(left, 1) != from_end(right, 2) ||
        (n_dims == 3 && left->shape[0] != right->shape[0]))
        return qd_fail("its factors are not matrices that can be multiplied");
    uint64_t shape[] = {left->shape[0], left->shape[1], 0}, n_elements;
    shape[n_dims - 1] = from_end(right, 1);
    qd_array form = {.dtype = QD_F32, .n_dims = (uint32_t)n_dims, .shape = shape, .store = left->store};
    if (base) {
        if (!qd_multiply(qd_shape_elements(shape, n_dims - 1), shape[n_dims - 1], &n_elements) ||
            n_elements != qd_shape_elements(base->shape, base->n_dims))
            return qd_fail("its terms have different shapes, and cannot be added");
        form =
            (qd_array){.dtype = QD_F32, .n_dims = base->n_dims, .shape = base->shape, .store = base->store};
    }
    qd_expr expr = {.op = QD_PRODUCT,
                    .n_inputs = base ? 3 : 2,
                    .inputs = inputs,
                    .map = {.scale = scale},
                    .held = {.serial = qd_next_serial()}};
    return qd_expr_node(arena, form, expr, result);
}

qd_status qd_expr_product(qd_arena *arena, const qd_array *left, const qd_array *right, qd_array *result) {
    return qd_expr_add_product(arena, NULL, left, right, 1, result);
}

static uint64_t right_bytes(const qd_expr *expr) {
    const qd_array *right = &expr->inputs[RIGHT];
    return from_end(right, 2) * (from_end(right, 1) + PADDING) * sizeof(float);
}

uint64_t qd_factor_bytes(const qd_array *array, uint64_t memory_bytes) {
    const qd_expr *expr = array->expr;
    uint64_t own = expr && expr->op == QD_PRODUCT ? right_bytes(expr) : 0, most = 0;
    for (size_t i = 0; expr && i < expr->n_inputs; i++)
        most = qd_max(most, qd_factor_bytes(&expr->inputs[i], memory_bytes));
    return qd_min(own + most, memory_bytes / SHARE_OF_MEMORY);
}

static qd_status read_floats(const multiplier *m, size_t input, uint64_t first, uint64_t n_values,
                             void *into) {
    qd_dtype dtype = m->node->expr->inputs[input].dtype;
    uint64_t width = qd_value_bytes(dtype);
    if (dtype == QD_F32) return qd_node_read(m->node, input, first * width, n_values * width, into);
    for (uint64_t done = 0, n; done < n_values; done += n) {
        n = qd_min(n_values - done, sizeof m->scratch->stored / width);
        QD_TRY(qd_node_read(m->node, input, (first + done) * width, n * width, m->scratch->stored));
        qd_convert_values(m->scratch->stored, dtype, (char *)into + done * sizeof(float), QD_F32, n);
    }
    return QD_OK;
}

/* Of an input with `n_cols` columns, into rows that are `pitch` values apart. */
static qd_status read_region(const multiplier *m, size_t input, uint64_t n_cols, qd_region region, char *into,
                             uint64_t pitch) {
    if (region.n_cols == n_cols && pitch == n_cols)
        return read_floats(m, input, region.row * n_cols, qd_area(region), into);
    for (uint64_t i = 0; i < region.n_rows; i++)
        QD_TRY(read_floats(m, input, (region.row + i) * n_cols + region.col, region.n_cols,
                           into + i * pitch * sizeof(float)));
    return QD_OK;
}

static qd_status hold_left(const multiplier *m, qd_region band) {
    held_factors *held = m->held;
    if (memcmp(&held->band, &band, sizeof band) == 0) return QD_OK;
    held->band = (qd_region){0};
    QD_TRY(read_region(m, LEFT, m->n_terms, band, (char *)held->left, band.n_cols));
    for (uint64_t i = 0; i < qd_area(band); i++) held->left[i] *= m->node->expr->map.scale;
    held->band = band;
    return QD_OK;
}

/* It is read in one run, since it may be a transpose, and then spread to its pitch. */
static qd_status hold_right(const multiplier *m, uint64_t entry) {
    held_factors *held = m->held;
    if (held->entry == entry + 1) return QD_OK;
    held->entry = 0;
    uint64_t n_values = m->n_terms * m->n_cols;
    QD_TRY(read_floats(m, RIGHT, entry * n_values, n_values, held->right));
    for (uint64_t term = m->n_terms; term-- > 1;)
        memmove(held->right + term * (m->n_cols + PADDING), held->right + term * m->n_cols,
                m->n_cols * sizeof(float));
    held->entry = entry + 1;
    return QD_OK;
}

/* `right` is the region of the right factor that `whole` multiplies by. */
static qd_status add_by_panels(const multiplier *m, qd_region right, qd_update whole) {
    for (uint64_t col = 0; col < right.n_cols; col += PANEL_COLS) {
        for (uint64_t term = 0; term < right.n_rows; term += PANEL_TERMS) {
            qd_update part = whole;
            part.n_terms = qd_min(right.n_rows - term, PANEL_TERMS);
            part.n_cols = qd_min(right.n_cols - col, PANEL_COLS);
            part.left += term;
            part.right = m->scratch->panel;
            part.right_pitch = PANEL_COLS + PADDING;
            part.sums = (char *)whole.sums + col * sizeof(float);
            QD_TRY(read_region(m, RIGHT, m->n_cols,
                               (qd_region){right.row + term, right.col + col, part.n_terms, part.n_cols},
                               (char *)m->scratch->panel, part.right_pitch));
            qd_kernels()->add_product(&part);
        }
    }
    return QD_OK;
}

/* The rows lie in one band of the left factor, and in one entry of the stack. */
static qd_status multiply_rows(const multiplier *m, qd_region rows, qd_region band, char *into) {
    uint64_t entry = rows.row / m->n_rows;
    if (m->node->expr->n_inputs > BASE)
        QD_TRY(read_region(m, BASE, m->n_cols, rows, into, rows.n_cols));
    else
        memset(into, 0, qd_area(rows) * sizeof(float));
    if (m->holds_right) QD_TRY(hold_right(m, entry));
    for (band.col = 0; band.col < m->n_terms; band.col += band.n_cols) {
        band.n_cols = qd_min(m->n_terms - band.col, BAND_TERMS);
        QD_TRY(hold_left(m, band));
        qd_update update = {.n_rows = rows.n_rows,
                            .n_terms = band.n_cols,
                            .n_cols = rows.n_cols,
                            .left = m->held->left + (rows.row - band.row) * band.n_cols,
                            .left_pitch = band.n_cols,
                            .sums = into,
                            .sums_pitch = rows.n_cols};
        if (m->holds_right) {
            update.right_pitch = m->n_cols + PADDING;
            update.right = m->held->right + band.col * update.right_pitch + rows.col;
            qd_kernels()->add_product(&update);
        } else {
            qd_region right = {entry * m->n_terms + band.col, rows.col, band.n_cols, rows.n_cols};
            QD_TRY(add_by_panels(m, right, update));
        }
    }
    return QD_OK;
}

/* Nodes of other depths, as of further adapters, share the room. */
static bool can_hold_right(const qd_node *n) {
    uint64_t n_bytes = right_bytes(n->expr);
    for (size_t depth = 0; depth < QD_MAX_EXPR_DEPTH; depth++) {
        uint64_t capacity = n->evaluator->held[depth].capacity;
        if (depth != n->expr->depth) n_bytes += capacity - qd_min(capacity, sizeof(held_factors));
    }
    return n_bytes <= n->evaluator->memory_bytes / SHARE_OF_MEMORY;
}

qd_extent qd_product_matrix(const qd_expr *expr) {
    const qd_array *left = &expr->inputs[LEFT];
    return (qd_extent){qd_shape_elements(left->shape, left->n_dims - 1), from_end(&expr->inputs[RIGHT], 1)};
}

qd_status qd_read_product(const qd_node *n, qd_region region, char *into) {
    qd_extent matrix = qd_product_matrix(n->expr);
    multiplier m = {.node = n,
                    .holds_right = can_hold_right(n),
                    .n_rows = from_end(&n->expr->inputs[LEFT], 2),
                    .n_terms = from_end(&n->expr->inputs[LEFT], 1),
                    .n_cols = matrix.n_cols};
    QD_TRY(qd_node_reserve(n, sizeof *m.scratch, &m.scratch));
    QD_TRY(qd_node_hold(n, sizeof *m.held + (m.holds_right ? right_bytes(n->expr) : 0),
                        offsetof(held_factors, left), &m.held));
    uint64_t band_rows = CHUNK_VALUES / qd_round_up(qd_max(1, qd_min(m.n_terms, BAND_TERMS)), PANEL_TERMS);
    band_rows -= band_rows % QD_UPDATE_ROWS;
    uint64_t step =
        m.holds_right ? qd_round_up(qd_ceil_div(CHUNK_VALUES, region.n_cols), QD_UPDATE_ROWS) : region.n_rows;
    for (uint64_t row = region.row, end = row + region.n_rows, next; row < end; row = next) {
        uint64_t entry_start = row - row % m.n_rows;
        qd_region band = {.row = row - (row - entry_start) % band_rows};
        band.n_rows = qd_min(band_rows, entry_start + m.n_rows - band.row);
        next = qd_min(qd_min(end, row + step), band.row + band.n_rows);
        QD_TRY(multiply_rows(&m, (qd_region){row, region.col, next - row, region.n_cols}, band,
                             into + (row - region.row) * region.n_cols * sizeof(float)));
    }
    return QD_OK;
}
