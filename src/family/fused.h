/* In memory, transformers keeps all of a layer's experts in two tensors, X.experts.gate_up_proj and
 * X.experts.down_proj, whatever the family. Checkpoints come in that form too. */
#ifndef QD_FUSED_H
#define QD_FUSED_H

#include "family.h"
#include "names.h"

typedef enum { QD_NOT_FUSED, QD_FUSED_GATE_AND_UP, QD_FUSED_DOWN, QD_N_FUSIONS } qd_fusion;

/* Which of the two this tensor is, or holds the FP8 scales of. Both must be there, with each matrix stored as
 * outputs by inputs, or the other way round if `is_transposed`. */
qd_fusion qd_find_fusion(const qd_names *names, const qd_tensor *tensor, bool is_transposed);

/* Replaces the fused tensors with a matrix for each expert and role, named as in the Hugging Face dialect.
 * `fusions` has an entry for each tensor. */
qd_status qd_unfuse(const qd_dialect *dialect, const qd_fusion *fusions, bool is_transposed, qd_model *model);

/* Cuts each matrix of a tensor of three axes into `n_pieces` runs of rows, and gives the one with this index
 * among them all. The stack's parts must stay where they are. */
qd_status qd_cut_matrix(qd_arena *arena, const qd_tensor *stack, uint64_t index, uint64_t n_pieces,
                        qd_tensor *matrix);

#endif
