/* What the families with recurrent layers share. GGUF calls them all state-space models. */
#ifndef QD_RECURRENT_H
#define QD_RECURRENT_H

#include "settings.h"

#define QD_BACKBONE_LAYER "backbone.layers.{L}."

/* A model learns the logarithm of its decay rates, and GGUF holds the negated rates. */
#define QD_NEGATED_EXP                                                                                       \
    { .function = QD_EXP, .scale = -1 }

extern const qd_form qd_negated_exp;

extern const qd_dialect qd_recurrent_gguf;

/* Works out the inner size and the convolution's channels from the heads and groups. */
qd_status qd_count_channels(qd_settings *settings);

/* llama.cpp aborts on a hybrid whose attention or recurrent state no layer uses. */
const char *qd_find_hybrid_misfit(const qd_settings *settings);

/* That, and the epsilon: llama.cpp gives the model's epsilon also to the norms that take their own in
 * transformers. */
const char *qd_find_delta_net_misfit(const qd_settings *settings);

/* The names that Mamba gave, and the layer of Mamba-2, which hybrids have taken over. */
extern const qd_dialect qd_backbone_hf, qd_mamba2_gguf;
extern const qd_weight qd_mamba2_weights[];
qd_status qd_derive_mamba2(qd_settings *settings);
void qd_recall_mamba2(qd_settings *settings);
const char *qd_find_mamba2_misfit(const qd_settings *settings);

#endif
