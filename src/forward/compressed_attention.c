/* DeepSeek V4's attention. All heads share one key, which is also the value, so what they give is turned back
 * by the query's position. Beside a window of tokens, a layer may see compressed runs of earlier ones. */
#include "layer.h"

/* Writes over the queries. */
static qd_status attend(const qd_batch *batch, qd_rows input, qd_rows queries, qd_rows choice) {
    const qd_attention_formula *formula = &qd_formula_of(batch)->attention;
    uint64_t head_dim = qd_size_of(batch, QD_HEAD_DIM), ratio = formula->compressor.ratio;
    size_t mark = qd_mark_stack(batch);
    qd_rows keys;
    qd_attention attention = {.queries = qd_heads_of(queries, head_dim), .choice = choice};
    QD_TRY(qd_project(batch, QD_ROLE_KV_DOWN, QD_NO_EXPERT, input, &keys));
    QD_TRY(qd_normalize_rows(batch, QD_ROLE_LATENT_KV_NORM, keys));
    QD_TRY(qd_turn(batch, &formula->rotary, head_dim, 1, keys));
    if (ratio) {
        QD_TRY(qd_compress(batch, &formula->compressor, input, &attention.compressed));
        QD_TRY(qd_turn(batch, &formula->rotary, head_dim, (int)ratio, attention.compressed));
    }
    attention.keys = attention.values = qd_heads_of(keys, head_dim);
    attention.outputs = attention.queries;
    QD_TRY(qd_attend(batch, &attention));
    qd_unwind_stack(batch, mark);
    return qd_turn(batch, &formula->rotary, head_dim, -1, queries);
}

/* Each group of heads has its own rows of the weight. */
static qd_status project_groups(const qd_batch *batch, qd_rows mixed, qd_rows *output) {
    unsigned role = qd_formula_of(batch)->attention.grouped_output;
    const qd_operand *weight = qd_weight_of(batch, role);
    uint64_t n_inputs = weight->view.n_cols, n_groups = mixed.n_cols / n_inputs;
    uint64_t n_outputs = weight->view.n_rows / n_groups;
    QD_TRY(qd_observe(
        batch, (qd_input){.rows = mixed, .roles = {role}, .expert = QD_NO_EXPERT, .n_sets = n_groups}));
    QD_TRY(qd_new_rows(batch, mixed, weight->view.n_rows, output));
    for (uint64_t g = 0; g < n_groups; g++)
        QD_TRY(qd_multiply_rows(batch, weight, g * n_outputs, qd_columns(mixed, g * n_inputs, n_inputs),
                                qd_columns(*output, g * n_outputs, n_outputs)));
    return QD_OK;
}

qd_status qd_run_compressed_attention(const qd_batch *batch, qd_rows rows) {
    const qd_attention_formula *formula = &qd_formula_of(batch)->attention;
    uint64_t head_dim = qd_size_of(batch, QD_HEAD_DIM);
    size_t mark = qd_mark_stack(batch);
    qd_rows choice = {0}, queries, grouped;
    if (formula->indexer.n_chosen) QD_TRY(qd_new_rows(batch, rows, formula->indexer.n_chosen, &choice));
    QD_TRY(qd_make_latent_queries(batch, rows, choice, &queries));
    QD_TRY(qd_normalize_plainly(batch, head_dim, queries));
    QD_TRY(qd_turn(batch, &formula->rotary, head_dim, 1, queries));
    QD_TRY(attend(batch, rows, queries, choice));
    QD_TRY(project_groups(batch, queries, &grouped));
    QD_TRY(qd_project_attention_output(batch, grouped, rows));
    qd_unwind_stack(batch, mark);
    return QD_OK;
}
