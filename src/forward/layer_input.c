/* Gemma 4's per-layer inputs. A token has a short vector for each layer: the sum of its part of a row in a
 * second table, and of a projection of its embedding. The layer ends by gating that into the residual stream.
 * Each layer makes its own from the ids, since those of all layers would make the state several times as
 * wide. */
#include "layer.h"

#include <math.h>

static qd_status project_embeddings(const qd_batch *batch, qd_rows inputs) {
    const qd_formula *formula = qd_formula_of(batch);
    size_t mark = qd_mark_stack(batch);
    qd_rows embeddings;
    QD_TRY(qd_new_rows(batch, inputs, qd_size_of(batch, QD_HIDDEN), &embeddings));
    QD_TRY(qd_look_up(batch, qd_weight_of(batch, QD_ROLE_EMBEDDING), batch->ids, embeddings));
    QD_TRY(qd_project_rows(batch, formula->layer_input.projection, QD_NO_EXPERT, batch->layer * inputs.n_cols,
                           embeddings, inputs));
    qd_scale_rows(inputs, formula->embedding_scale / sqrt((double)embeddings.n_cols));
    qd_unwind_stack(batch, mark);
    return qd_normalize_rows(batch, formula->layer_input.norm, inputs);
}

static qd_status make_inputs(const qd_batch *batch, qd_rows inputs) {
    const qd_operand *table = qd_weight_of(batch, qd_formula_of(batch)->layer_input.table);
    qd_rows whole = {.starts = (const uint64_t[]){0, 1}, .n_sequences = 1};
    QD_TRY(project_embeddings(batch, inputs));
    QD_SCRATCH(batch, whole.values, table->view.n_cols);
    for (uint64_t i = 0; i < qd_count_rows(inputs); i++) {
        QD_TRY(qd_look_up(batch, table, batch->ids + i, whole));
        qd_add_floats(qd_row(inputs, i), whole.values + batch->layer * inputs.n_cols, inputs.n_cols,
                      sqrtf((float)inputs.n_cols));
    }
    qd_scale_rows(inputs, M_SQRT1_2);
    return QD_OK;
}

qd_status qd_add_layer_input(const qd_batch *batch, qd_rows stream) {
    const qd_formula *formula = qd_formula_of(batch);
    size_t mark = qd_mark_stack(batch);
    qd_rows gates, inputs, output;
    QD_OBSERVE(batch, stream, formula->layer_input.gate);
    QD_TRY(qd_project(batch, formula->layer_input.gate, QD_NO_EXPERT, stream, &gates));
    QD_TRY(qd_new_rows(batch, stream, gates.n_cols, &inputs));
    QD_TRY(make_inputs(batch, inputs));
    for (uint64_t i = 0; i < qd_count_rows(stream); i++) {
        qd_activate(qd_row(gates, i), gates.n_cols, formula->activation);
        qd_multiply_floats(qd_row(gates, i), qd_row(inputs, i), gates.n_cols);
    }
    QD_OBSERVE(batch, gates, formula->layer_input.output);
    QD_TRY(qd_project(batch, formula->layer_input.output, QD_NO_EXPERT, gates, &output));
    QD_TRY(qd_normalize_rows(batch, formula->layer_input.output_norm, output));
    qd_add_rows(stream, output, 1);
    qd_unwind_stack(batch, mark);
    return QD_OK;
}
