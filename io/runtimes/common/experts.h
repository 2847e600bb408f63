/* Mixtures of experts that keep all of a layer's experts in one tensor. */
#ifndef QD_EXPERTS_H
#define QD_EXPERTS_H

#include "model.h"

/* Replaces each X.experts.gate_up_proj and X.experts.down_proj, and their FP8 scales, with
 * X.experts.N.gate_proj.weight and so on, or with Mixtral's own names. Those stored as inputs by outputs stay
 * as they are. */
qd_status qd_split_fused_experts(qd_model *model);

/* The same for those stored as inputs by outputs, as Llama 4 has them. They must be floats. */
qd_status qd_split_transposed_experts(qd_model *model);

/* Cuts each matrix of a tensor of three axes into `n_pieces` runs of rows, and gives the one with this index
 * among them all. The stack's parts must stay where they are. */
qd_status qd_cut_matrix(qd_arena *arena, const qd_tensor *stack, uint64_t index, uint64_t n_pieces,
                        qd_tensor *matrix);

#endif
