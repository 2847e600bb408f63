/* A mixture of experts. Each in turn gathers its tokens, which stay apart by sequence, and adds its outputs
 * to theirs. So a token's sum has the same order in any batch, and an expert's weights are read once. */
#include "layer.h"

#include <math.h>
#include <string.h>

typedef struct {
    const qd_batch *batch;
    qd_rows input, weights, sums;
    const float *output_scales;
    uint64_t *starts; /* of one expert's rows */
} mixture;

static bool takes(const mixture *m, uint32_t expert, uint64_t token) {
    return qd_row(m->weights, token)[expert] != QD_NOT_CHOSEN;
}

static qd_status gather(const mixture *m, uint32_t expert, qd_rows *rows) {
    qd_rows input = m->input, like = {.starts = m->starts, .n_sequences = input.n_sequences};
    for (size_t s = 0; s < input.n_sequences; s++) {
        m->starts[s + 1] = m->starts[s];
        for (uint64_t i = input.starts[s]; i < input.starts[s + 1]; i++)
            m->starts[s + 1] += takes(m, expert, i);
    }
    QD_TRY(qd_new_rows(m->batch, like, input.n_cols, rows));
    for (uint64_t i = 0, n_taken = 0; i < qd_count_rows(input); i++) {
        if (!takes(m, expert, i)) continue;
        float *row = memcpy(qd_row(*rows, n_taken++), qd_row(input, i), input.n_cols * sizeof(float));
        if (qd_formula_of(m->batch)->experts.weighs_inputs)
            qd_scale_floats(row, input.n_cols, qd_row(m->weights, i)[expert]);
    }
    return QD_OK;
}

static void scatter(const mixture *m, uint32_t expert, qd_rows rows) {
    float scale = m->output_scales ? m->output_scales[expert] : 1;
    for (uint64_t i = 0, n_taken = 0; i < qd_count_rows(m->sums); i++) {
        if (!takes(m, expert, i)) continue;
        float weight = qd_formula_of(m->batch)->experts.weighs_inputs ? 1 : qd_row(m->weights, i)[expert];
        qd_add_floats(qd_row(m->sums, i), qd_row(rows, n_taken++), rows.n_cols, weight * scale);
    }
}

static qd_status run_expert(const mixture *m, uint32_t expert) {
    qd_mlp mlp = {
        .gate = QD_ROLE_EXPERT_GATE, .up = QD_ROLE_EXPERT_UP, .down = QD_ROLE_EXPERT_DOWN, .expert = expert};
    size_t mark = qd_mark_stack(m->batch);
    qd_rows rows;
    QD_TRY(gather(m, expert, &rows));
    QD_TRY(qd_observe(m->batch, (qd_input){.rows = rows, .roles = {mlp.gate, mlp.up}, .expert = expert}));
    QD_TRY(qd_run_mlp(m->batch, mlp, rows));
    scatter(m, expert, rows);
    qd_unwind_stack(m->batch, mark);
    return QD_OK;
}

static qd_status sum_routed(const qd_batch *batch, qd_rows input, qd_rows weights, qd_rows *sums) {
    mixture m = {.batch = batch, .input = input, .weights = weights};
    QD_TRY(qd_new_rows(batch, input, input.n_cols, &m.sums));
    qd_clear_rows(*sums = m.sums);
    QD_SCRATCH(batch, m.starts, input.n_sequences + 1);
    QD_TRY(qd_load_weight(batch, qd_formula_of(batch)->experts.output_scales, input, &m.output_scales));
    for (uint32_t expert = 0; expert < weights.n_cols; expert++)
        if (!batch->forced_experts || batch->forced_experts[expert]) QD_TRY(run_expert(&m, expert));
    return QD_OK;
}

/* Gives zeros if there is none. */
static qd_status run_shared(const qd_batch *batch, qd_rows rows) {
    qd_mlp mlp = {.gate = QD_ROLE_SHARED_GATE,
                  .up = QD_ROLE_SHARED_UP,
                  .down = QD_ROLE_SHARED_DOWN,
                  .expert = QD_NO_EXPERT};
    if (!qd_weight_of(batch, mlp.down)) {
        qd_clear_rows(rows);
        return QD_OK;
    }
    if (!qd_weight_of(batch, QD_ROLE_SHARED_ROUTER)) return qd_run_mlp(batch, mlp, rows);
    qd_rows gates;
    QD_TRY(qd_project(batch, QD_ROLE_SHARED_ROUTER, QD_NO_EXPERT, rows, &gates));
    QD_TRY(qd_run_mlp(batch, mlp, rows));
    for (uint64_t i = 0; i < qd_count_rows(rows); i++) {
        qd_sigmoid(qd_row(gates, i), 1);
        qd_scale_floats(qd_row(rows, i), rows.n_cols, *qd_row(gates, i));
    }
    return QD_OK;
}

static qd_status run_alone(const qd_batch *batch, qd_rows rows) {
    qd_rows weights, sums;
    QD_OBSERVE(batch, rows, QD_ROLE_ROUTER, QD_ROLE_SHARED_ROUTER, QD_ROLE_SHARED_GATE, QD_ROLE_SHARED_UP,
               QD_ROLE_EXPERT_GATE, QD_ROLE_EXPERT_UP);
    QD_TRY(qd_route(batch, rows, &weights));
    QD_TRY(sum_routed(batch, rows, weights, &sums));
    QD_TRY(run_shared(batch, rows));
    qd_add_rows(rows, sums, 1);
    return QD_OK;
}

/* The dense FFN, the router and the experts each have an input of their own. */
static qd_status run_beside_dense(const qd_batch *batch, qd_rows stream, qd_rows rows) {
    const qd_expert_formula *formula = &qd_formula_of(batch)->experts;
    QD_OBSERVE(batch, rows, QD_ROLE_GATE, QD_ROLE_UP);
    QD_TRY(qd_run_mlp(batch, QD_DENSE_MLP, rows));
    QD_TRY(qd_normalize_rows(batch, formula->dense_output_norm, rows));

    qd_rows input, weights, sums;
    QD_TRY(qd_clone_rows(batch, stream, &input));
    QD_TRY(qd_normalize_rows(batch, formula->router_norm, input));
    qd_scale_rows(input, 1 / sqrt((double)input.n_cols));
    QD_OBSERVE(batch, input, QD_ROLE_ROUTER);
    QD_TRY(qd_route(batch, input, &weights));

    qd_copy_rows(stream, input);
    QD_TRY(qd_normalize_rows(batch, formula->input_norm, input));
    QD_OBSERVE(batch, input, QD_ROLE_EXPERT_GATE, QD_ROLE_EXPERT_UP);
    QD_TRY(sum_routed(batch, input, weights, &sums));
    QD_TRY(qd_normalize_rows(batch, formula->output_norm, sums));
    qd_add_rows(rows, sums, 1);
    return QD_OK;
}

qd_status qd_run_mixture(const qd_batch *batch, qd_rows stream, qd_rows rows) {
    size_t mark = qd_mark_stack(batch);
    QD_TRY(qd_has(batch->settings, QD_IS_DENSE) ? run_beside_dense(batch, stream, rows)
                                                : run_alone(batch, rows));
    qd_unwind_stack(batch, mark);
    return QD_OK;
}
