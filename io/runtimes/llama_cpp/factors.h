/* GGUF's nvfp4 has no place for a matrix's global scale, its *factor*. That goes into a tensor X.scale beside
 * X.weight, by which llama.cpp multiplies the product, in some architectures. */
#ifndef QD_FACTORS_H
#define QD_FACTORS_H

#include "choice.h"

/* Adds that tensor for each lowered weight whose factor llama.cpp would apply. Without an architecture, the
 * weights come from a GGUF file that had those tensors. */
qd_status qd_add_factor_tensors(qd_model *model, const char *architecture);

/* The weight as it is written beside that tensor. */
qd_tensor qd_without_its_factor(const qd_tensor *weight);

/* Once the weights' schemes are chosen: keeps each such tensor only beside a weight that keeps its codes. */
qd_status qd_choose_factor_tensors(const qd_proposal *proposal);

#endif
