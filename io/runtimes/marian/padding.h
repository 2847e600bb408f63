/* Growing a transformer's FFN width and vocabulary to sizes that the integer kernels take, where the model
 * stays the same. */
#ifndef QD_PADDING_H
#define QD_PADDING_H

#include "choice.h"
#include "model_config.h"
#include "names.h"

/* Gives the choices their padded tensors, notes what grows, and gives the config's text with the new sizes.
 */
qd_status qd_marian_pad(const qd_proposal *proposal, const qd_names *names, const qd_model_config *config,
                        qd_text *padded_config);

/* For `verify`: pads one of an original's tensors as the stored one of its name was. */
qd_status qd_marian_pad_like(qd_model *model, qd_tensor *tensor, const qd_tensor *stored);

#endif
