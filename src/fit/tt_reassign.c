#include "tt_reassign.h"

#include "arena.h"
#include "arithmetic.h"
#include "rows.h"

#include <cblas.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_RUN_SLOTS = 256, RUN_FLOATS = 1 << 19, MAX_SWEEPS = 4, DECODER_ALIGNMENT = 64 };

typedef struct {
    const qd_table *table;
    void *state, *scratch;
    float *wanted, *fitted;
    float *scores; /* [row][slot]: their product. The sum of squares is the same in any order. */
} reassignment;

static uint64_t run_slots(qd_extent view) {
    return qd_max(2, qd_min(MAX_RUN_SLOTS, RUN_FLOATS / view.n_cols));
}

static qd_tt_layout in_slot_order(const qd_tt_shape *shape, qd_extent view) {
    return (qd_tt_layout){*shape, view, QD_F32};
}

uint64_t qd_tt_reassign_bytes(const qd_tt_layout *layout) {
    qd_tt_layout plain = in_slot_order(&layout->shape, layout->view);
    uint64_t n = run_slots(layout->view);
    return qd_round_up(qd_tt_state_bytes(&plain), DECODER_ALIGNMENT) +
           qd_round_up(qd_tt_scratch_bytes(&plain), DECODER_ALIGNMENT) +
           qd_round_up(n * (2 * layout->view.n_cols + n) * sizeof(float), DECODER_ALIGNMENT);
}

/* `held` is the row in each slot. Returns whether anything moved. */
static bool exchange_pairs(const float *scores, uint64_t n, uint32_t *held) {
    bool has_changed = false;
    for (uint64_t a = 0; a < n; a++) {
        uint64_t best = a;
        float best_gain = 0;
        const float *own = scores + held[a] * n;
        for (uint64_t b = 0; b < n; b++) {
            const float *other = scores + held[b] * n;
            float gain = (own[b] - own[a]) + (other[a] - other[b]);
            if (gain > best_gain) best_gain = gain, best = b;
        }
        uint32_t moved = held[a];
        held[a] = held[best];
        held[best] = moved;
        has_changed |= best != a;
    }
    return has_changed;
}

static qd_status reassign_run(const reassignment *r, uint64_t first, uint64_t n, uint32_t *rows) {
    uint64_t n_cols = r->table->extent.n_cols;
    QD_TRY(qd_read_picked((qd_picked_rows){r->table, rows + first}, n, r->wanted));
    qd_tt_decode_rows(r->state, (qd_row_list){NULL, first, n}, r->fitted, r->scratch);
    qd_normalize(r->wanted, n * n_cols);
    qd_normalize(r->fitted, n * n_cols);
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)n, (int)n, (int)n_cols, 1, r->wanted,
                (int)n_cols, r->fitted, (int)n_cols, 0, r->scores, (int)n);
    uint32_t held[MAX_RUN_SLOTS], before[MAX_RUN_SLOTS];
    for (uint32_t i = 0; i < n; i++) held[i] = i, before[i] = rows[first + i];
    for (int sweep = 0; sweep < MAX_SWEEPS && exchange_pairs(r->scores, n, held);) sweep++;
    for (uint64_t i = 0; i < n; i++) rows[first + i] = before[held[i]];
    return QD_OK;
}

static qd_status reassign_share(const reassignment *r, const qd_team *team, int round, uint32_t *rows) {
    uint64_t n_rows = r->table->extent.n_rows, length = run_slots(r->table->extent);
    uint64_t shift = round % 2 ? length / 2 : 0, n_runs = qd_ceil_div(n_rows + shift, length);
    qd_share mine = qd_team_share(team, n_runs);
    for (uint64_t run = 0; run < n_runs; run++) {
        uint64_t first = run ? run * length - shift : 0,
                 n = qd_min((run + 1) * length - shift, n_rows) - first;
        if (mine.first <= run && run < mine.end) {
            QD_TRY(reassign_run(r, first, n, rows));
        } else {
            memset(rows + first, 0, n * sizeof *rows);
        }
    }
    return QD_OK;
}

qd_status qd_tt_reassign(qd_fitting fitting, const qd_tt_shape *shape, float *const cores[], int round,
                         uint32_t *rows) {
    qd_extent view = fitting.table->extent;
    qd_tt_layout layout = in_slot_order(shape, view);
    uint64_t n_bytes = qd_tt_reassign_bytes(&layout);
    char *memory = aligned_alloc(DECODER_ALIGNMENT, n_bytes);
    qd_status status = memory ? QD_OK : qd_fail_memory();
    if (memory) {
        memset(memory, 0, n_bytes);
        char *scratch = memory + qd_round_up(qd_tt_state_bytes(&layout), DECODER_ALIGNMENT);
        reassignment r = {fitting.table, memory, scratch};
        r.wanted = (float *)(scratch + qd_round_up(qd_tt_scratch_bytes(&layout), DECODER_ALIGNMENT));
        r.fitted = r.wanted + run_slots(view) * view.n_cols;
        r.scores = r.fitted + run_slots(view) * view.n_cols;
        status = qd_tt_prepare(&layout, (const void *const *)cores, r.state);
        if (status == QD_OK) status = reassign_share(&r, fitting.team, round, rows);
    }
    free(memory);
    return qd_team_merge(fitting.team, status, rows, view.n_rows * sizeof *rows);
}
