/* From one dialect to another: lifting finds what each tensor is, and lowering gives it the target's form. */
#ifndef QD_TRANSLATE_H
#define QD_TRANSLATE_H

#include "settings.h"

/* Afterwards exactly those tensors are known that have a place in a Hugging Face model of these settings.
 * Fails unless they have the right shapes and are all there. Experts must be separate. */
qd_status qd_lift(const qd_settings *settings, qd_model *model);

/* Gives each known tensor the dialect's values, and the dialect's name as its alias. Experts that the dialect
 * stacks stay tensors of their own, under one alias. */
qd_status qd_lower(const qd_settings *settings, const qd_dialect *dialect, qd_model *model);

#endif
