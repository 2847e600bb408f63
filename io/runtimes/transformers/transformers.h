/* What transformers, and the libraries that load its folders, demand of a model. */
#ifndef QD_TRANSFORMERS_H
#define QD_TRANSFORMERS_H

#include "runtime.h"

/* Fails if the sink's model is only a share of one, or has names that no loader would find. */
qd_status qd_check_loadable(const qd_sink *sink);

#endif
