/* FP8 weights whose scales are tensors of their own, as in DeepSeek's and vLLM's checkpoints. */
#ifndef QD_SCALE_TENSORS_H
#define QD_SCALE_TENSORS_H

#include "names.h"
#include "recipe.h"

/* NULL unless the tensor is such a weight. */
const qd_tensor *qd_find_scales(const qd_names *names, const qd_tensor *tensor);

/* Sets `scales` in the choice of each such weight, and `is_scales` in that of its scales. */
qd_status qd_pair_scale_tensors(const qd_model *model, qd_choice *choices);

/* Refuses a weight that has lost its scales, whose bare codes would pass for values. */
qd_status qd_require_scales(const qd_model *model);

/* The two as one tensor of the scheme fp8, in the arena of `owner`. `block` is the config's, or zeros. */
qd_status qd_join_scales(qd_model *owner, const qd_tensor *weight, const qd_tensor *scales, qd_extent block,
                         const qd_tensor **joined);

#endif
