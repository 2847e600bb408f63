/* What transformers, and the libraries that load its folders, demand of a model. */
#ifndef QD_TRANSFORMERS_H
#define QD_TRANSFORMERS_H

#include "runtime.h"

/* Fails if an adapter lies beside the source's weights, and would not be applied to this output. */
qd_status qd_check_adapter(const qd_model *source, const qd_recipe *recipe, const qd_format *format,
                           const qd_runtime *runtime);

/* Fails if the sink's model is only a share of one, or has names that no loader would find. */
qd_status qd_check_loadable(const qd_sink *sink);

#endif
