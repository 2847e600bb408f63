/* In memory, transformers keeps all of a layer's experts in two stacks, and many checkpoints come so.
 * Runtimes take quantized experts only one by one, under names that differ among families. */
#ifndef QD_COMPRESSED_EXPERTS_H
#define QD_COMPRESSED_EXPERTS_H

#include "model.h"

#define QD_GPT_OSS_UP_CODES "w13_weight_packed"
#define QD_GPT_OSS_DOWN_CODES "w2_weight_packed"

typedef struct {
    /* The modules of one expert. `gate` is NULL if it has none, or if that stays in `up`. */
    const char *gate, *up, *down;
    const char *block;      /* what checkpoints call the module that is `mlp` in memory; or NULL */
    bool may_be_transposed; /* a stack may hold inputs by outputs, which the shapes tell */
    /* vLLM finds the packed codes of `up` and `down` only under these names, and takes no other form. */
    const char *packed_up, *packed_down;
} qd_expert_layout;

extern const qd_expert_layout qd_usual_experts;

/* Replaces each pair of stacks with the weights X.experts.E.MODULE.weight. */
qd_status qd_split_expert_stacks(qd_model *model, const qd_expert_layout *layout);

bool qd_has_single_experts(const qd_model *model);

#endif
