/* FP8 weights whose scales are tensors of their own, as in DeepSeek's and vLLM's checkpoints. */
#ifndef QD_SCALE_TENSORS_H
#define QD_SCALE_TENSORS_H

#include "names.h"
#include "recipe.h"

/* NULL unless the tensor is such a weight. */
const qd_tensor *qd_find_scales(const qd_names *names, const qd_tensor *tensor);

/* Makes one tensor of each such weight and its scales, if the recipe gives it a scheme or is NULL. Decoded,
 * it counts as 16 bits. */
qd_status qd_unpack_fp8(qd_model *model, const qd_recipe *recipe);

/* The scales of the other weights are copied if those are. Adds how many are to *n_kept. */
qd_status qd_keep_scales_with_weights(const qd_recipe *recipe, const qd_model *model, qd_choice *choices,
                                      size_t *n_kept);

/* Refuses a weight that has lost its scales, whose bare codes would pass for values. */
qd_status qd_require_scales(const qd_model *model);

/* The config's, or the usual one. */
qd_extent qd_scale_block_of(const qd_model *model);

/* The two as one tensor of the scheme fp8, in the arena of `owner`. */
qd_status qd_join_scales(qd_model *owner, const qd_tensor *weight, const qd_tensor *scales, qd_extent block,
                         const qd_tensor **joined);

#endif
