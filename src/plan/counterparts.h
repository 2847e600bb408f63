/* Which of an original's tensors a copy holds, and under which names. */
#ifndef QD_COUNTERPARTS_H
#define QD_COUNTERPARTS_H

#include "names.h"
#include "plan.h"

/* Gives each of the copy's tensors the original's, or NULL. `names` is the original's index. Adds to the
 * plan's `lacking` those that the copy should hold and does not. */
qd_status qd_find_counterparts(qd_plan *plan, const qd_model *copy, const qd_model *original,
                               const qd_names *names, qd_filter filter, const qd_tensor **counterparts);

#endif
