#include "hessian.h"

#include "arithmetic.h"
#include "blas.h"
#include "kernels.h"

#include <lapacke.h>
#include <math.h>
#include <stdlib.h>

/* A correlation of 1. */
#define FIXED_ONE 0x1p30F
/* A column that the text hardly used may matter to another text, so each counts for this share of a typical
 * one at least. */
#define DAMPING 0.4
/* Correlations are shrunk towards none. The fewer tokens a column has, the more of them is chance. And only
 * the strong ones hold for other kinds of text: relying on the rest would make those worse. */
#define MOST_TRUST 0.6F
#define TOKENS_FOR_HALF_TRUST 0.25F

bool qd_next_hessian_block(uint64_t n_cols, qd_hessian_block *block) {
    block->offset += qd_triangle_offset(block->n_cols, block->n_cols);
    block->col += block->n_cols;
    uint64_t n_left = n_cols - block->col;
    if (n_left == 0) return false;
    uint64_t even = qd_ceil_div(n_left, qd_ceil_div(n_left, QD_MAX_BLOCK_COLS));
    block->n_cols = qd_min(qd_round_up(even, QD_HESSIAN_SPAN), n_left);
    return true;
}

uint64_t qd_hessian_values(uint64_t n_cols) {
    qd_hessian_block block = {0};
    while (qd_next_hessian_block(n_cols, &block)) continue;
    return block.offset;
}

uint64_t qd_widest_hessian_block(uint64_t n_cols) {
    qd_hessian_block first = {0};
    qd_next_hessian_block(n_cols, &first);
    return first.n_cols;
}

/* A few columns may have a million times the others' sums, so the typical one is found among the roots. */
void qd_column_scales(const float *sums, uint64_t n_cols, float *scales) {
    double root = 0;
    for (uint64_t i = 0; i < n_cols; i++) root += sqrt((double)sums[i]) / (double)n_cols;
    /* No less than the sums may have lost in fixed point, or a correlation could pass 1. */
    double least = root > 0x1p-40 ? fmax(DAMPING * root * root, 0x1p-18) : 1;
    for (uint64_t i = 0; i < n_cols; i++) scales[i] = (float)sqrt(sums[i] + least);
}

void qd_add_correlations(const float *rows, uint64_t n_rows, uint64_t pitch, uint64_t n, const float *scales,
                         float *square, int32_t *triangle) {
    if (n_rows == 0) return;
    float inverses[QD_MAX_BLOCK_COLS];
    for (uint64_t i = 0; i < n; i++) inverses[i] = 1 / scales[i];
    cblas_ssyrk(CblasRowMajor, CblasUpper, CblasTrans, (int)n, (int)n_rows, 1, rows, (int)pitch, 0, square,
                (int)n);
    for (uint64_t i = 0; i < n; i++) {
        int32_t *sums = triangle + qd_triangle_offset(n, i) - i;
        const float *products = square + i * n;
        float to_fixed = FIXED_ONE * inverses[i];
        for (uint64_t j = i; j < n; j++) sums[j] += (int32_t)(products[j] * inverses[j] * to_fixed);
    }
}

typedef struct {
    float of_span, own;
    int32_t col;
} ranking;

static int compare_rankings(const void *left, const void *right) {
    const ranking *a = left, *b = right;
    bool is_same_span = a->col / QD_HESSIAN_SPAN == b->col / QD_HESSIAN_SPAN;
    float x = is_same_span ? a->own : a->of_span, y = is_same_span ? b->own : b->of_span;
    return x != y ? (x > y) - (x < y) : a->col - b->col;
}

/* The heaviest come last, and are rounded first, while the most columns are left to take their errors. */
static void order_columns(const float *scales, uint64_t n, int32_t *order) {
    ranking rankings[QD_MAX_BLOCK_COLS];
    for (uint64_t first = 0, end; first < n; first = end) {
        float mean = 0;
        end = qd_min(first + QD_HESSIAN_SPAN, n);
        for (uint64_t i = first; i < end; i++) mean += scales[i] * scales[i] / (float)(end - first);
        for (uint64_t i = first; i < end; i++)
            rankings[i] = (ranking){.of_span = mean, .own = scales[i], .col = (int32_t)i};
    }
    qsort(rankings, n, sizeof *rankings, compare_rankings);
    for (uint64_t i = 0; i < n; i++) order[i] = rankings[i].col;
}

qd_status qd_factorize(qd_hessian_block block, const int32_t *triangle, const float *scales,
                       uint64_t n_tokens, float *square, int32_t *order, uint16_t *factor) {
    uint64_t n = block.n_cols;
    float trust = MOST_TRUST * (float)n_tokens / ((float)n_tokens + TOKENS_FOR_HALF_TRUST * (float)n);
    order_columns(scales, n, order);
    for (uint64_t i = 0; i < n; i++) {
        square[i * n + i] = 1;
        for (uint64_t j = i + 1; j < n; j++) {
            uint64_t row = qd_min((uint64_t)order[i], (uint64_t)order[j]);
            uint64_t col = qd_max((uint64_t)order[i], (uint64_t)order[j]);
            square[i * n + j] = (float)triangle[qd_triangle_offset(n, row) + col - row] * (trust / FIXED_ONE);
        }
    }
    /* The lower triangle by columns is the upper one by rows. */
    if (LAPACKE_spotrf_work(LAPACK_COL_MAJOR, 'L', (int)n, square, (int)n) != 0)
        return qd_fail("LAPACK could not factorize a positive definite matrix; check its installation");
    for (uint64_t i = 0; i < n; i++) {
        qd_kernels()->convert(square + i * n + i, QD_F32, factor + qd_triangle_offset(n, i), QD_F16, n - i);
        order[i] += (int32_t)block.col;
    }
    return QD_OK;
}
