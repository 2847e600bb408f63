/* Describing the tensor-parallel parts of a tensor as one tensor. No data is moved. */
#ifndef QD_JOIN_PARTS_H
#define QD_JOIN_PARTS_H

#include "split_rules.h"

/* Adds the tensor to the model. The parts, which have one dtype and shape, must not lie in its list. */
qd_status qd_join_parts(qd_model *model, const char *name, const qd_tensor *const *parts, size_t n_parts,
                        qd_split split);

typedef enum { QD_COPIES_UNKNOWN, QD_COPIES_EQUAL, QD_COPIES_DIFFERENT } qd_likeness;

/* What their dtypes, shapes and recorded CRCs tell about two tensors. */
qd_likeness qd_compare_copies(const qd_tensor *a, const qd_tensor *b);

bool qd_have_one_shape(const qd_tensor *a, const qd_tensor *b);

#endif
