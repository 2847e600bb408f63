#include "leaves.h"

#include "arithmetic.h"
#include "boxes.h"
#include "evaluate.h"
#include "stored.h"
#include "strided.h"
#include "stripes.h"
#include "whole.h"

enum { SHORT_RUN_BYTES = 64, FEW_STREAMS = 16, MAX_TRACED_STEPS = 1 << 18 };

static bool is_striped(const qd_array *array) {
    return array->expr && array->expr->op == QD_STRIPED;
}

static bool is_pooled(const qd_array *array) {
    return is_striped(array) && array->expr->stripes.piece->pool->is_covered;
}

qd_status qd_each_crc(const qd_array *array, qd_status (*visit)(void *context, qd_crc *crc), void *context) {
    bool has_vectors = is_striped(array) && !is_pooled(array);
    for (size_t i = 0; has_vectors && i < array->expr->numbers[QD_STRIPE_VECTORS]; i++)
        if (array->expr->stripes.vectors[i].crc) QD_TRY(visit(context, array->expr->stripes.vectors[i].crc));
    for (size_t i = 0; i < array->n_boxes; i++)
        if (array->boxes[i].crc) QD_TRY(visit(context, array->boxes[i].crc));
    for (size_t i = 0; array->expr && i < array->expr->n_inputs; i++)
        QD_TRY(qd_each_crc(&array->expr->inputs[i], visit, context));
    return QD_OK;
}

/* Taken by rising strides, each axis must start where the ones before it end. */
static bool is_permutation(const qd_array *array) {
    const qd_expr *view = array->expr;
    size_t n_axes = view->n_numbers / 2;
    uint64_t n_covered = 1;
    for (size_t n_taken = 0; n_taken < n_axes; n_taken++) {
        size_t i = 0;
        while (i < n_axes && view->numbers[n_axes + i] != n_covered) i++;
        if (i == n_axes) return false;
        n_covered *= view->numbers[i];
    }
    return view->inputs->dtype == array->dtype && qd_array_bytes(view->inputs) == qd_array_bytes(array);
}

static bool reads_inputs_once(const qd_array *array) {
    const qd_expr *expr = array->expr;
    return expr->op == QD_VIEW ? is_permutation(array)
                               : expr->op == QD_CONCAT || expr->op == QD_FILL || expr->op == QD_MAP ||
                                     expr->op == QD_SUM || expr->op == QD_AGREED;
}

/* The shares of two copies of a damaged file would cancel. */
static bool has_twin_crcs(const qd_expr *expr) {
    for (size_t i = 1; (expr->op == QD_SUM || expr->op == QD_AGREED) && i < expr->n_inputs; i++) {
        uint32_t crc = qd_expected_crc(&expr->inputs[i]);
        for (size_t j = 0; crc && j < i; j++)
            if (qd_expected_crc(&expr->inputs[j]) == crc) return true;
    }
    return false;
}

bool qd_reads_crcs_once(const qd_array *array) {
    const qd_expr *expr = array->expr;
    if (qd_is_arranged(array)) return false;
    if (!expr) return qd_array_covers_its_crcs(array);
    if (has_twin_crcs(expr)) return false;
    bool is_once = reads_inputs_once(array);
    for (size_t i = 0; is_once && i < expr->n_inputs; i++) is_once = qd_reads_crcs_once(&expr->inputs[i]);
    return is_once;
}

static bool has_crcs(const qd_array *array) {
    bool has_some = is_striped(array);
    for (size_t i = 0; i < array->n_boxes; i++) has_some |= array->boxes[i].crc != NULL;
    for (size_t i = 0; array->expr && i < array->expr->n_inputs; i++)
        has_some |= has_crcs(&array->expr->inputs[i]);
    return has_some;
}

bool qd_reads_pieces_once(const qd_array *array) {
    const qd_expr *expr = array->expr;
    if (!expr || qd_is_arranged(array)) return false;
    if (is_striped(array)) return is_pooled(array);
    bool is_once = reads_inputs_once(array);
    for (size_t i = 0; is_once && i < expr->n_inputs; i++)
        is_once = !has_crcs(&expr->inputs[i]) || qd_reads_pieces_once(&expr->inputs[i]);
    return is_once;
}

typedef struct {
    qd_run_visitor *visit;
    void *context;
    uint64_t n_steps; /* at the limit once something cannot be traced */
} tracer;

static qd_status lose_trace(tracer *t) {
    t->n_steps = MAX_TRACED_STEPS;
    return QD_OK;
}

/* A run of the array's elements is one of the box's if it holds the whole box, or if the box is such a run.
 */
static qd_status trace_box(tracer *t, const qd_array *array, const qd_box *box, qd_run run) {
    uint64_t lowest = 0, highest = 0, n_elements = qd_shape_elements(box->extent, array->n_dims);
    for (size_t i = 0; i < array->n_dims; i++) {
        lowest = lowest * array->shape[i] + box->origin[i];
        highest = highest * array->shape[i] + box->origin[i] + box->extent[i] - 1;
    }
    if (!box->crc || lowest >= run.end || highest < run.first) return QD_OK;
    bool is_held = run.first <= lowest && highest < run.end;
    if (!qd_box_is_dense(box, array->n_dims) || (!is_held && highest - lowest + 1 != n_elements))
        return lose_trace(t);
    qd_run own = {qd_max(run.first, lowest) - lowest, qd_min(run.end - lowest, n_elements)};
    qd_run bytes = {box->bytes.offset_bytes + qd_dtype_bytes(array->dtype, own.first),
                    box->bytes.offset_bytes + qd_dtype_bytes(array->dtype, own.end)};
    qd_range covered = box->crc->bytes;
    bool is_covered = covered.store == box->bytes.store && covered.offset_bytes <= bytes.first &&
                      bytes.end <= covered.offset_bytes + covered.size_bytes;
    return is_covered ? t->visit(t->context, box->crc, bytes) : lose_trace(t);
}

/* If so, what is read depends on how it is staged. Each axis must step past all that finer ones span. */
static bool may_overlap(const uint64_t *counts, const uint64_t *strides, size_t n_axes) {
    for (size_t i = 0; i < n_axes; i++) {
        uint64_t span = 1;
        for (size_t j = 0; j < n_axes; j++)
            if (j != i && strides[j] <= strides[i]) span += (counts[j] - 1) * strides[j];
        if (strides[i] < span) return true;
    }
    return false;
}

uint64_t qd_view_place(const qd_expr *view, size_t n_outer_axes, uint64_t entry) {
    const uint64_t *counts = view->numbers, *strides = counts + view->n_numbers / 2;
    uint64_t place = view->offset;
    for (size_t i = n_outer_axes; i-- > 0; entry /= counts[i]) place += entry % counts[i] * strides[i];
    return place;
}

static qd_status trace(tracer *t, const qd_array *array, qd_run run);

static qd_status trace_view(tracer *t, const qd_array *array, qd_run run, bool is_whole) {
    const qd_expr *view = array->expr;
    if (is_whole && is_permutation(array)) return trace(t, view->inputs, run);
    size_t n_axes = view->n_numbers / 2;
    const uint64_t *counts = view->numbers, *strides = counts + n_axes;
    uint64_t length = counts[n_axes - 1];
    if (view->inputs->dtype != array->dtype || strides[n_axes - 1] != 1) return lose_trace(t);
    if (may_overlap(counts, strides, n_axes)) return lose_trace(t);
    for (uint64_t at = run.first, n; at < run.end && t->n_steps < MAX_TRACED_STEPS; at += n) {
        uint64_t first = qd_view_place(view, n_axes, at);
        n = qd_min(length - at % length, run.end - at);
        QD_TRY(trace(t, view->inputs, (qd_run){first, first + n}));
    }
    return QD_OK;
}

static qd_status trace(tracer *t, const qd_array *array, qd_run run) {
    const qd_expr *expr = array->expr;
    uint64_t n_elements = qd_shape_elements(array->shape, array->n_dims);
    run.end = qd_min(run.end, n_elements);
    t->n_steps += 1 + array->n_boxes;
    if (run.first >= run.end || t->n_steps >= MAX_TRACED_STEPS) return QD_OK;
    if (qd_is_arranged(array) || (expr && has_twin_crcs(expr))) return lose_trace(t);
    for (size_t i = 0; i < array->n_boxes; i++) QD_TRY(trace_box(t, array, &array->boxes[i], run));
    if (!expr || expr->op == QD_FILL) return QD_OK;
    bool is_whole = run.end - run.first == n_elements;
    if (expr->op == QD_VIEW) return trace_view(t, array, run, is_whole);
    if (expr->op != QD_MAP && expr->op != QD_SUM && (expr->op != QD_CONCAT || (expr->axis && !is_whole)))
        return lose_trace(t);
    for (size_t i = 0; i < expr->n_inputs; i++)
        QD_TRY(trace(t, &expr->inputs[i], qd_input_run(array, i, run)));
    return QD_OK;
}

qd_status qd_each_crc_run(const qd_array *array, qd_run_visitor *visit, void *context, bool *is_traced) {
    tracer t = {.visit = visit, .context = context};
    QD_TRY(trace(&t, array, QD_EVERY_ELEMENT));
    *is_traced = t.n_steps < MAX_TRACED_STEPS;
    return QD_OK;
}

static qd_status add_crc(void *sum, qd_crc *crc) {
    *(uint32_t *)sum ^= crc->value;
    return QD_OK;
}

uint32_t qd_expected_crc(const qd_array *array) {
    uint32_t sum = 0;
    qd_each_crc(array, add_crc, &sum);
    return sum;
}

/* A rank keeps only a few bands, compressed streams and whole tensors, which many terms take from each other.
 */
static bool is_crowded(const qd_expr *expr) {
    size_t n_banded = 0, n_compressed = 0, n_whole = 0;
    for (size_t i = 0; expr->op == QD_SUM && i < expr->n_inputs; i++) {
        n_banded += qd_banded_bytes(&expr->inputs[i], UINT64_MAX) > 0;
        n_compressed += expr->inputs[i].store->kind == QD_STORE_DEFLATE;
        n_whole += qd_whole_bytes(&expr->inputs[i]) > 0;
    }
    return n_banded > QD_MAJOR_BANDS || n_compressed > FEW_STREAMS || n_whole > 1;
}

bool qd_is_scattered(const qd_array *array) {
    const qd_expr *expr = array->expr;
    if (expr && is_crowded(expr)) return true;
    if (expr && expr->op == QD_BANDED) return false;
    /* Its factors are held. */
    if (expr && expr->op == QD_PRODUCT) return expr->n_inputs > 2 && qd_is_scattered(&expr->inputs[2]);
    if (expr && expr->op == QD_VIEW && qd_array_bytes(expr->inputs) > QD_STAGING_BYTES) {
        size_t n_axes = expr->n_numbers / 2;
        uint64_t run = expr->numbers[2 * n_axes - 1] <= 1 ? expr->numbers[n_axes - 1] : 1;
        if (n_axes > 1 &&
            (qd_dtype_bytes(array->dtype, run) < SHORT_RUN_BYTES || array->store->kind == QD_STORE_DEFLATE))
            return true;
    }
    for (size_t i = 0; array->expr && i < array->expr->n_inputs; i++)
        if (qd_is_scattered(&array->expr->inputs[i])) return true;
    return array->has_scattered_boxes || array->chunk.n_cols > 0;
}

bool qd_is_repeated(const qd_array *array) {
    const qd_expr *expr = array->expr;
    if (expr) return expr->op == QD_VIEW && expr->n_numbers == 2 && expr->numbers[1] == 0;
    bool is_repeated = array->n_boxes == 1 && qd_shape_elements(array->shape, array->n_dims) > 1;
    for (size_t i = 0; is_repeated && i < array->n_dims; i++)
        is_repeated = array->shape[i] == 1 || array->boxes->strides[i] == 0;
    return is_repeated;
}

uint64_t qd_source_bytes(const qd_array *array) {
    const qd_expr *expr = array->expr;
    if (!expr || qd_is_arranged(array) || is_striped(array)) return qd_array_bytes(array);
    __extension__ unsigned __int128 n_bytes = 0;
    for (size_t i = 0; i < expr->n_inputs; i++) n_bytes += qd_source_bytes(&expr->inputs[i]);
    if (expr->op == QD_VIEW || expr->op == QD_GATHER)
        n_bytes = n_bytes * qd_array_bytes(array) / qd_array_bytes(expr->inputs);
    return (uint64_t)n_bytes;
}

bool qd_decodes(const qd_array *array) {
    bool decodes = array->expr && (array->expr->op == QD_DECODE || array->expr->op == QD_GROUPED ||
                                   array->expr->op == QD_CODEBOOK);
    for (size_t i = 0; array->expr && i < array->expr->n_inputs; i++)
        decodes |= qd_decodes(&array->expr->inputs[i]);
    return decodes;
}

uint64_t qd_whole_bytes(const qd_array *array) {
    qd_codec codec;
    bool is_coded = array->expr && array->expr->coded && qd_tensor_codec(array->expr->coded, &codec) == QD_OK;
    uint64_t n_bytes = is_coded ? qd_loaded_bytes(&codec) : 0;
    for (size_t i = 0; array->expr && i < array->expr->n_inputs; i++)
        n_bytes = qd_max(n_bytes, qd_whole_bytes(&array->expr->inputs[i]));
    return n_bytes;
}

qd_run qd_input_run(const qd_array *array, size_t input, qd_run run) {
    const qd_expr *expr = array->expr;
    if (qd_is_arranged(array) || run.end == UINT64_MAX) return QD_EVERY_ELEMENT;
    if (expr->op == QD_MAP || expr->op == QD_SUM || expr->op == QD_AGREED) return run;
    if (expr->op == QD_PRODUCT && input == 2) return run;
    if (expr->op == QD_VIEW && expr->n_numbers == 2 && expr->numbers[1] == 1 &&
        expr->inputs->dtype == array->dtype)
        return (qd_run){expr->offset + run.first, expr->offset + run.end};
    if (expr->op != QD_CONCAT || expr->axis != 0) return QD_EVERY_ELEMENT;
    uint64_t start = expr->numbers[input] * qd_shape_elements(array->shape + 1, array->n_dims - 1);
    return (qd_run){run.first - qd_min(run.first, start), run.end - qd_min(run.end, start)};
}
