/* What a block type would make of some weights, without storing them. Local. */
#ifndef QD_ROUNDING_H
#define QD_ROUNDING_H

#include "scheme.h"

/* Rounds dense rows in place, guided by their columns' sums of squares unless those are NULL. Adds to *error
 * with the heavier columns counting for more, though not in full: a few would drown the rest. */
qd_status qd_round_rows(const qd_spec *spec, qd_extent extent, const float *sums, float *values,
                        qd_error_sums *error);

#endif
