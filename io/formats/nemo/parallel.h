/* Writing rank folders: what --parallel asks for, and the split of a whole model. Messages give the cause. */
#ifndef QD_PARALLEL_H
#define QD_PARALLEL_H

#include "pickle.h"

typedef enum { QD_ANY_LAYERS, QD_ENGINE_LAYERS, QD_LOCAL_LAYERS } qd_layer_kind;
typedef enum { QD_ANY_EXPERTS, QD_IN_GROUPS, QD_IN_SEQUENCE } qd_expert_kind;

typedef struct {
    uint64_t tp, pp, ep, vp;
    uint64_t etp;                       /* 0 for Megatron's default */
    uint64_t first_layers, last_layers; /* of the outer pipeline ranks; 0 for an equal share */
    qd_layer_kind layers;               /* Transformer Engine's, or Megatron's own */
    qd_expert_kind experts;
} qd_parallel;

qd_status qd_parse_parallel(const char *text, qd_parallel *parallel);

/* What would give these rank folders. */
qd_status qd_parallel_of(qd_model *model, qd_parallel *parallel, bool *is_nemos);

/* Replaces the model's tensors and form with those of rank folders. It has rank folders already, or is whole,
 * with numbered layers and experts. `state` is a dict with any `args`, which this edits, for Megatron-LM's
 * folders; or NULL for NeMo's, which go by model_config.yaml. */
qd_status qd_split_ranks(qd_model *model, qd_parallel parallel, qd_py *state);

/* Cuts or pads the embedding, the head and its bias. */
qd_status qd_resize_vocabulary(qd_model *model, uint64_t n_rows);

#endif
