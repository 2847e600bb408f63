/* Multi-head latent attention; see latent.h. It expands the latent vectors, as transformers does. llama.cpp
 * multiplies the queries by the keys' expansion instead, and applies that of the values to each head's
 * mixture of latent vectors. An observer is shown the inputs of both ways. */
#include "layer.h"

enum { KEYS_PART = 1, VALUES_PART };

static qd_status normalize_latent(const qd_batch *batch, unsigned role, qd_rows rows) {
    qd_norm norm = {
        .role = role, .width = rows.n_cols, .epsilon = qd_formula_of(batch)->attention.latent_epsilon};
    return qd_apply_norm(batch, norm, rows);
}

qd_status qd_make_latent_queries(const qd_batch *batch, qd_rows input, qd_rows choice, qd_rows *queries) {
    if (!qd_has(batch->settings, QD_QUERY_RANK))
        return qd_project(batch, QD_ROLE_Q, QD_NO_EXPERT, input, queries);
    const qd_indexer *indexer = &qd_formula_of(batch)->attention.indexer;
    qd_rows latent;
    QD_TRY(qd_new_rows(batch, input, qd_size_of(batch, QD_QUERIES), queries));
    size_t mark = qd_mark_stack(batch);
    QD_TRY(qd_project(batch, QD_ROLE_Q_DOWN, QD_NO_EXPERT, input, &latent));
    QD_TRY(normalize_latent(batch, QD_ROLE_LATENT_Q_NORM, latent));
    QD_OBSERVE(batch, latent, QD_ROLE_LATENT_Q, indexer->queries);
    QD_TRY(qd_project_rows(batch, QD_ROLE_LATENT_Q, QD_NO_EXPERT, 0, latent, *queries));
    if (qd_weight_of(batch, indexer->queries)) QD_TRY(qd_run_indexer(batch, input, latent, choice));
    qd_unwind_stack(batch, mark);
    return QD_OK;
}

static qd_status observe_part(const qd_batch *batch, uint32_t part, qd_rows rows) {
    return qd_observe(batch, (qd_input){.rows = rows,
                                        .roles = {QD_ROLE_LATENT_KV},
                                        .expert = QD_NO_EXPERT,
                                        .part = part,
                                        .n_sets = qd_size_of(batch, QD_N_HEADS)});
}

static qd_status observe_unturned(const qd_batch *batch, qd_heads queries) {
    uint64_t width = qd_size_of(batch, QD_UNTURNED);
    size_t mark = qd_mark_stack(batch);
    qd_rows unturned;
    QD_TRY(qd_new_rows(batch, queries.rows, queries.count * width, &unturned));
    for (uint64_t h = 0; h < queries.count; h++)
        qd_copy_rows(qd_columns(queries.rows, h * queries.stride, width),
                     qd_columns(unturned, h * width, width));
    QD_TRY(observe_part(batch, KEYS_PART, unturned));
    qd_unwind_stack(batch, mark);
    return QD_OK;
}

/* Sets the keys and values, which are new rows. */
static qd_status expand(const qd_batch *batch, qd_rows input, qd_attention *attention, qd_rows *latent) {
    uint64_t rank = qd_size_of(batch, QD_KV_RANK), n_unturned = qd_size_of(batch, QD_UNTURNED);
    const qd_rotary *rotary = &qd_formula_of(batch)->attention.rotary;
    qd_rows down, expanded;
    QD_TRY(qd_project(batch, QD_ROLE_KV_DOWN, QD_NO_EXPERT, input, &down));
    *latent = qd_columns(down, 0, rank);
    attention->shared_keys = qd_columns(down, rank, rotary->n_turned);
    QD_TRY(qd_turn(batch, rotary, rotary->n_turned, 1, attention->shared_keys));
    QD_TRY(normalize_latent(batch, QD_ROLE_LATENT_KV_NORM, *latent));
    QD_OBSERVE(batch, *latent, QD_ROLE_LATENT_KV);
    QD_TRY(qd_project(batch, QD_ROLE_LATENT_KV, QD_NO_EXPERT, *latent, &expanded));
    attention->keys = attention->values = qd_heads_of(expanded, n_unturned + attention->outputs.dim);
    attention->keys.dim = n_unturned;
    attention->values.dim = attention->outputs.dim;
    attention->values.rows = qd_columns(expanded, n_unturned, expanded.n_cols - n_unturned);
    return QD_OK;
}

static qd_status attend(const qd_batch *batch, qd_rows input, qd_attention attention) {
    qd_rows latent, mixed_latent;
    if (batch->observer.observe) QD_TRY(observe_unturned(batch, attention.queries));
    QD_TRY(expand(batch, input, &attention, &latent));
    if (!batch->observer.observe) return qd_attend(batch, &attention);
    QD_TRY(qd_new_rows(batch, input, attention.queries.count * latent.n_cols, &mixed_latent));
    attention.more_values = qd_heads_of(latent, latent.n_cols);
    attention.more_outputs = qd_heads_of(mixed_latent, latent.n_cols);
    QD_TRY(qd_attend(batch, &attention));
    return observe_part(batch, VALUES_PART, mixed_latent);
}

qd_status qd_run_latent_attention(const qd_batch *batch, qd_rows rows, qd_rows handover) {
    const qd_attention_formula *formula = &qd_formula_of(batch)->attention;
    uint64_t head_dim = qd_size_of(batch, QD_HEAD_DIM);
    size_t mark = qd_mark_stack(batch);
    qd_rows mixed, queries, choice = handover.n_cols ? handover : (qd_rows){0};
    QD_TRY(qd_new_rows(batch, rows, qd_size_of(batch, QD_ALL_VALUES), &mixed));
    size_t inner_mark = qd_mark_stack(batch);
    if (formula->indexer.n_chosen && !handover.n_cols)
        QD_TRY(qd_new_rows(batch, rows, formula->indexer.n_chosen, &choice));
    QD_TRY(qd_make_latent_queries(batch, rows, choice, &queries));
    QD_TRY(qd_turn(batch, &formula->rotary, head_dim, 1, queries));
    QD_TRY(attend(batch, rows,
                  (qd_attention){.queries = qd_heads_of(queries, head_dim),
                                 .outputs = qd_heads_of(mixed, qd_size_of(batch, QD_VALUE_DIM)),
                                 .choice = choice}));
    qd_unwind_stack(batch, inner_mark);
    QD_TRY(qd_project_attention_output(batch, mixed, rows));
    qd_unwind_stack(batch, mark);
    return QD_OK;
}
