/* Tensors that share an alias are the chunks of one entry of that name: Megatron's layers, a layer's experts,
 * or the experts of all layers. Their identities give their places along the entry's first axes. */
#ifndef QD_DCP_STACKS_H
#define QD_DCP_STACKS_H

#include "model.h"

enum { QD_MAX_STACK_AXES = 2 };

/* Of a tensor without an alias, it has no axes and that one member. */
typedef struct {
    size_t n_axes;
    uint64_t counts[QD_MAX_STACK_AXES];
    qd_tensor **members; /* in C order */
    size_t n_members;
} qd_stack;

/* Gives each tensor its stack. Fails if one has gaps, or members of several types or shapes. */
qd_status qd_find_stacks(qd_model *model, qd_arena *arena, const qd_stack ***stacks);

/* Fills the first `n_axes` of `place`. */
void qd_place_in_stack(const qd_tensor *tensor, uint64_t *place);

static inline const char *qd_entry_name(const qd_tensor *tensor) {
    return tensor->alias ? tensor->alias : tensor->name;
}

#endif
