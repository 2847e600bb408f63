/* What follows from a tensor's identity, whatever it is written to. */
#ifndef QD_ROLES_H
#define QD_ROLES_H

#include "stored.h"

/* Why a tensor of this identity stays in floats, or NULL. A runtime adds only demands of its own. */
const char *qd_reason_for_floats(qd_identity identity);

/* That, or what its type and shape say against `--scheme`. NULL for a weight matrix. */
const char *qd_reason_to_spare(const qd_tensor *tensor);

/* The tensor as a matrix, with what its role says about scales. */
qd_matrix qd_matrix_of(const qd_tensor *tensor);

/* A scheme without a group, for codes of that scheme from GPTQ or AWQ, means their own groups and zero
 * points.
 */
const qd_spec *qd_keeping_groups(const qd_tensor *tensor, const qd_spec *asked);

#endif
