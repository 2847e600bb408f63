#include "sequences.h"

#include "arithmetic.h"
#include "decoder.h"

#include <stdlib.h>

qd_status qd_sequences_open(qd_sequences *sequences, uint64_t length, size_t count) {
    sequences->length = length;
    sequences->count = count;
    sequences->width = qd_state_width(sequences->network);
    QD_NEED(sequences->ids = calloc(count + 1, length * sizeof *sequences->ids));
    QD_NEED(sequences->states = calloc(qd_max(count, 1), qd_state_bytes(sequences)));
    QD_NEED(sequences->starts = calloc(count + 1, sizeof *sequences->starts));
    for (size_t i = 0; i <= count; i++) sequences->starts[i] = i * length;
    return QD_OK;
}

void qd_sequences_free(qd_sequences *sequences) {
    free(sequences->ids);
    free(sequences->states);
    free(sequences->starts);
    *sequences = (qd_sequences){0};
}

qd_batch qd_batch_at(const qd_sequences *sequences, size_t first, uint32_t stage, qd_workspace *workspace) {
    const qd_network *network = sequences->network;
    bool has_layer = stage > 0 && stage < qd_last_stage(network);
    return (qd_batch){.network = network,
                      .settings = &network->layers[has_layer ? stage - 1 : network->n_layers],
                      .has_layer = has_layer,
                      .layer = has_layer ? stage - 1 : 0,
                      .ids = sequences->ids + first * sequences->length,
                      .weights = sequences->weights,
                      .workspace = workspace};
}

qd_rows qd_states_of(const qd_sequences *sequences, size_t first, size_t count) {
    return (qd_rows){.values = sequences->states + first * sequences->length * sequences->width,
                     .n_cols = sequences->width,
                     .pitch = sequences->width,
                     .starts = sequences->starts,
                     .n_sequences = count,
                     .n_joined = sequences->n_joined};
}

qd_status qd_run_stage(const qd_batch *batch, uint32_t stage, qd_rows states, qd_rows *hidden) {
    if (stage == qd_last_stage(batch->network)) return qd_finish_state(batch, states, hidden);
    size_t mark = qd_mark_stack(batch);
    qd_status status = stage == 0 ? qd_start_state(batch, states) : qd_run_layer(batch, states);
    qd_unwind_stack(batch, mark);
    return status;
}
