#include "tt_sweep.h"

#include "arena.h"
#include "arithmetic.h"
#include "gram.h"
#include "tt_unfolding.h"

#include <cblas.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    PIECE_FLOATS = 1 << 20,
    PIECE_LENGTH = 1024,    /* enough for BLAS to reach its speed, and short enough for F32 sums */
    MAX_GRAM_ORDER = 46340, /* LAPACK's indices have 32 bits */
    /* A sample is at least 1/16 of the blocks, 256 of them, and 32 matrix rows for each column. */
    MAX_SAMPLE_STRIDE = 16,
    MIN_SAMPLE_BLOCKS = 256,
    MIN_SAMPLE_ROWS_A_COLUMN = 32,
};

/* Cutting off one core. A piece of the unfolding is some whole blocks, or some digits of every block. */
typedef struct {
    qd_fitting fitting;
    qd_unfolding unfolding;
    qd_tt_shape rest;
    bool is_sampled, splits_blocks;
    uint64_t rank, order, n_in_piece, piece_floats;
    float *piece, *vectors, *folded;
    double *energies;
} step;

static step size_step(const qd_table *table, const qd_tt_shape *shape) {
    size_t last = shape->n_cores - 1;
    step s = {.unfolding = qd_unfold(table, shape), .rest = *shape, .rank = shape->r[last]};
    const qd_unfolding *u = &s.unfolding;
    uint64_t n_rows = u->n_blocks * u->n_outer, n_cols = qd_tt_product((uint64_t[]){u->p, u->q}, 2);
    s.splits_blocks = n_cols <= n_rows;
    s.order = qd_min(n_rows, n_cols);
    uint64_t length = s.splits_blocks ? u->n_outer : u->q;
    s.n_in_piece = qd_max(1, qd_min(PIECE_LENGTH, PIECE_FLOATS / s.order) / length);
    s.n_in_piece = qd_min(s.n_in_piece, s.splits_blocks ? u->n_blocks : u->p);
    s.piece_floats = s.n_in_piece * length * s.order;
    s.rest.n_cores = last;
    s.rest.q[last - 1] *= s.rank;
    s.rest.r[last] = 1;
    return s;
}

static uint64_t folded_floats(const step *s) {
    return s->splits_blocks ? 0 : s->rank * qd_max(s->n_in_piece * s->unfolding.q, s->order);
}

static uint64_t own_bytes(const step *s) {
    uint64_t n_floats =
        s->piece_floats + qd_unfolding_staged_floats(&s->unfolding) + s->rank * s->order + folded_floats(s);
    return n_floats * sizeof(float) + (s->rank + 1) * sizeof(double);
}

uint64_t qd_tt_sweep_bytes(const qd_tt_shape *shape) {
    if (shape->n_cores == 1) return 0;
    step s = size_step(NULL, shape);
    uint64_t rest_bytes = s.order > MAX_GRAM_ORDER ? UINT64_MAX : qd_tt_sweep_bytes(&s.rest);
    if (rest_bytes == UINT64_MAX) return UINT64_MAX;
    return own_bytes(&s) + qd_max(qd_gram_bytes(s.order, s.rank), rest_bytes);
}

double qd_tt_sweep_passes(const qd_tt_shape *shape) {
    if (shape->n_cores == 1) return 1;
    step s = size_step(NULL, shape);
    return 1 + (s.splits_blocks ? qd_tt_sweep_passes(&s.rest) : 1);
}

static qd_share piece_at(const step *s, qd_share all, uint64_t first) {
    return (qd_share){first, qd_min(first + s->n_in_piece, all.end)};
}

static qd_status sum_block_pieces(step *s, qd_gram *gram) {
    const qd_unfolding *u = &s->unfolding;
    uint64_t n_blocks = qd_ceil_div(u->table->extent.n_rows, u->p), block_floats = u->n_outer * s->order;
    uint64_t n_least =
        qd_max(MIN_SAMPLE_BLOCKS, qd_ceil_div(MIN_SAMPLE_ROWS_A_COLUMN * s->order, u->n_outer));
    uint64_t stride = s->is_sampled ? qd_max(1, qd_min(n_blocks / n_least, MAX_SAMPLE_STRIDE)) : 1;
    qd_share mine = qd_team_share(s->fitting.team, n_blocks / stride), digits = {0, u->p};
    for (uint64_t first = mine.first; first < mine.end; first += s->n_in_piece) {
        qd_share piece = piece_at(s, mine, first);
        if (stride == 1) QD_TRY(qd_unfolding_read(u, piece, digits, s->piece));
        for (uint64_t i = first; stride > 1 && i < piece.end; i++) {
            uint64_t block = i * stride + qd_scramble(i) % stride;
            QD_TRY(qd_unfolding_read(u, (qd_share){block, block + 1}, digits,
                                     s->piece + (i - first) * block_floats));
        }
        qd_gram_add(gram, s->piece, (piece.end - first) * u->n_outer, false);
    }
    return QD_OK;
}

/* The table that remains: a row for each block, which is its matrix rows times the core. */
static qd_status read_projected(const qd_table *table, uint64_t first_row, uint64_t n_rows, float *values) {
    const step *s = table->context;
    const qd_unfolding *u = &s->unfolding;
    qd_share blocks = {first_row, first_row + n_rows};
    for (uint64_t first = blocks.first; first < blocks.end; first += s->n_in_piece) {
        qd_share piece = piece_at(s, blocks, first);
        QD_TRY(qd_unfolding_read(u, piece, (qd_share){0, u->p}, s->piece));
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)((piece.end - first) * u->n_outer),
                    (int)s->rank, (int)s->order, 1, s->piece, (int)s->order, s->vectors, (int)s->order, 0,
                    values + (first - blocks.first) * table->extent.n_cols, (int)s->rank);
    }
    return QD_OK;
}

static qd_status cut_by_blocks(step *s, float *const cores[]) {
    const qd_unfolding *u = &s->unfolding;
    qd_gram gram;
    qd_status status = qd_gram_open(&gram, s->order);
    if (status == QD_OK) status = sum_block_pieces(s, &gram);
    status = qd_gram_solve(&gram, s->fitting.team, status, s->rank, s->vectors, s->energies);
    qd_gram_close(&gram);
    QD_TRY(status);
    qd_fold_into_core(s->vectors, s->rank, u->p, u->q, cores[s->rest.n_cores]);
    qd_table rest = {{qd_ceil_div(u->table->extent.n_rows, u->p), u->n_outer * s->rank}, read_projected, s};
    qd_fitting fitting = {s->fitting.team, &rest, s->fitting.memory_bytes - own_bytes(s)};
    return qd_tt_sweep(fitting, &s->rest, s->is_sampled, cores);
}

/* The first of this member's pieces, as far as memory is spare: the second pass need not read them again. */
typedef struct {
    float *floats;
    uint64_t n_pieces;
} kept_pieces;

static float *room_for_piece(const step *s, kept_pieces kept, uint64_t index) {
    return index < kept.n_pieces ? kept.floats + index * s->piece_floats : s->piece;
}

static qd_status sum_digit_pieces(step *s, qd_share mine, kept_pieces kept, qd_gram *gram) {
    const qd_unfolding *u = &s->unfolding;
    for (uint64_t first = mine.first, index = 0; first < mine.end; first += s->n_in_piece, index++) {
        qd_share digits = piece_at(s, mine, first);
        float *piece = room_for_piece(s, kept, index);
        QD_TRY(qd_unfolding_read(u, (qd_share){0, u->n_blocks}, digits, piece));
        qd_gram_add(gram, piece, (digits.end - first) * u->q, true);
    }
    return QD_OK;
}

/* Any weight that is not 0 gives the same train, so a direction that the table lacks gets a small one. */
static float singular_value(const step *s, uint64_t i) {
    return s->energies[0] > 0x1p-200 ? (float)sqrt(fmax(s->energies[i], 1e-10 * s->energies[0])) : 1;
}

static qd_status project_digit_pieces(step *s, qd_share mine, kept_pieces kept, float *core) {
    const qd_unfolding *u = &s->unfolding;
    for (uint64_t first = mine.first, index = 0; first < mine.end; first += s->n_in_piece, index++) {
        qd_share digits = piece_at(s, mine, first);
        float *piece = room_for_piece(s, kept, index);
        if (piece == s->piece) QD_TRY(qd_unfolding_read(u, (qd_share){0, u->n_blocks}, digits, piece));
        int n_cols = (int)((digits.end - first) * u->q);
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, (int)s->rank, n_cols, (int)s->order, 1,
                    s->vectors, (int)s->order, piece, n_cols, 0, s->folded, n_cols);
        for (uint64_t i = 0; i < s->rank; i++)
            cblas_sscal(n_cols, 1 / singular_value(s, i), s->folded + i * (uint64_t)n_cols, 1);
        qd_fold_into_core(s->folded, s->rank, digits.end - first, u->q, core + first * s->rank * u->q);
    }
    return QD_OK;
}

static qd_status read_from_memory(const qd_table *table, uint64_t first_row, uint64_t n_rows, float *values) {
    uint64_t n_cols = table->extent.n_cols;
    memcpy(values, (const float *)table->context + first_row * n_cols, n_rows * n_cols * sizeof *values);
    return QD_OK;
}

static qd_status cut_by_digits(step *s, float *const cores[]) {
    const qd_unfolding *u = &s->unfolding;
    const qd_team *team = s->fitting.team;
    float *core = cores[s->rest.n_cores];
    qd_share mine = qd_team_share(team, u->p);
    uint64_t spare_bytes = s->fitting.memory_bytes - own_bytes(s) - qd_gram_bytes(s->order, s->rank);
    kept_pieces kept = {.n_pieces = qd_min(spare_bytes / sizeof(float) / s->piece_floats,
                                           qd_ceil_div(mine.end - mine.first, s->n_in_piece))};
    kept.floats = malloc(kept.n_pieces * s->piece_floats * sizeof(float) + 1);
    qd_gram gram = {0};
    qd_status status = kept.floats ? qd_gram_open(&gram, s->order) : qd_fail_memory();
    if (status == QD_OK) status = sum_digit_pieces(s, mine, kept, &gram);
    status = qd_gram_solve(&gram, team, status, s->rank, s->vectors, s->energies);
    qd_gram_close(&gram);
    if (status == QD_OK)
        status = qd_team_merge(team, project_digit_pieces(s, mine, kept, core), core,
                               u->p * s->rank * u->q * sizeof *core);
    free(kept.floats);
    QD_TRY(status);

    for (uint64_t i = 0; i < s->rank; i++) {
        float weight = singular_value(s, i);
        for (uint64_t row = 0; row < s->order; row++)
            s->folded[row * s->rank + i] = weight * s->vectors[i * s->order + row];
    }
    qd_table rest = {{u->n_blocks, u->n_outer * s->rank}, read_from_memory, s->folded};
    qd_fitting fitting = {team, &rest, s->fitting.memory_bytes - own_bytes(s)};
    return qd_tt_sweep(fitting, &s->rest, false, cores);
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
    step s = size_step(fitting.table, shape);
    s.fitting = fitting;
    s.is_sampled = is_sampled;
    s.energies = calloc(1, own_bytes(&s));
    qd_status status = qd_team_agree(fitting.team, s.energies ? QD_OK : qd_fail_memory());
    if (status == QD_OK) {
        s.piece = (float *)(s.energies + s.rank + 1);
        s.vectors = s.piece + s.piece_floats;
        s.folded = s.vectors + s.rank * s.order;
        s.unfolding.staged = s.folded + folded_floats(&s);
        status = s.splits_blocks ? cut_by_blocks(&s, cores) : cut_by_digits(&s, cores);
    }
    free(s.energies);
    return status;
}
