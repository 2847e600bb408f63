/* What Marian's decoder will make of a model, told before it is written. */
#ifndef QD_DECODER_LIMITS_H
#define QD_DECODER_LIMITS_H

#include "marian.h"
#include "names.h"

/* Once schemes and padding are chosen. Fails if no decoder could load the model, and notes lesser limits. */
qd_status qd_check_decoder_limits(const qd_proposal *proposal, const qd_names *names, qd_marian_form form);

#endif
