/* A decoder's computation, in F32, as transformers does it. Local.
 *
 * A token's *state* is all that passes from one layer to the next: the residual stream, and whatever else its
 * family carries along. Every sequence starts at position 0. */
#ifndef QD_DECODER_H
#define QD_DECODER_H

#include "batch.h"

/* Fails, with the way out, for a model or a length of sequences that these functions would compute wrongly.
 */
qd_status qd_check_decoder(const qd_network *network, uint64_t context);

uint64_t qd_state_width(const qd_network *network);

/* The first and the last take a batch without a layer. `hidden` gets new rows, which the head multiplies and
 * which the observer has been shown under its role. */
qd_status qd_start_state(const qd_batch *batch, qd_rows state);
qd_status qd_run_layer(const qd_batch *batch, qd_rows state);
qd_status qd_finish_state(const qd_batch *batch, qd_rows state, qd_rows *hidden);

/* Turns the head's products into logits, in place. */
void qd_scale_logits(const qd_network *network, float *products, uint64_t n_values);

#endif
