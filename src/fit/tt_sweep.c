#include "tt_sweep.h"

#include "arithmetic.h"
#include "tt_cut.h"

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
        qd_fitting next = {fitting.team, &table, fitting.memory_bytes - qd_tt_cut_held_bytes(&cut)};
        status = qd_tt_sweep(next, &rest, is_sampled && cut.splits_blocks, cores);
    }
    qd_tt_cut_close(&cut);
    return status;
}
