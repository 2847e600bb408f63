/* Which biases a model does not have, whatever its checkpoint holds. */
#ifndef QD_BIASES_H
#define QD_BIASES_H

#include "settings.h"

/* Whether this is Hugging Face's name for the bias of a module that these settings build without one. */
bool qd_is_absent_bias(const qd_settings *settings, const char *name);

#endif
