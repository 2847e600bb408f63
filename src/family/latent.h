/* Multi-head latent attention. One projection gives a token's latent vector, and the turned rows of a key
 * that all heads share. Another expands that vector to each head's unturned key and its value. Queries may
 * pass through a latent vector of their own. */
#ifndef QD_LATENT_H
#define QD_LATENT_H

#include "grouped_experts.h"

/* Of the layers that attend. */
extern const qd_weight qd_latent_weights[];

/* For QD_TURNS_HALVES, in a dialect that turns neighbouring rows. */
extern const qd_form qd_paired_latent_queries, qd_paired_latent_key;

/* They build on those of grouped experts, and so do the functions. */
extern const qd_dialect qd_latent_hf, qd_latent_gguf;
qd_status qd_derive_latent(qd_settings *settings);
qd_status qd_recall_latent(qd_settings *settings, const json_object *entries);

/* DeepSeek V3's, on whose `adapt` the others build. */
extern const qd_decoder qd_latent_decoder;
qd_status qd_adapt_latent(const qd_settings *layer, uint32_t index, qd_formula *formula);

/* For llama.cpp's architectures that scale scores as deepseek2 does, and for those that share its loader. */
const char *qd_find_latent_rope_misfit(const qd_settings *settings);
const char *qd_find_deepseek2_misfit(const qd_settings *settings);

/* For those with an indexer, which chooses the tokens that attention sees. */
const char *qd_find_indexer_misfit(const qd_settings *settings, qd_setting_id head_dim);

extern const qd_architecture qd_architecture_deepseek2;

#endif
