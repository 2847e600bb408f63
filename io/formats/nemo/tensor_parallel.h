/* How Megatron cuts a tensor among its tensor-parallel ranks, and the parts described as one tensor again. */
#ifndef QD_TENSOR_PARALLEL_H
#define QD_TENSOR_PARALLEL_H

#include "model_config.h"

typedef enum {
    QD_SPLIT_COPIES,
    QD_SPLIT_ROWS,
    QD_SPLIT_ROW_HALVES, /* each rank holds its rows of two matrices: gate and up, or K and V */
    QD_SPLIT_ROW_THIRDS, /* likewise of Q, K and V */
    QD_SPLIT_COLUMNS,
} qd_split;

/* How many matrices lie one after the other in each rank's part. */
static inline size_t qd_split_pieces(qd_split split) {
    return split == QD_SPLIT_ROW_THIRDS ? 3 : split == QD_SPLIT_ROW_HALVES ? 2 : 1;
}

/* `part` is what one of the `n_parts` ranks holds. The message of a refusal gives the cause alone. */
qd_status qd_choose_split(const qd_model_config *config, const qd_tensor *part, uint64_t n_parts,
                          qd_split *split);

/* How a whole tensor would be cut, and what the ranks have to share out. Counts that do not apply are 0. */
typedef struct {
    qd_split split;
    uint64_t length, n_heads, n_groups;
    bool shares_groups; /* ranks that outnumber the groups each take a part of one */
} qd_cut;

/* Transformer Engine's layers copy some tensors that Megatron's own cut. */
qd_status qd_choose_cut(const qd_model_config *config, const qd_tensor *whole, bool is_for_engine,
                        qd_cut *cut);
bool qd_cut_allows(const qd_cut *cut, uint64_t n_parts);

bool qd_has_vocabulary_rows(const char *name);

/* "encoder" or "decoder" in a model that configures the two apart; otherwise "". */
const char *qd_config_section_of(const char *name);

/* Adds the tensor to the model. The parts, which have one dtype and shape, must not lie in its list. */
qd_status qd_join_parts(qd_model *model, const char *name, const qd_tensor *const *parts, size_t n_parts,
                        qd_split split);

/* The reverse. The caller sees to the checksums of `whole`. */
qd_status qd_add_part(qd_model *model, const char *name, const qd_tensor *whole, qd_split split,
                      uint64_t index, uint64_t n_parts);

typedef enum { QD_COPIES_UNKNOWN, QD_COPIES_EQUAL, QD_COPIES_DIFFERENT } qd_likeness;

/* What their dtypes, shapes and recorded checksums tell about two tensors. */
qd_likeness qd_compare_copies(const qd_tensor *a, const qd_tensor *b);

bool qd_have_one_shape(const qd_tensor *a, const qd_tensor *b);

#endif
