/* What Gemma's generations take over from Gemma 2. */
#ifndef QD_GEMMA_H
#define QD_GEMMA_H

#include "formula.h"

/* The standard dialects, with the names of a layer's four norms, and with 1 added to those and the final one.
 */
extern const qd_dialect qd_gemma_norms_hf, qd_gemma_norms_gguf;

/* GGUF has no key for query_pre_attn_scalar. llama.cpp takes head_dim, or for the number of layers that the
 * 27B model has, hidden_size / num_attention_heads. */
double qd_gemma_score_divisor(const qd_settings *settings, uint64_t layers_of_27b);

/* It scales the embedding by the root of its width. */
extern const qd_decoder qd_gemma_decoder;

#endif
