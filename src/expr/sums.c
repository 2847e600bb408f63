/* A sum is built up in its result. A few stored terms of one type are read side by side, a chunk at a time,
 * and added in one pass while they are in cache. Any other term is added alone, over the whole run, so that
 * it keeps its band of rows or its compressed stream for as long as it can. Either way an element gets the
 * same operations in the same order. */
#include "sums.h"

#include "arithmetic.h"
#include "kernels.h"
#include "node.h"
#include "values.h"

#include <math.h>
#include <string.h>

enum { SCRATCH_BYTES = 1 << 18 };

qd_status qd_expr_mean(qd_arena *arena, const qd_array *inputs, const float *weights, float divisor,
                       size_t n_inputs, qd_array *result) {
    QD_TRY(qd_expr_sum(arena, inputs, weights, n_inputs, result));
    if (result->expr) ((qd_expr *)result->expr)->divisor = divisor;
    return QD_OK;
}

qd_status qd_expr_agreed(qd_arena *arena, const qd_array *inputs, size_t n_inputs, qd_array *result) {
    qd_expr expr = {.op = QD_AGREED, .n_inputs = (uint32_t)n_inputs, .inputs = inputs};
    return qd_expr_node(arena, *inputs, expr, result);
}

static size_t count_neighbours(const qd_expr *expr, size_t first) {
    const qd_array *terms = expr->inputs + first;
    size_t n_terms = 0;
    while (n_terms < qd_min(QD_MAX_TERMS, expr->n_inputs - first) && !terms[n_terms].expr &&
           terms[n_terms].dtype == terms->dtype && qd_kernels_take(terms->dtype))
        n_terms++;
    return qd_max(n_terms, 1);
}

/* A type that the kernels do not take needs room for F32 after its own values. */
static uint64_t chunk_values(qd_dtype dtype, size_t n_terms) {
    return SCRATCH_BYTES / (qd_kernels_take(dtype) ? n_terms * qd_value_bytes(dtype) : 2 * sizeof(double));
}

static qd_status add_neighbours(const qd_node *n, size_t term, size_t n_terms, uint64_t first,
                                uint64_t n_elements, char *sums) {
    const qd_expr *expr = n->expr;
    qd_dtype dtype = expr->inputs[term].dtype;
    bool divides = term + n_terms == expr->n_inputs && expr->divisor != 0;
    qd_terms terms = {.n_terms = n_terms,
                      .weights = expr->weights + term,
                      .dtype = qd_kernels_take(dtype) ? dtype : QD_F32,
                      .continues = term > 0,
                      .divisor = divides ? expr->divisor : 1};
    uint64_t width = qd_value_bytes(dtype), step = chunk_values(dtype, n_terms) / 64 * 64;
    char *scratch;
    QD_TRY(qd_node_reserve(n, SCRATCH_BYTES, &scratch));
    for (uint64_t done = 0, n_values; done < n_elements; done += n_values) {
        n_values = qd_min(n_elements - done, step);
        for (size_t i = 0; i < n_terms; i++) {
            terms.values[i] = scratch + i * step * width;
            QD_TRY(qd_node_read(n, term + i, (first + done) * width, n_values * width,
                                scratch + i * step * width));
        }
        if (terms.dtype != dtype) {
            terms.values[0] = scratch + SCRATCH_BYTES / 2;
            qd_convert_values(scratch, dtype, scratch + SCRATCH_BYTES / 2, QD_F32, n_values);
        }
        qd_kernels()->sum_terms(&terms, n_values, sums + done * sizeof(float));
    }
    return QD_OK;
}

/* Reads the terms once more, so their CRCs are left alone. */
static qd_status keep_common_values(qd_node n, uint64_t first, uint64_t n_values, char *sums) {
    struct {
        double stored[SCRATCH_BYTES / 16];
        float common[SCRATCH_BYTES / 16], values[SCRATCH_BYTES / 16];
    } * s;
    QD_TRY(qd_node_reserve(&n, sizeof *s, &s));
    n.crc = NULL;
    for (size_t term = 0; term < n.expr->n_inputs; term++) {
        qd_dtype dtype = n.expr->inputs[term].dtype;
        QD_TRY(
            qd_node_read(&n, term, qd_dtype_bytes(dtype, first), qd_dtype_bytes(dtype, n_values), s->stored));
        qd_convert_values(s->stored, dtype, term ? s->values : s->common, QD_F32, n_values);
        for (uint64_t i = 0; term && i < n_values; i++)
            if (s->values[i] != s->common[i]) s->common[i] = NAN;
    }
    for (uint64_t i = 0; i < n_values; i++)
        if (!isnan(s->common[i]) && !isfinite(qd_value_at(sums, QD_F32, i)))
            memcpy(sums + i * sizeof(float), &s->common[i], sizeof(float));
    return QD_OK;
}

/* Equal weights that sum to at most 1 turn no common value into another kind. */
static bool may_spoil_masks(const qd_expr *expr) {
    bool are_equal = true;
    for (size_t i = 1; i < expr->n_inputs; i++) are_equal &= expr->weights[i] == expr->weights[0];
    return expr->divisor != 0 && !are_equal;
}

qd_status qd_read_sum(const qd_node *n, uint64_t first, uint64_t n_elements, char *into) {
    for (size_t term = 0, n_terms; term < n->expr->n_inputs; term += n_terms) {
        n_terms = count_neighbours(n->expr, term);
        QD_TRY(add_neighbours(n, term, n_terms, first, n_elements, into));
    }
    if (!may_spoil_masks(n->expr)) return QD_OK;
    for (uint64_t done = 0, n_values; done < n_elements; done += n_values) {
        n_values = qd_min(n_elements - done, SCRATCH_BYTES / 16);
        char *sums = into + done * sizeof(float);
        qd_reach reach = qd_kernels()->reach(sums, QD_F32, n_values);
        if (!isfinite(reach.below) || !isfinite(reach.above))
            QD_TRY(keep_common_values(*n, first + done, n_values, sums));
    }
    return QD_OK;
}

qd_status qd_read_agreed(const qd_node *n, uint64_t offset_bytes, uint64_t n_bytes, char *into) {
    const qd_array *inputs = n->expr->inputs;
    char *scratch;
    QD_TRY(qd_node_reserve(n, SCRATCH_BYTES, &scratch));
    QD_TRY(qd_node_read(n, 0, offset_bytes, n_bytes, into));
    for (size_t i = 1; i < n->expr->n_inputs; i++) {
        for (uint64_t done = 0, n_now; done < n_bytes; done += n_now) {
            n_now = qd_min(n_bytes - done, SCRATCH_BYTES);
            QD_TRY(qd_node_read(n, i, offset_bytes + done, n_now, scratch));
            if (memcmp(scratch, into + done, n_now) != 0)
                return qd_fail(
                    "%s: it has other %s values than %s, and these cannot be averaged; if they are "
                    "codes, start from the float models, and otherwise --exclude them",
                    inputs[i].store->label, qd_dtype_name(inputs->dtype), inputs->store->label);
        }
    }
    return QD_OK;
}
