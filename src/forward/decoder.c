/* A layer is two blocks, attention and the FFN. Each takes a norm of the residual stream, and adds its output
 * to that. The layer's formula and the weights that it has say all the rest. */
#include "decoder.h"

#include "layer.h"

#include <inttypes.h>

qd_status qd_check_decoder(const qd_network *network, uint64_t context) {
    if (network->refusal) return qd_fail("config.json: %s", network->refusal);
    uint64_t limit = qd_count_of(qd_network_settings(network), QD_CONTEXT);
    if (context <= limit) return QD_OK;
    return qd_fail("sequences of %" PRIu64 " tokens are longer than its %s of %" PRIu64 "; use shorter ones",
                   context, network->formulas->positions ? "table of positions" : "context", limit);
}

uint64_t qd_state_width(const qd_network *network) {
    return network->formulas[network->n_layers].state_width;
}

static qd_rows first_stream(const qd_batch *batch, qd_rows state) {
    return qd_columns(state, 0, qd_size_of(batch, QD_HIDDEN));
}

static qd_status add_positions(const qd_batch *batch, const qd_operand *table, qd_rows stream) {
    size_t mark = qd_mark_stack(batch);
    uint32_t *positions;
    qd_rows rows;
    QD_SCRATCH(batch, positions, qd_count_rows(stream));
    for (size_t s = 0; s < stream.n_sequences; s++)
        for (uint32_t i = 0; i < qd_length_of(stream, s); i++) positions[stream.starts[s] + i] = i;
    QD_TRY(qd_new_rows(batch, stream, stream.n_cols, &rows));
    QD_TRY(qd_look_up(batch, table, positions, rows));
    qd_add_rows(stream, rows, 1);
    qd_unwind_stack(batch, mark);
    return QD_OK;
}

qd_status qd_start_state(const qd_batch *batch, qd_rows state) {
    const qd_formula *formula = qd_formula_of(batch);
    qd_rows stream = first_stream(batch, state);
    qd_clear_rows(qd_columns(state, stream.n_cols, formula->state_width - stream.n_cols));
    QD_TRY(qd_look_up(batch, qd_weight_of(batch, QD_ROLE_EMBEDDING), batch->ids, stream));
    qd_scale_rows(stream, formula->embedding_scale);
    for (uint64_t i = 1; i < formula->streams.count; i++)
        qd_copy_rows(stream, qd_columns(state, i * stream.n_cols, stream.n_cols));
    return formula->positions ? add_positions(batch, qd_weight_of(batch, formula->positions), stream) : QD_OK;
}

typedef struct {
    qd_rows rows;  /* its input, and then its output */
    qd_rows mixes; /* with hyper-connections */
} block;

static qd_status open_block(const qd_batch *batch, qd_mixer mixer, unsigned norm, qd_rows state, block *b) {
    if (qd_formula_of(batch)->streams.count)
        QD_TRY(qd_read_streams(batch, mixer, state, &b->rows, &b->mixes));
    else
        QD_TRY(qd_clone_rows(batch, first_stream(batch, state), &b->rows));
    return qd_normalize_rows(batch, norm, b->rows);
}

static qd_status close_block(const qd_batch *batch, unsigned norm, qd_rows state, const block *b) {
    QD_TRY(qd_normalize_rows(batch, norm, b->rows));
    if (qd_formula_of(batch)->streams.count) return qd_write_streams(batch, b->rows, b->mixes, state);
    qd_add_rows(first_stream(batch, state), b->rows, qd_formula_of(batch)->residual_scale);
    return QD_OK;
}

static bool shares_input(const qd_batch *batch) {
    return qd_formula_of(batch)->is_parallel && !qd_weight_of(batch, QD_ROLE_FFN_NORM);
}

static qd_status observe_attention(const qd_batch *batch, qd_rows input) {
    const qd_attention_formula *attention = &qd_formula_of(batch)->attention;
    const qd_indexer *indexer = &attention->indexer;
    if (shares_input(batch))
        QD_OBSERVE(batch, input, QD_ROLE_Q, QD_ROLE_K, QD_ROLE_V, QD_ROLE_QKV, QD_ROLE_GATE, QD_ROLE_UP);
    else
        QD_OBSERVE(batch, input, QD_ROLE_Q, QD_ROLE_K, QD_ROLE_V, QD_ROLE_QKV, QD_ROLE_Q_DOWN,
                   QD_ROLE_KV_DOWN, attention->compressor.values, attention->compressor.gate,
                   indexer->weights, indexer->keys, indexer->compressor.values, indexer->compressor.gate);
    return QD_OK;
}

static qd_status run_attention(const qd_batch *batch, qd_rows state, const block *b) {
    const qd_formula *formula = qd_formula_of(batch);
    qd_rows handover = qd_columns(state, formula->handover.first_col, formula->handover.n_cols);
    QD_TRY(observe_attention(batch, b->rows));
    if (formula->attention.kind == QD_GROUPED_ATTENTION)
        QD_TRY(qd_run_grouped_attention(batch, b->rows, handover));
    else if (formula->attention.kind == QD_LATENT_ATTENTION)
        QD_TRY(qd_run_latent_attention(batch, b->rows, handover));
    else
        QD_TRY(qd_run_compressed_attention(batch, b->rows));
    return close_block(batch, QD_ROLE_POST_ATTENTION_NORM, state, b);
}

static qd_status run_ffn(const qd_batch *batch, qd_rows state, const block *b) {
    if (qd_has(batch->settings, QD_IS_ROUTED)) {
        QD_TRY(qd_run_mixture(batch, first_stream(batch, state), b->rows));
    } else {
        if (!shares_input(batch)) QD_OBSERVE(batch, b->rows, QD_ROLE_GATE, QD_ROLE_UP);
        QD_TRY(qd_run_mlp(batch, QD_DENSE_MLP, b->rows));
    }
    return close_block(batch, QD_ROLE_POST_FFN_NORM, state, b);
}

static qd_status run_blocks(const qd_batch *batch, qd_rows state) {
    const qd_formula *formula = qd_formula_of(batch);
    unsigned ffn_norm = shares_input(batch) ? QD_ROLE_ATTENTION_NORM : QD_ROLE_FFN_NORM;
    block attention, ffn;
    if (formula->is_parallel) QD_TRY(open_block(batch, formula->streams.ffn, ffn_norm, state, &ffn));
    size_t mark = qd_mark_stack(batch);
    QD_TRY(open_block(batch, formula->streams.attention, QD_ROLE_ATTENTION_NORM, state, &attention));
    QD_TRY(run_attention(batch, state, &attention));
    qd_unwind_stack(batch, mark);
    if (!formula->is_parallel) QD_TRY(open_block(batch, formula->streams.ffn, ffn_norm, state, &ffn));
    return run_ffn(batch, state, &ffn);
}

qd_status qd_run_layer(const qd_batch *batch, qd_rows state) {
    const qd_formula *formula = qd_formula_of(batch);
    qd_rows stream = first_stream(batch, state);
    size_t mark = qd_mark_stack(batch);
    QD_TRY(run_blocks(batch, state));
    qd_unwind_stack(batch, mark);
    if (qd_weight_of(batch, formula->layer_input.gate)) QD_TRY(qd_add_layer_input(batch, stream));
    const float *scale;
    QD_TRY(qd_load_weight(batch, formula->layer_scale, stream, &scale));
    if (scale) qd_scale_rows(stream, *scale);
    qd_unwind_stack(batch, mark);
    return QD_OK;
}

qd_status qd_finish_state(const qd_batch *batch, qd_rows state, qd_rows *hidden) {
    block head;
    QD_TRY(open_block(batch, qd_formula_of(batch)->streams.head, QD_ROLE_FINAL_NORM, state, &head));
    *hidden = head.rows;
    QD_OBSERVE(batch, *hidden, QD_ROLE_HEAD);
    return QD_OK;
}

void qd_scale_logits(const qd_network *network, float *products, uint64_t n_values) {
    double scale = network->formulas[network->n_layers].logit_scale;
    double cap = qd_network_settings(network)->values[QD_LOGIT_CAP];
    if (scale != 1) qd_scale_floats(products, n_values, (float)scale);
    if (cap != 0) qd_cap_floats(products, n_values, (float)cap);
}
