/* A language model as the forward pass needs it: its settings, and the descriptions of some of its weights.
 */
#ifndef QD_NETWORK_H
#define QD_NETWORK_H

#include "formula.h"
#include "model.h"

/* A plain weight or bias, as lifting gives it. */
typedef struct {
    qd_identity identity;
    const char *name;
    qd_array values; /* decoded, if the tensor has a scheme */
    qd_extent view;  /* its rows run along the last axis */
} qd_operand;

/* Sorted by qd_compare_identities. */
typedef struct {
    const qd_operand *items;
    size_t count;
} qd_operands;

/* Starts as zeros. Its owner sets the operands, of which it need hold no more than one layer's. */
typedef struct {
    struct json_object *config;
    const qd_settings *layers;  /* each layer's, and then the model's */
    const qd_formula *formulas; /* likewise; or NULL, for the reason that qd_check_decoder gives */
    const char *refusal;
    uint32_t n_layers;
    qd_operands outer, inner; /* outside the layers, and of the layer at hand */
    qd_arena arena;
} qd_network;

/* From the text of config.json. Free it after a failure too. */
qd_status qd_network_open(qd_network *network, const char *config, size_t length);
void qd_network_free(qd_network *network);

static inline const qd_settings *qd_network_settings(const qd_network *network) {
    return &network->layers[network->n_layers];
}

/* Of a lifted model: those of each layer, and then those outside the layers. They live in its arena. */
qd_status qd_list_operands(qd_model *model, uint32_t n_layers, const qd_operands **lists);

/* For whoever reads operands. Their values are F16, BF16 or F32, or in a table of experts I32 or I64. */
void qd_widen_values(const void *values, qd_dtype dtype, size_t n_values, float *floats);

/* NULL if there is none. Only the role, parameter, layer and expert count. */
const qd_operand *qd_find_operand(qd_operands operands, qd_identity identity);

/* The embedding, if the model has no head of its own. */
const qd_operand *qd_head_of(const qd_network *network);

#endif
