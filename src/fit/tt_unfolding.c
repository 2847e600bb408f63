#include "tt_unfolding.h"

#include "arithmetic.h"

#include <string.h>

enum { STAGED_FLOATS = 1 << 16 };

qd_unfolding qd_unfold(const qd_table *table, const qd_tt_shape *shape) {
    size_t last = shape->n_cores - 1;
    qd_unfolding u = {table, shape->p[last], shape->q[last], qd_tt_product(shape->p, last),
                      qd_tt_product(shape->q, last)};
    u.n_staged_rows = qd_max(1, STAGED_FLOATS / (u.n_outer * u.q));
    return u;
}

uint64_t qd_unfolding_staged_floats(const qd_unfolding *unfolding) {
    return unfolding->n_staged_rows * unfolding->n_outer * unfolding->q;
}

static qd_status stage_rows(const qd_unfolding *u, uint64_t first_row, uint64_t n_rows) {
    qd_extent real = u->table->extent;
    uint64_t width = u->n_outer * u->q;
    uint64_t n_real = first_row < real.n_rows ? qd_min(n_rows, real.n_rows - first_row) : 0;
    if (n_real) QD_TRY(u->table->read(u->table, first_row, n_real, u->staged));
    for (uint64_t row = n_real; width > real.n_cols && row-- > 0;) {
        memmove(u->staged + row * width, u->staged + row * real.n_cols, real.n_cols * sizeof(float));
        memset(u->staged + row * width + real.n_cols, 0, (width - real.n_cols) * sizeof(float));
    }
    memset(u->staged + n_real * width, 0, (n_rows - n_real) * width * sizeof(float));
    return QD_OK;
}

static inline void transpose_runs(const float *from, uint64_t n_rows, uint64_t n_runs, uint64_t q, float *to,
                                  uint64_t to_stride) {
    for (uint64_t run = 0; run < n_runs; run++)
        for (uint64_t row = 0; row < n_rows; row++)
            memcpy(to + run * to_stride + row * q, from + (row * n_runs + run) * q, q * sizeof *to);
}

/* Swaps the first two axes of [rows][runs][q]. Short runs need a constant length to be copied quickly. */
static void transpose(const float *from, uint64_t n_rows, uint64_t n_runs, uint64_t q, float *to,
                      uint64_t to_stride) {
    switch (q) {
    case 1:
        transpose_runs(from, n_rows, n_runs, 1, to, to_stride);
        break;
    case 2:
        transpose_runs(from, n_rows, n_runs, 2, to, to_stride);
        break;
    case 4:
        transpose_runs(from, n_rows, n_runs, 4, to, to_stride);
        break;
    case 8:
        transpose_runs(from, n_rows, n_runs, 8, to, to_stride);
        break;
    default:
        transpose_runs(from, n_rows, n_runs, q, to, to_stride);
    }
}

qd_status qd_unfolding_read(const qd_unfolding *unfolding, qd_share blocks, qd_share digits, float *matrix) {
    const qd_unfolding *u = unfolding;
    uint64_t n_digits = digits.end - digits.first, stride = n_digits * u->q, width = u->n_outer * u->q;
    if (n_digits == 0) return QD_OK;
    uint64_t n_wanted = (blocks.end - blocks.first) * n_digits;
    /* `done` counts the wanted rows. They follow each other in the table only if every digit is wanted. */
    for (uint64_t done = 0, n_rows; done < n_wanted; done += n_rows) {
        n_rows = qd_min(u->n_staged_rows, n_digits == u->p ? n_wanted - done : n_digits - done % n_digits);
        QD_TRY(
            stage_rows(u, (blocks.first + done / n_digits) * u->p + digits.first + done % n_digits, n_rows));
        for (uint64_t at = done, n; at < done + n_rows; at += n) {
            n = qd_min(done + n_rows - at, n_digits - at % n_digits);
            transpose(u->staged + (at - done) * width, n, u->n_outer, u->q,
                      matrix + at / n_digits * u->n_outer * stride + at % n_digits * u->q, stride);
        }
    }
    return QD_OK;
}

void qd_fold_into_core(const float *matrix, uint64_t rank, uint64_t n_digits, uint64_t q, float *slices) {
    transpose(matrix, rank, n_digits, q, slices, rank * q);
}
