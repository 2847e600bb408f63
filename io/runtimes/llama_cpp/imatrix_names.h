/* The tensors of an imatrix in GGUF's form. For each of the model's matrices, under its name in GGUF:
 *
 *   NAME.in_sum2      F32 [experts, columns]  the sums of its inputs' squares; those of heads are in one row
 *   NAME.counts       F32 [experts, 1]     of the tokens in those sums
 *
 * llama.cpp reads those, and passes over what `qdist calibrate` may add:
 *
 *   NAME.sensitivity  F32 [1]  the KL divergence for a unit of its relative squared error; 0 if none showed
 *   NAME.hessian      I32 [1]  a number N. Matrices with the same inputs have the same.
 *   hessian.N.order   I32 [sets, columns]  as hessian.h describes; one set if all experts share it
 *   hessian.N.factor  F16 [sets, values] */
#ifndef QD_IMATRIX_NAMES_H
#define QD_IMATRIX_NAMES_H

#define QD_SUMS_ENDING ".in_sum2"
#define QD_COUNTS_ENDING ".counts"
#define QD_SENSITIVITY_ENDING ".sensitivity"
#define QD_HESSIAN_ENDING ".hessian"
#define QD_ORDER_NAME "hessian.%d.order"
#define QD_FACTOR_NAME "hessian.%d.factor"

#endif
