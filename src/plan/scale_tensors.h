/* FP8 weights whose scales are tensors of their own, for as long as the two are not joined (packed.h). */
#ifndef QD_SCALE_TENSORS_H
#define QD_SCALE_TENSORS_H

#include "names.h"
#include "recipe.h"

bool qd_is_fp8_weight(const qd_tensor *tensor);

/* NULL unless the tensor is such a weight. */
const qd_tensor *qd_find_scales(const qd_names *names, const qd_tensor *tensor);

/* Their scales are kept if they are, and never get a scheme. */
qd_status qd_keep_scales_with_weights(const qd_recipe *recipe, const qd_model *model, qd_choice *choices);

#endif
