#include "tt_fit.h"

#include "arena.h"
#include "arithmetic.h"
#include "tt_cluster.h"
#include "tt_reassign.h"
#include "tt_store.h"
#include "tt_sweep.h"

#include <stdlib.h>
#include <string.h>

enum { CLUSTER_ROUNDS = 20, REASSIGN_ROUNDS = 2 };

/* F32 cores are made in their parts. */
static uint64_t spare_core_floats(const qd_tt_layout *layout) {
    uint64_t n_floats = 0;
    for (size_t k = 0; layout->core_dtype != QD_F32 && k < layout->shape.n_cores; k++)
        n_floats += qd_tt_core_elements(&layout->shape, k);
    return n_floats;
}

qd_fit_needs qd_tt_fit_needs(const qd_tt_layout *layout) {
    qd_fit_needs sweep = {qd_tt_sweep_bytes(&layout->shape), qd_tt_sweep_passes(&layout->shape)};
    if (sweep.memory_bytes == UINT64_MAX) return sweep;
    uint64_t spare_bytes = spare_core_floats(layout) * sizeof(float);
    if (!layout->is_reordered) return (qd_fit_needs){spare_bytes + sweep.memory_bytes, sweep.n_passes};
    uint64_t refining_bytes = spare_bytes + qd_max(sweep.memory_bytes, qd_tt_reassign_bytes(layout));
    return (qd_fit_needs){
        layout->view.n_rows * sizeof(uint32_t) + qd_max(qd_tt_cluster_bytes(layout->view), refining_bytes),
        qd_tt_cluster_passes(layout->view) + sweep.n_passes + REASSIGN_ROUNDS * (1 + sweep.n_passes), true};
}

static qd_status sweep_and_reassign(qd_fitting fitting, const qd_tt_request *request, float *const cores[],
                                    uint32_t *rows) {
    const qd_tt_shape *shape = &request->layout.shape;
    qd_table ordered =
        qd_table_of_picked(&(qd_picked_rows){fitting.table, rows}, fitting.table->extent.n_rows);
    for (int round = 0;; round++) {
        QD_TRY(qd_tt_sweep((qd_fitting){fitting.team, &ordered, fitting.memory_bytes}, shape,
                           request->is_sampled, cores));
        if (round == REASSIGN_ROUNDS) return QD_OK;
        QD_TRY(qd_tt_reassign(fitting, shape, cores, round, rows));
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
