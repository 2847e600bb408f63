/* What GPT-2, GPT-NeoX, Falcon and BERT share: LayerNorm, an FFN of GELU without a gate, and heads that
 * divide the hidden size. */
#ifndef QD_GPT_LIKE_H
#define QD_GPT_LIKE_H

#include "formula.h"

enum { QD_ROLE_POSITIONS = QD_OWN_ROLE, QD_GPT_LIKE_OWN_ROLE };

/* For a family's formula. */
#define QD_GPT_LIKE_FORMULA .has_layer_norms = true, .attention = {.never_slides = true}

#define QD_GELU_LIMIT "llama.cpp computes GELU by its tanh approximation"

/* The exact one too, which is within 0.0005 of the approximation. llama.cpp's table of F16 errs by more. */
extern const char *const qd_any_gelu[];

/* Queries, keys and values are one weight, in that order. */
extern const qd_weight qd_gpt_like_weights[];

/* For each key head: its queries, its key and its value. */
extern const qd_form qd_grouped_by_key_head;

extern const qd_dialect qd_gpt_like_hf, qd_gpt_like_gguf;

/* Gives the FFN and the heads their usual sizes, unless the config has others. */
qd_status qd_derive_gpt_like(qd_settings *settings);

#endif
