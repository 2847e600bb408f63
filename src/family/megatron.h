/* Megatron Core's dialect: a whole model under the names that it has in memory, with numbered layers. */
#ifndef QD_MEGATRON_DIALECT_H
#define QD_MEGATRON_DIALECT_H

#include "settings.h"

#define QD_MEGATRON_LAYER "decoder.layers.{L}."

/* The rows that all families share. It writes Transformer Engine's names for norms, and each expert apart. */
extern const qd_dialect qd_standard_megatron;

/* The family's dialect as a distributed checkpoint has it, with a layer's experts in one tensor. */
qd_dialect qd_saved_megatron(const qd_family *family);

/* Megatron's `mtp.layers.J` is Hugging Face's layer N + J, in a model of N layers. It holds an ordinary layer
 * under one of these names, of which the first is Megatron Core's up to 0.16. */
extern const char *const qd_megatron_predicting_layers[];

/* What it has beside that layer, by the rest of each name. Ends with zeros. */
typedef struct {
    const char *megatron, *hf;
    unsigned n_inputs; /* the hidden vectors that a matrix takes, or 0 for a norm */
} qd_prediction_name;

extern const qd_prediction_name qd_prediction_names[];

#endif
