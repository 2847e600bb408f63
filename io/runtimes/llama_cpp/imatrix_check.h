/* The test that tells another model's imatrix, where the shapes do not. */
#ifndef QD_IMATRIX_CHECK_H
#define QD_IMATRIX_CHECK_H

#include "model.h"

#define QD_FOREIGN_IMATRIX "it belongs to another model, so make one for this model with llama-imatrix"

/* Gives what the sums of a tensor's importance must be divided by to be mean squares, or 0 if unknown. */
typedef qd_status (*qd_token_counter)(void *context, const qd_tensor *tensor, double *n_tokens);

/* The model's tensors have their importance. */
qd_status qd_check_norms(const qd_model *model, qd_token_counter count_tokens, void *context);

#endif
