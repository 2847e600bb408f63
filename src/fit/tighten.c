#include "tighten.h"

#include "arena.h"

#include <cblas.h>
#include <stdlib.h>
#include <string.h>

/* Of the row's squared length. A smaller gain may be rounding. */
#define LEAST_GAIN 1e-4F

/* Rows keep their numbers, and change their blocks. */
typedef struct {
    uint64_t n_rows, n_blocks;
    uint32_t *block_of;
    float *products; /* [row][row] */
    float *pulls;    /* [block][row]: the row's product with the block's sum */
    float *squares;  /* each row's product with itself */
    float *holds;    /* each row's pull from its own block, less its square */
    float *offers;   /* one row's pull from each block */
} group;

uint64_t qd_tighten_bytes(qd_extent rows) {
    uint64_t n = rows.n_rows;
    return n * (rows.n_cols + n + n / 2 + 5) * sizeof(float);
}

static void find_holds(group *g) {
    for (uint64_t i = 0; i < g->n_rows; i++)
        g->holds[i] = g->pulls[g->block_of[i] * g->n_rows + i] - g->squares[i];
}

/* Returns `row` itself if no exchange helps. */
static uint64_t best_partner(group *g, uint64_t row) {
    uint64_t n = g->n_rows, best = row;
    const float *pulls = g->pulls + g->block_of[row] * n, *products = g->products + row * n;
    for (uint64_t block = 0; block < g->n_blocks; block++) g->offers[block] = g->pulls[block * n + row];
    float best_gain = g->holds[row] + LEAST_GAIN * g->squares[row];
    for (uint64_t i = 0; i < n; i++) {
        float gain = pulls[i] + g->offers[g->block_of[i]] - g->holds[i] - 2 * products[i];
        if (gain > best_gain && g->block_of[i] != g->block_of[row]) best_gain = gain, best = i;
    }
    return best;
}

static void exchange(group *g, uint64_t a, uint64_t b) {
    uint64_t n = g->n_rows;
    uint32_t block_a = g->block_of[a], block_b = g->block_of[b];
    for (uint64_t i = 0; i < n; i++) {
        float change = g->products[b * n + i] - g->products[a * n + i];
        g->pulls[block_a * n + i] += change;
        g->pulls[block_b * n + i] -= change;
    }
    g->block_of[a] = block_b;
    g->block_of[b] = block_a;
    find_holds(g);
}

static void multiply_rows(group *g, const float *rows, uint64_t n_cols) {
    uint64_t n = g->n_rows;
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)n, (int)n, (int)n_cols, 1, rows, (int)n_cols,
                rows, (int)n_cols, 0, g->products, (int)n);
    for (uint64_t i = 0; i < n; i++) {
        g->block_of[i] = (uint32_t)(i / (n / g->n_blocks));
        g->squares[i] = g->products[i * n + i];
        cblas_saxpy((int)n, 1, g->products + i * n, 1, g->pulls + g->block_of[i] * n, 1);
    }
    find_holds(g);
}

qd_status qd_tighten(const qd_table *table, uint32_t *items, uint64_t n_blocks, uint64_t block_rows) {
    uint64_t n = n_blocks * block_rows, n_cols = table->extent.n_cols;
    float *rows = calloc(1, qd_tighten_bytes((qd_extent){n, n_cols}));
    QD_NEED(rows);
    group g = {n, n_blocks, .products = rows + n * n_cols};
    g.pulls = g.products + n * n;
    g.squares = g.pulls + n_blocks * n;
    g.holds = g.squares + n;
    g.offers = g.holds + n;
    g.block_of = (uint32_t *)(g.offers + n_blocks);
    uint32_t *before = g.block_of + n, *n_filled = before + n;
    qd_status status = qd_read_picked((qd_picked_rows){table, items}, n, rows);
    if (status == QD_OK) {
        multiply_rows(&g, rows, n_cols);
        for (uint64_t row = 0; row < n; row++) {
            uint64_t partner = best_partner(&g, row);
            if (partner != row) exchange(&g, row, partner);
        }
        memcpy(before, items, n * sizeof *items);
        for (uint64_t i = 0; i < n; i++)
            items[g.block_of[i] * block_rows + n_filled[g.block_of[i]]++] = before[i];
    }
    free(rows);
    return status;
}
