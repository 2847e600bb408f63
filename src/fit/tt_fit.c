/* Without `reorder`, a fit is one sweep of the TT-SVD. With it, the rows are first clustered, and then
 * sweeps alternate with reassignments: with the cores fixed, rows move to the slots whose fitted values
 * suit them better. A row moves only within a run of slots, so that each member can work on runs of its
 * own. The runs shift by half their length in every other round. */
#include "tt_fit.h"

#include "arena.h"
#include "arithmetic.h"
#include "rows.h"
#include "tt_cluster.h"
#include "tt_store.h"
#include "tt_svd.h"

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
    return (qd_tt_layout){.shape = *shape, .view = view, .core_dtype = QD_F32};
}

/* The most that reassign allocates. */
static uint64_t reassign_bytes(const qd_tt_layout *layout) {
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
            if (gain > best_gain) {
                best_gain = gain;
                best = b;
            }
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
    qd_tt_decode_rows(r->state, (qd_row_list){.ids = NULL, .first = first, .n_rows = n}, r->fitted,
                      r->scratch);
    qd_normalize(r->wanted, n * n_cols);
    qd_normalize(r->fitted, n * n_cols);
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)n, (int)n, (int)n_cols, 1, r->wanted,
                (int)n_cols, r->fitted, (int)n_cols, 0, r->scores, (int)n);
    uint32_t held[MAX_RUN_SLOTS], before[MAX_RUN_SLOTS];
    for (uint32_t i = 0; i < n; i++) {
        held[i] = i;
        before[i] = rows[first + i];
    }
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

/* Collective. `cores` are in F32, and `rows` has the row of each slot. Rows move within runs of slots, whose
 * boundaries depend on `round`. The error with these cores does not rise. */
static qd_status reassign(qd_fitting fitting, const qd_tt_shape *shape, float *const cores[], int round,
                          uint32_t *rows) {
    qd_extent view = fitting.table->extent;
    qd_tt_layout layout = in_slot_order(shape, view);
    uint64_t n_bytes = reassign_bytes(&layout);
    char *memory = aligned_alloc(DECODER_ALIGNMENT, n_bytes);
    qd_status status = memory ? QD_OK : qd_fail_memory();
    if (memory) {
        memset(memory, 0, n_bytes);
        char *scratch = memory + qd_round_up(qd_tt_state_bytes(&layout), DECODER_ALIGNMENT);
        reassignment r = {.table = fitting.table, .state = memory, .scratch = scratch};
        r.wanted = (float *)(scratch + qd_round_up(qd_tt_scratch_bytes(&layout), DECODER_ALIGNMENT));
        r.fitted = r.wanted + run_slots(view) * view.n_cols;
        r.scores = r.fitted + run_slots(view) * view.n_cols;
        status = qd_tt_prepare(&layout, (const void *const *)cores, r.state);
        if (status == QD_OK) status = reassign_share(&r, fitting.team, round, rows);
    }
    free(memory);
    return qd_team_merge(fitting.team, status, rows, view.n_rows * sizeof *rows);
}

enum { CLUSTER_ROUNDS = 20, REASSIGN_ROUNDS = 2 };

/* F32 cores are made in their parts. */
static uint64_t spare_core_floats(const qd_tt_layout *layout) {
    uint64_t n_floats = 0;
    for (size_t k = 0; layout->core_dtype != QD_F32 && k < layout->shape.n_cores; k++)
        n_floats += qd_tt_core_elements(&layout->shape, k);
    return n_floats;
}

qd_fit_needs qd_tt_fit_needs(const qd_tt_layout *layout) {
    qd_fit_needs sweep = {.memory_bytes = qd_tt_sweep_bytes(&layout->shape),
                          .n_passes = qd_tt_sweep_passes(&layout->shape)};
    if (sweep.memory_bytes == UINT64_MAX) return sweep;
    uint64_t spare_bytes = spare_core_floats(layout) * sizeof(float);
    if (!layout->is_reordered)
        return (qd_fit_needs){.memory_bytes = spare_bytes + sweep.memory_bytes, .n_passes = sweep.n_passes};
    uint64_t refining_bytes = spare_bytes + qd_max(sweep.memory_bytes, reassign_bytes(layout));
    return (qd_fit_needs){.memory_bytes = layout->view.n_rows * sizeof(uint32_t) +
                                          qd_max(qd_tt_cluster_bytes(layout->view), refining_bytes),
                          .n_passes = qd_tt_cluster_passes(layout->view) + sweep.n_passes +
                                      REASSIGN_ROUNDS * (1 + sweep.n_passes),
                          .reads_at_random = true};
}

static qd_status sweep_and_reassign(qd_fitting fitting, const qd_tt_request *request, float *const cores[],
                                    uint32_t *rows) {
    const qd_tt_shape *shape = &request->layout.shape;
    qd_table ordered = qd_table_of_picked(&(qd_picked_rows){.source = fitting.table, .rows = rows},
                                          fitting.table->extent.n_rows);
    for (int round = 0;; round++) {
        QD_TRY(qd_tt_sweep((qd_fitting){fitting.team, &ordered, fitting.memory_bytes}, shape,
                           request->is_sampled, cores));
        if (round == REASSIGN_ROUNDS) return QD_OK;
        QD_TRY(reassign(fitting, shape, cores, round, rows));
        for (size_t k = 0; k < shape->n_cores; k++)
            memset(cores[k], 0, qd_tt_core_elements(shape, k) * sizeof(float));
    }
}

/* `rows` is the row of each slot, or NULL. */
static qd_status fit_cores(qd_fitting fitting, const qd_tt_request *request, uint32_t *rows,
                           void *const parts[]) {
    const qd_tt_layout *layout = &request->layout;
    uint64_t n_spare = spare_core_floats(layout);
    float *spare = calloc(n_spare + 1, sizeof *spare), *cores[QD_TT_MAX_CORES];
    qd_status status = qd_team_agree(fitting.team, spare ? QD_OK : qd_fail_memory());
    for (size_t k = 0, at = 0; status == QD_OK && k < layout->shape.n_cores; k++) {
        cores[k] = n_spare ? spare + at : parts[k];
        at += qd_tt_core_elements(&layout->shape, k);
    }
    fitting.memory_bytes -= n_spare * sizeof *spare;
    if (status == QD_OK)
        status = rows ? sweep_and_reassign(fitting, request, cores, rows)
                      : qd_tt_sweep(fitting, &layout->shape, request->is_sampled, cores);
    if (status == QD_OK) status = qd_team_agree(fitting.team, qd_tt_store_cores(layout, cores, parts));
    free(spare);
    return status;
}

qd_status qd_tt_fit(qd_fitting fitting, const qd_tt_request *request, void *const parts[]) {
    const qd_tt_layout *layout = &request->layout;
    if (!layout->is_reordered) return fit_cores(fitting, request, NULL, parts);
    uint32_t *rows = calloc(layout->view.n_rows, sizeof *rows);
    fitting.memory_bytes -= layout->view.n_rows * sizeof *rows;
    qd_status status = qd_team_agree(fitting.team, rows ? QD_OK : qd_fail_memory());
    if (status == QD_OK) status = qd_tt_cluster(fitting, &layout->shape, CLUSTER_ROUNDS, rows);
    if (status == QD_OK) status = fit_cores(fitting, request, rows, parts);
    if (status == QD_OK) qd_tt_store_order(layout, rows, parts);
    free(rows);
    return status;
}
