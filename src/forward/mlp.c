/* An MLP, gated or plain: a dense layer's, or an expert. */
#include "layer.h"

#include <math.h>

static void activate(const qd_formula *formula, qd_rows rows) {
    for (uint64_t i = 0; i < qd_count_rows(rows); i++) {
        if (formula->clamp != 0)
            qd_clamp_floats(qd_row(rows, i), rows.n_cols, -INFINITY, (float)formula->clamp);
        qd_activate(qd_row(rows, i), rows.n_cols, formula->activation);
    }
}

static void multiply_gates(const qd_formula *formula, qd_rows gates, qd_rows ups) {
    float limit = (float)formula->clamp, offset = (float)formula->up_offset;
    for (uint64_t i = 0; i < qd_count_rows(gates); i++) {
        float *gate = qd_row(gates, i), *up = qd_row(ups, i);
        if (limit != 0) qd_clamp_floats(up, ups.n_cols, -limit, limit);
        for (uint64_t j = 0; j < ups.n_cols; j++) gate[j] *= up[j] + offset;
    }
}

/* A panel at a time, so that only the gates take the MLP's whole width. */
static qd_status multiply_by_up(const qd_batch *batch, qd_mlp mlp, qd_rows input, qd_rows gates) {
    const qd_operand *up = qd_operand_of(batch, mlp.up, QD_PARAMETER_WEIGHT, mlp.expert);
    uint64_t first_row = up->view.n_rows - gates.n_cols;
    size_t mark = qd_mark_stack(batch);
    qd_rows room;
    QD_TRY(qd_new_rows(batch, input, qd_min(qd_panel_rows(up), gates.n_cols), &room));
    for (uint64_t done = 0; done < gates.n_cols; done += room.n_cols) {
        qd_rows ups = qd_columns(room, 0, qd_min(room.n_cols, gates.n_cols - done));
        QD_TRY(qd_project_rows(batch, mlp.up, mlp.expert, first_row + done, input, ups));
        multiply_gates(qd_formula_of(batch), qd_columns(gates, done, ups.n_cols), ups);
    }
    qd_unwind_stack(batch, mark);
    return QD_OK;
}

qd_status qd_run_mlp(const qd_batch *batch, qd_mlp mlp, qd_rows rows) {
    uint64_t width = qd_operand_of(batch, mlp.down, QD_PARAMETER_WEIGHT, mlp.expert)->view.n_cols;
    bool has_own_gate = qd_operand_of(batch, mlp.gate, QD_PARAMETER_WEIGHT, mlp.expert) != NULL;
    bool has_joint_gate = qd_operand_of(batch, mlp.up, QD_PARAMETER_WEIGHT, mlp.expert)->view.n_rows > width;
    size_t mark = qd_mark_stack(batch);
    qd_rows hidden;
    QD_TRY(qd_new_rows(batch, rows, width, &hidden));
    QD_TRY(qd_project_rows(batch, has_own_gate ? mlp.gate : mlp.up, mlp.expert, 0, rows, hidden));
    activate(qd_formula_of(batch), hidden);
    if (has_own_gate || has_joint_gate) QD_TRY(multiply_by_up(batch, mlp, rows, hidden));
    QD_TRY(qd_observe(batch, (qd_input){.rows = hidden, .roles = {mlp.down}, .expert = mlp.expert}));
    QD_TRY(qd_project_rows(batch, mlp.down, mlp.expert, 0, hidden, rows));
    qd_unwind_stack(batch, mark);
    return QD_OK;
}
