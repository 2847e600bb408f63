/* The TT-SVD (Oseledets, 2011), for a table that is read in pieces by a team.
 *
 * A sweep cuts off one core after another, from the last. For a cut, the table is unfolded into a matrix.
 * A block is the p rows that share every digit but the last. It gives `n_outer` matrix rows, one for each
 * value of the other column digits, and a matrix column is a pair (last row digit, last column digit). The
 * matrix's leading right singular vectors are the core.
 *
 * The matrix is never held. Each member reads its share in pieces and adds them to the Gram matrix of the
 * shorter side, and the team sums and solves that (gram.h):
 *
 *  - A tall matrix is shared out by blocks. The eigenvectors are the core. What remains is the matrix times
 *    the core, which is computed whenever it is read.
 *  - A wide matrix is shared out by last row digits. The eigenvectors are the left singular vectors, so a
 *    second pass projects the pieces on them to get the core. What remains is small, and is kept.
 *
 * Either way what remains is again a table, whose last column factor includes the new rank, and the next
 * cut starts from it. The last such table is the first core. So memory follows the Gram matrices and the
 * cores, and each cut costs a pass or two over the rows. */
#include "tt_svd.h"

#include "arena.h"
#include "arithmetic.h"
#include "gram.h"

#include <cblas.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { STAGED_FLOATS = 1 << 16 };

static qd_unfolding unfold(const qd_table *table, const qd_tt_shape *shape) {
    size_t last = shape->n_cores - 1;
    qd_unfolding u = {.table = table,
                      .p = shape->p[last],
                      .q = shape->q[last],
                      .n_blocks = qd_tt_product(shape->p, last),
                      .n_outer = qd_tt_product(shape->q, last)};
    u.n_staged_rows = qd_max(1, STAGED_FLOATS / (u.n_outer * u.q));
    return u;
}

static uint64_t staged_floats(const qd_unfolding *unfolding) {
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

/* The matrix rows of some blocks, at the columns of some last row digits. Padding reads as zeros. */
static qd_status read_unfolding(const qd_unfolding *u, qd_share blocks, qd_share digits, float *matrix) {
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

/* From `rank` rows of such columns to the slices of the core, [digit][rank][q]. */
static void fold_into_core(const float *matrix, uint64_t rank, uint64_t n_digits, uint64_t q, float *slices) {
    transpose(matrix, rank, n_digits, q, slices, rank * q);
}

enum {
    PIECE_FLOATS = 1 << 20,
    PIECE_LENGTH = 1024,    /* enough for BLAS to reach its speed, and short enough for F32 sums */
    MAX_GRAM_ORDER = 46340, /* LAPACK's indices have 32 bits */
    /* A sample is at least 1/16 of the blocks, 256 of them, and 32 matrix rows for each column. */
    MAX_SAMPLE_STRIDE = 16,
    MIN_SAMPLE_BLOCKS = 256,
    MIN_SAMPLE_ROWS_A_COLUMN = 32,
};

qd_tt_cut qd_tt_cut_of(const qd_table *table, const qd_tt_shape *shape) {
    size_t last = shape->n_cores - 1;
    qd_tt_cut cut = {.unfolding = unfold(table, shape), .shape = *shape, .rank = shape->r[last]};
    const qd_unfolding *u = &cut.unfolding;
    uint64_t n_rows = u->n_blocks * u->n_outer, n_cols = qd_tt_product((uint64_t[]){u->p, u->q}, 2);
    cut.splits_blocks = n_cols <= n_rows;
    cut.order = qd_min(n_rows, n_cols);
    uint64_t length = cut.splits_blocks ? u->n_outer : u->q;
    cut.n_in_piece = qd_max(1, qd_min(PIECE_LENGTH, PIECE_FLOATS / cut.order) / length);
    cut.n_in_piece = qd_min(cut.n_in_piece, cut.splits_blocks ? u->n_blocks : u->p);
    cut.piece_floats = cut.n_in_piece * length * cut.order;
    return cut;
}

static uint64_t folded_floats(const qd_tt_cut *cut) {
    return cut->splits_blocks ? 0 : cut->rank * qd_max(cut->n_in_piece * cut->unfolding.q, cut->order);
}

uint64_t qd_tt_cut_held_bytes(const qd_tt_cut *cut) {
    uint64_t n_floats =
        cut->piece_floats + staged_floats(&cut->unfolding) + cut->rank * cut->order + folded_floats(cut);
    return n_floats * sizeof(float) + (cut->rank + 1) * sizeof(double);
}

uint64_t qd_tt_cut_bytes(const qd_tt_cut *cut) {
    return cut->order > MAX_GRAM_ORDER ? UINT64_MAX
                                       : qd_tt_cut_held_bytes(cut) + qd_gram_bytes(cut->order, cut->rank);
}

static qd_share piece_at(const qd_tt_cut *cut, qd_share all, uint64_t first) {
    return (qd_share){first, qd_min(first + cut->n_in_piece, all.end)};
}

static qd_status sum_block_pieces(qd_tt_cut *cut, qd_gram *gram) {
    const qd_unfolding *u = &cut->unfolding;
    uint64_t n_blocks = qd_ceil_div(u->table->extent.n_rows, u->p), block_floats = u->n_outer * cut->order;
    uint64_t n_least =
        qd_max(MIN_SAMPLE_BLOCKS, qd_ceil_div(MIN_SAMPLE_ROWS_A_COLUMN * cut->order, u->n_outer));
    uint64_t stride = cut->is_sampled ? qd_max(1, qd_min(n_blocks / n_least, MAX_SAMPLE_STRIDE)) : 1;
    qd_share mine = qd_team_share(cut->fitting.team, n_blocks / stride), digits = {0, u->p};
    for (uint64_t first = mine.first; first < mine.end; first += cut->n_in_piece) {
        qd_share piece = piece_at(cut, mine, first);
        if (stride == 1) QD_TRY(read_unfolding(u, piece, digits, cut->piece));
        for (uint64_t i = first; stride > 1 && i < piece.end; i++) {
            uint64_t block = i * stride + qd_scramble(i) % stride;
            QD_TRY(read_unfolding(u, (qd_share){block, block + 1}, digits,
                                  cut->piece + (i - first) * block_floats));
        }
        qd_gram_add(gram, cut->piece, (piece.end - first) * u->n_outer, false);
    }
    return QD_OK;
}

/* The table that remains: a row for each block, which is its matrix rows times the core. */
static qd_status read_projected(const qd_table *table, uint64_t first_row, uint64_t n_rows, float *values) {
    const qd_tt_cut *cut = table->context;
    const qd_unfolding *u = &cut->unfolding;
    qd_share blocks = {first_row, first_row + n_rows};
    for (uint64_t first = blocks.first; first < blocks.end; first += cut->n_in_piece) {
        qd_share piece = piece_at(cut, blocks, first);
        QD_TRY(read_unfolding(u, piece, (qd_share){0, u->p}, cut->piece));
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)((piece.end - first) * u->n_outer),
                    (int)cut->rank, (int)cut->order, 1, cut->piece, (int)cut->order, cut->vectors,
                    (int)cut->order, 0, values + (first - blocks.first) * table->extent.n_cols,
                    (int)cut->rank);
    }
    return QD_OK;
}

static qd_status cut_by_blocks(qd_tt_cut *cut, float *core) {
    const qd_unfolding *u = &cut->unfolding;
    qd_gram gram;
    qd_status status = qd_gram_open(&gram, cut->order);
    if (status == QD_OK) status = sum_block_pieces(cut, &gram);
    status = qd_gram_solve(&gram, cut->fitting.team, status, cut->rank, cut->vectors, cut->energies);
    qd_gram_close(&gram);
    if (status == QD_OK && core) fold_into_core(cut->vectors, cut->rank, u->p, u->q, core);
    return status;
}

/* The first of this member's pieces, as far as memory is spare: the second pass need not read them again. */
typedef struct {
    float *floats;
    uint64_t n_pieces;
} kept_pieces;

static float *room_for_piece(const qd_tt_cut *cut, kept_pieces kept, uint64_t index) {
    return index < kept.n_pieces ? kept.floats + index * cut->piece_floats : cut->piece;
}

static qd_status sum_digit_pieces(qd_tt_cut *cut, qd_share mine, kept_pieces kept, qd_gram *gram) {
    const qd_unfolding *u = &cut->unfolding;
    for (uint64_t first = mine.first, index = 0; first < mine.end; first += cut->n_in_piece, index++) {
        qd_share digits = piece_at(cut, mine, first);
        float *piece = room_for_piece(cut, kept, index);
        QD_TRY(read_unfolding(u, (qd_share){0, u->n_blocks}, digits, piece));
        qd_gram_add(gram, piece, (digits.end - first) * u->q, true);
    }
    return QD_OK;
}

/* Any weight that is not 0 gives the same train, so a direction that the table lacks gets a small one. */
static float singular_value(const qd_tt_cut *cut, uint64_t i) {
    return cut->energies[0] > 0x1p-200 ? (float)sqrt(fmax(cut->energies[i], 1e-10 * cut->energies[0])) : 1;
}

static qd_status project_digit_pieces(qd_tt_cut *cut, qd_share mine, kept_pieces kept, float *core) {
    const qd_unfolding *u = &cut->unfolding;
    for (uint64_t first = mine.first, index = 0; first < mine.end; first += cut->n_in_piece, index++) {
        qd_share digits = piece_at(cut, mine, first);
        float *piece = room_for_piece(cut, kept, index);
        if (piece == cut->piece) QD_TRY(read_unfolding(u, (qd_share){0, u->n_blocks}, digits, piece));
        int n_cols = (int)((digits.end - first) * u->q);
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, (int)cut->rank, n_cols, (int)cut->order, 1,
                    cut->vectors, (int)cut->order, piece, n_cols, 0, cut->folded, n_cols);
        for (uint64_t i = 0; i < cut->rank; i++)
            cblas_sscal(n_cols, 1 / singular_value(cut, i), cut->folded + i * (uint64_t)n_cols, 1);
        fold_into_core(cut->folded, cut->rank, digits.end - first, u->q, core + first * cut->rank * u->q);
    }
    return QD_OK;
}

static qd_status cut_by_digits(qd_tt_cut *cut, float *core) {
    const qd_unfolding *u = &cut->unfolding;
    const qd_team *team = cut->fitting.team;
    qd_share mine = qd_team_share(team, u->p);
    uint64_t spare_bytes = core ? cut->fitting.memory_bytes - qd_tt_cut_bytes(cut) : 0;
    kept_pieces kept = {.n_pieces = qd_min(spare_bytes / sizeof(float) / cut->piece_floats,
                                           qd_ceil_div(mine.end - mine.first, cut->n_in_piece))};
    kept.floats = malloc(kept.n_pieces * cut->piece_floats * sizeof(float) + 1);
    qd_gram gram = {0};
    qd_status status = kept.floats ? qd_gram_open(&gram, cut->order) : qd_fail_memory();
    if (status == QD_OK) status = sum_digit_pieces(cut, mine, kept, &gram);
    status = qd_gram_solve(&gram, team, status, cut->rank, cut->vectors, cut->energies);
    qd_gram_close(&gram);
    if (status == QD_OK && core)
        status = qd_team_merge(team, project_digit_pieces(cut, mine, kept, core), core,
                               u->p * cut->rank * u->q * sizeof *core);
    free(kept.floats);
    return status;
}

qd_status qd_tt_cut_solve(qd_tt_cut *cut, qd_fitting fitting, bool is_sampled, float *core) {
    cut->fitting = fitting;
    cut->is_sampled = is_sampled;
    cut->energies = calloc(1, qd_tt_cut_held_bytes(cut));
    QD_TRY(qd_team_agree(fitting.team, cut->energies ? QD_OK : qd_fail_memory()));
    cut->piece = (float *)(cut->energies + cut->rank + 1);
    cut->vectors = cut->piece + cut->piece_floats;
    cut->folded = cut->vectors + cut->rank * cut->order;
    cut->unfolding.staged = cut->folded + folded_floats(cut);
    /* Nothing is cut from what the last cut leaves. */
    if (!core && cut->shape.n_cores == 2) cut->vectors = NULL;
    return cut->splits_blocks ? cut_by_blocks(cut, core) : cut_by_digits(cut, core);
}

qd_tt_shape qd_tt_cut_rest_shape(const qd_tt_cut *cut) {
    qd_tt_shape rest = cut->shape;
    size_t last = --rest.n_cores;
    rest.q[last - 1] *= cut->rank;
    rest.r[last] = 1;
    return rest;
}

qd_table qd_tt_cut_rest(qd_tt_cut *cut) {
    const qd_unfolding *u = &cut->unfolding;
    uint64_t n_cols = u->n_outer * cut->rank;
    if (cut->splits_blocks)
        return (qd_table){.extent = {qd_ceil_div(u->table->extent.n_rows, u->p), n_cols},
                          .read = read_projected,
                          .context = cut};
    for (uint64_t i = 0; i < cut->rank; i++) {
        float weight = singular_value(cut, i);
        for (uint64_t row = 0; row < cut->order; row++)
            cut->folded[row * cut->rank + i] = weight * cut->vectors[i * cut->order + row];
    }
    return qd_table_in_memory((qd_extent){u->n_blocks, n_cols}, cut->folded);
}

void qd_tt_cut_close(qd_tt_cut *cut) {
    free(cut->energies);
    cut->energies = NULL;
}

uint64_t qd_tt_sweep_bytes(const qd_tt_shape *shape) {
    if (shape->n_cores == 1) return 0;
    qd_tt_cut cut = qd_tt_cut_of(NULL, shape);
    qd_tt_shape rest = qd_tt_cut_rest_shape(&cut);
    uint64_t rest_bytes = qd_tt_cut_bytes(&cut) == UINT64_MAX ? UINT64_MAX : qd_tt_sweep_bytes(&rest);
    if (rest_bytes == UINT64_MAX) return UINT64_MAX;
    return qd_max(qd_tt_cut_bytes(&cut), qd_tt_cut_held_bytes(&cut) + rest_bytes);
}

double qd_tt_sweep_passes(const qd_tt_shape *shape) {
    if (shape->n_cores == 1) return 1;
    qd_tt_cut cut = qd_tt_cut_of(NULL, shape);
    qd_tt_shape rest = qd_tt_cut_rest_shape(&cut);
    return 1 + (cut.splits_blocks ? qd_tt_sweep_passes(&rest) : 1);
}

static qd_status read_first_core(qd_fitting fitting, float *core) {
    const qd_table *table = fitting.table;
    qd_share mine = qd_team_share(fitting.team, table->extent.n_rows);
    qd_status status =
        table->read(table, mine.first, mine.end - mine.first, core + mine.first * table->extent.n_cols);
    return qd_team_merge(fitting.team, status, core, qd_area(qd_whole(table->extent)) * sizeof *core);
}

qd_status qd_tt_sweep(qd_fitting fitting, const qd_tt_shape *shape, bool is_sampled, float *const cores[]) {
    if (shape->n_cores == 1) return read_first_core(fitting, cores[0]);
    qd_tt_cut cut = qd_tt_cut_of(fitting.table, shape);
    qd_status status = qd_tt_cut_solve(&cut, fitting, is_sampled, cores[shape->n_cores - 1]);
    if (status == QD_OK) {
        qd_table table = qd_tt_cut_rest(&cut);
        qd_tt_shape rest = qd_tt_cut_rest_shape(&cut);
        qd_fitting next = {.team = fitting.team,
                           .table = &table,
                           .memory_bytes = fitting.memory_bytes - qd_tt_cut_held_bytes(&cut)};
        status = qd_tt_sweep(next, &rest, is_sampled && cut.splits_blocks, cores);
    }
    qd_tt_cut_close(&cut);
    return status;
}
