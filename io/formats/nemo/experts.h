/* The routed experts of a mixture. Each expert-parallel rank numbers its own from 0, in one of three ways:
 *
 *   experts.local_experts.J.linear_fc1.weight   a module for each
 *   experts.linear_fc1.weightJ                  Transformer Engine's grouped matrices
 *   experts.weight1, experts.weight2            the legacy GroupedMLP: all in one buffer, each transposed */
#ifndef QD_EXPERTS_H
#define QD_EXPERTS_H

#include "model.h"
#include "text.h"

#define QD_SEQUENTIAL_EXPERTS ".local_experts."
#define QD_GROUPED_EXPERTS ".experts.linear_fc"

typedef struct {
    const char *start, *end; /* of its digits; NULL if the name is no single expert's */
    uint64_t value;
} qd_expert_digits;

qd_expert_digits qd_expert_of(const char *name);

/* Gives the expert that `name` holds another number. */
qd_status qd_renumber_expert(qd_text *name, uint64_t number);

bool qd_is_legacy_buffer(const char *name);

/* Adds the `n_experts` matrices of such a buffer to the model, under the grouped names. */
qd_status qd_add_legacy_experts(qd_model *model, const qd_tensor *buffer, uint64_t n_experts,
                                uint64_t hidden);

/* Adds a tensor, which must not lie in the model's list, under a new name. */
qd_status qd_add_renamed(qd_model *model, const char *name, const qd_tensor *tensor);

#endif
