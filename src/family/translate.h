/* From one dialect to another: lifting makes plain weights of a dialect's tensors, and lowering gives them
 * the names and forms of the next. */
#ifndef QD_TRANSLATE_H
#define QD_TRANSLATE_H

#include "settings.h"

/* Afterwards exactly those tensors are known that have a place in a model of these settings, and each is one
 * plain weight or bias. Fails unless they have the right shapes and are all there. A weight that was cut from
 * a tensor has the name that Hugging Face would give it alone. */
qd_status qd_lift(const qd_settings *settings, const qd_dialect *dialect, qd_model *model);

/* Gives each known tensor the dialect's values, and the dialect's name as its alias. Experts that the dialect
 * stacks stay tensors of their own, under one alias. */
qd_status qd_lower(const qd_settings *settings, const qd_dialect *dialect, qd_model *model);

/* Adds to a lifted model those biases that its settings ask for and it may lack. */
qd_status qd_add_zero_biases(const qd_settings *settings, qd_model *model);

/* Makes a lowered model's aliases its names, and one tensor of the experts that share one. */
qd_status qd_take_aliases(const qd_dialect *dialect, qd_model *model);

/* The known tensors in the order of their identities. The list is valid until a tensor is added. */
qd_status qd_sort_known(qd_model *model, qd_tensor ***sorted, size_t *count);

#endif
