#include "extents.h"

#include "arithmetic.h"
#include "boxes.h"
#include "stripes.h"

#include <math.h>

enum {
    MAX_SPREAD = 2,             /* an extent's bytes for each that is needed */
    MIN_CELL_ELEMENTS = 512,    /* below which telling of each costs too much */
    MIN_LONE_ELEMENTS = 1 << 14 /* between gaps, which would otherwise be most of what is read */
};

typedef struct {
    qd_extent_visitor *visit;
    void *context;
} visitor;

static qd_status visit_elements(visitor v, qd_range within, qd_dtype dtype, qd_run run) {
    uint64_t first = qd_dtype_bytes(dtype, run.first),
             end = qd_min(qd_dtype_bytes(dtype, run.end), within.size_bytes);
    if (first >= end || within.store->kind != QD_STORE_FILE) return QD_OK;
    return v.visit(v.context, (qd_range){.store = within.store,
                                         .offset_bytes = within.offset_bytes + first,
                                         .size_bytes = end - first});
}

static qd_status visit_overlap(visitor v, const qd_array *array, const qd_box *box, const uint64_t *start,
                               const uint64_t *count) {
    uint64_t first = 0, spread = 1, n_elements = 1;
    for (size_t i = 0; i < array->n_dims; i++) {
        uint64_t low = qd_max(start[i], box->origin[i]),
                 high = qd_min(start[i] + count[i], box->origin[i] + box->extent[i]);
        if (low >= high) return QD_OK;
        first += (low - box->origin[i]) * box->strides[i];
        spread += (high - low - 1) * box->strides[i];
        n_elements *= high - low;
    }
    if (spread > MAX_SPREAD * n_elements) return QD_OK;
    return visit_elements(v, box->bytes, array->dtype, (qd_run){first, first + spread});
}

static qd_status visit_boxes(visitor v, const qd_array *array, qd_run run) {
    qd_box_search search = qd_search_run(array, run.first, run.end);
    for (const qd_box *box; (box = qd_next_box(&search));) {
        for (uint64_t at = run.first; at < run.end;) {
            uint64_t start[QD_MAX_DIMS], count[QD_MAX_DIMS];
            at += qd_leading_block(array->shape, array->n_dims, at, run.end - at, start, count);
            QD_TRY(visit_overlap(v, array, box, start, count));
        }
    }
    return QD_OK;
}

static qd_status visit_stripes(visitor v, const qd_array *array, qd_run run) {
    const qd_expr *expr = array->expr;
    uint64_t length = expr->numbers[QD_STRIPE_LENGTH], first = expr->numbers[QD_STRIPE_FIRST];
    for (uint64_t at = first + run.first, n; at < first + run.end; at += n) {
        uint64_t offset = expr->offset + at % length;
        n = qd_min(first + run.end - at, length - at % length);
        QD_TRY(visit_elements(v, expr->stripes.vectors[at / length].bytes, array->dtype,
                              (qd_run){offset, offset + n}));
    }
    return QD_OK;
}

/* Codes, scales and column shares keep pace with the rows that they make. */
static qd_run input_run(const qd_array *array, size_t index, qd_run run) {
    const qd_expr *expr = array->expr;
    bool keeps_pace = expr->op == QD_DECODE || (expr->op == QD_CONCAT && expr->axis > 0) ||
                      (expr->op == QD_FIELDS && !expr->fields.is_down) || expr->op == QD_GROUPED ||
                      expr->op == QD_CODEBOOK;
    if (!keeps_pace) return qd_input_run(array, index, run);
    const qd_array *input = &expr->inputs[index];
    double pace = (double)qd_shape_elements(input->shape, input->n_dims) /
                  (double)qd_shape_elements(array->shape, array->n_dims);
    return (qd_run){(uint64_t)((double)run.first * pace), (uint64_t)ceil((double)run.end * pace)};
}

static qd_status visit_array(visitor v, const qd_array *array, qd_run run);

/* A view's last axes, whose elements lie close together in the input: a row, or all rows of an attention
 * head, in whatever order. */
typedef struct {
    size_t n_outer_axes;
    uint64_t n_elements, spread;
    bool is_in_order;
} cell;

static cell find_cell(const qd_expr *view, uint64_t most_elements) {
    size_t n_axes = view->n_numbers / 2;
    const uint64_t *counts = view->numbers, *strides = counts + n_axes;
    cell wider = {.n_outer_axes = n_axes, .n_elements = 1, .spread = 1, .is_in_order = true}, found = wider;
    while (wider.n_outer_axes > 0) {
        size_t i = --wider.n_outer_axes;
        wider.is_in_order &= strides[i] == wider.n_elements;
        wider.n_elements *= counts[i];
        wider.spread += (counts[i] - 1) * strides[i];
        bool is_close = wider.n_elements <= most_elements && wider.spread <= MAX_SPREAD * wider.n_elements;
        if (wider.is_in_order || (is_close && found.n_elements < MIN_LONE_ELEMENTS)) found = wider;
    }
    return found;
}

static bool is_smaller(cell c, uint64_t n_elements) {
    return c.n_outer_axes > 0 && c.n_elements < n_elements;
}

static qd_status visit_view(visitor v, const qd_array *array, qd_run run) {
    const qd_expr *view = array->expr;
    uint64_t bits = qd_dtype_bits(array->dtype), input_bits = qd_dtype_bits(view->inputs->dtype);
    cell c = find_cell(view, MAX_SPREAD * (run.end - run.first));
    if (is_smaller(c, MIN_CELL_ELEMENTS) || is_smaller(find_cell(view, UINT64_MAX), MIN_LONE_ELEMENTS))
        return QD_OK;
    for (uint64_t at = run.first, n; at < run.end; at += n) {
        uint64_t first = qd_view_place(view, c.n_outer_axes, at / c.n_elements), within = at % c.n_elements;
        n = qd_min(c.n_elements - within, run.end - at);
        if (c.is_in_order) first += within;
        uint64_t end = first + (c.is_in_order ? n : c.spread);
        QD_TRY(visit_array(v, view->inputs,
                           (qd_run){first * bits / input_bits, qd_ceil_div(end * bits, input_bits)}));
    }
    return QD_OK;
}

static qd_status visit_array(visitor v, const qd_array *array, qd_run run) {
    bool is_unknown =
        run.end == UINT64_MAX || array->dataset || qd_arranged_bytes(array) != qd_array_bytes(array);
    run.end = qd_min(run.end, qd_shape_elements(array->shape, array->n_dims));
    if (is_unknown || run.first >= run.end) return QD_OK;
    if (array->boxes) return visit_boxes(v, array, run);
    if (!array->expr)
        return visit_elements(v,
                              (qd_range){.store = array->store,
                                         .offset_bytes = array->offset_bytes,
                                         .size_bytes = qd_array_bytes(array)},
                              array->dtype, run);
    if (array->expr->op == QD_STRIPED) return visit_stripes(v, array, run);
    if (array->expr->op == QD_VIEW) return visit_view(v, array, run);
    for (size_t i = 0; i < array->expr->n_inputs; i++)
        QD_TRY(visit_array(v, &array->expr->inputs[i], input_run(array, i, run)));
    return QD_OK;
}

qd_status qd_each_extent(const qd_array *array, qd_run run, qd_extent_visitor *visit, void *context) {
    return visit_array((visitor){.visit = visit, .context = context}, array, run);
}
