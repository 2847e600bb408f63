/* The usual attention, in which groups of queries' heads share a head of keys and values. */
#include "layer.h"

/* From a weight of its own, or from its rows of the joint one. */
static qd_status project(const qd_batch *batch, unsigned role, uint64_t first_joint_row, qd_rows input,
                         qd_rows output) {
    if (qd_weight_of(batch, QD_ROLE_QKV))
        return qd_project_rows(batch, QD_ROLE_QKV, QD_NO_EXPERT, first_joint_row, input, output);
    return qd_project_rows(batch, role, QD_NO_EXPERT, 0, input, output);
}

static void clip(const qd_batch *batch, qd_rows rows) {
    float limit = (float)qd_formula_of(batch)->attention.clip;
    for (uint64_t i = 0; limit != 0 && i < qd_count_rows(rows); i++)
        qd_clamp_floats(qd_row(rows, i), rows.n_cols, -limit, limit);
}

/* For queries and keys. */
static qd_status finish_heads(const qd_batch *batch, unsigned norm, qd_rows rows) {
    const qd_attention_formula *formula = &qd_formula_of(batch)->attention;
    uint64_t head_dim = qd_size_of(batch, QD_HEAD_DIM);
    QD_TRY(qd_normalize_rows(batch, norm, rows));
    clip(batch, rows);
    QD_TRY(qd_turn(batch, &formula->rotary, head_dim, 1, rows));
    return formula->norms_turned ? qd_normalize_plainly(batch, head_dim, rows) : QD_OK;
}

static qd_status make_keys_and_values(const qd_batch *batch, qd_rows input, qd_rows keys, qd_rows values) {
    uint64_t n_queries = qd_size_of(batch, QD_QUERIES);
    QD_TRY(project(batch, QD_ROLE_K, n_queries, input, keys));
    if (qd_weight_of(batch, QD_ROLE_V) || qd_weight_of(batch, QD_ROLE_QKV))
        QD_TRY(project(batch, QD_ROLE_V, n_queries + keys.n_cols, input, values));
    else
        qd_copy_rows(keys, values);
    clip(batch, values);
    if (qd_formula_of(batch)->attention.norms_values)
        QD_TRY(qd_normalize_plainly(batch, qd_size_of(batch, QD_HEAD_DIM), values));
    return finish_heads(batch, QD_ROLE_K_NORM, keys);
}

/* Writes over the queries. */
static qd_status attend(const qd_batch *batch, qd_rows input, qd_rows queries, qd_rows handover) {
    size_t mark = qd_mark_stack(batch);
    uint64_t n_keys = qd_size_of(batch, QD_KEYS), head_dim = qd_size_of(batch, QD_HEAD_DIM);
    qd_rows both = handover;
    if (handover.n_cols == 0) QD_TRY(qd_new_rows(batch, input, 2 * n_keys, &both));
    qd_rows keys = qd_columns(both, 0, n_keys), values = qd_columns(both, n_keys, n_keys);
    if (!qd_formula_of(batch)->handover.is_read) QD_TRY(make_keys_and_values(batch, input, keys, values));
    QD_TRY(qd_attend(batch, &(qd_attention){.queries = qd_heads_of(queries, head_dim),
                                            .keys = qd_heads_of(keys, head_dim),
                                            .values = qd_heads_of(values, head_dim),
                                            .outputs = qd_heads_of(queries, head_dim)}));
    qd_unwind_stack(batch, mark);
    return QD_OK;
}

qd_status qd_run_grouped_attention(const qd_batch *batch, qd_rows rows, qd_rows handover) {
    size_t mark = qd_mark_stack(batch);
    qd_rows queries;
    QD_TRY(qd_new_rows(batch, rows, qd_size_of(batch, QD_QUERIES), &queries));
    QD_TRY(project(batch, QD_ROLE_Q, 0, rows, queries));
    QD_TRY(finish_heads(batch, QD_ROLE_Q_NORM, queries));
    QD_TRY(attend(batch, rows, queries, handover));
    QD_TRY(qd_project_attention_output(batch, queries, rows));
    qd_unwind_stack(batch, mark);
    return QD_OK;
}
