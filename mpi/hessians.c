/* For each block, every rank adds up the correlations of its own sequences, and the integers are summed on
 * the rank whose turn it is. That one holds the block until the others have one too, or the layer ends, and
 * then all factorize theirs at once. */
#include "hessians.h"

#include "arithmetic.h"

#include <stdlib.h>

uint64_t qd_hessians_bytes(uint64_t widest) {
    return widest * widest * sizeof(float) + 2 * qd_triangle_offset(widest, widest) * sizeof(int32_t);
}

qd_status qd_hessians_open(qd_hessians *h, uint64_t widest, uint64_t most_cols) {
    QD_NEED(h->square = calloc(widest * widest, sizeof *h->square));
    QD_NEED(h->scales = calloc(most_cols, sizeof *h->scales));
    QD_NEED(h->passing = calloc(qd_triangle_offset(widest, widest), sizeof *h->passing));
    QD_NEED(h->held = calloc(qd_triangle_offset(widest, widest), sizeof *h->held));
    return QD_OK;
}

void qd_hessians_free(qd_hessians *h) {
    free(h->square);
    free(h->scales);
    free(h->passing);
    free(h->held);
}

qd_status qd_finish_hessians(qd_hessians *h) {
    qd_block_place place = h->waiting.place;
    h->next_owner = 0;
    h->waiting.place.block.n_cols = 0;
    if (place.block.n_cols == 0) return QD_OK;
    int32_t order[QD_MAX_BLOCK_COLS];
    uint16_t *factor = (uint16_t *)h->held;
    QD_TRY(
        qd_factorize(place.block, h->held, h->waiting.scales, h->waiting.n_tokens, h->square, order, factor));
    return qd_write_block(h->file, place, order, factor);
}

static void sum_block(qd_hessians *h, qd_block_place place, qd_rows rows, uint64_t n_tokens) {
    qd_hessian_block block = place.block;
    int owner = h->next_owner++;
    int32_t *triangle = owner == h->world->rank ? h->held : h->passing;
    uint64_t n_values = qd_triangle_offset(block.n_cols, block.n_cols);
    memset(triangle, 0, n_values * sizeof *triangle);
    for (size_t s = 0; s < rows.n_sequences; s++)
        qd_add_correlations(qd_row(rows, rows.starts[s]) + block.col, rows.starts[s + 1] - rows.starts[s],
                            rows.pitch, block.n_cols, h->scales + block.col, h->square, triangle);
    qd_sum_at(h->world, triangle, n_values, owner);
    if (owner != h->world->rank) return;
    h->waiting.place = place;
    h->waiting.n_tokens = n_tokens;
    memcpy(h->waiting.scales, h->scales + block.col, block.n_cols * sizeof *h->scales);
}

qd_status qd_make_hessian(qd_hessians *h, const qd_site *site, qd_rows rows, const float *sums,
                          uint64_t n_tokens) {
    uint64_t n_cols = qd_set_cols(site);
    /* Blocks of one size take equally long, so an input's own stay together if they can. */
    bool starts_round = h->next_owner + (int)qd_ceil_div(n_cols, QD_MAX_BLOCK_COLS) > h->world->size;
    qd_status status = QD_OK;
    for (uint64_t set = 0; set < site->n_sets; set++) {
        qd_column_scales(sums + set * n_cols, n_cols, h->scales);
        for (qd_hessian_block block = {0}; qd_next_hessian_block(n_cols, &block); starts_round = false) {
            bool ends_round = starts_round || h->next_owner == h->world->size;
            qd_status finished = ends_round ? qd_finish_hessians(h) : QD_OK;
            if (status == QD_OK) status = finished;
            sum_block(h, qd_place_block(site, set, block), qd_columns(rows, set * n_cols, n_cols), n_tokens);
        }
    }
    return status;
}
