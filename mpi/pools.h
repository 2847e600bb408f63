/* The verdict on the CRCs that a whole pass checks: see stripes.h. Local. */
#ifndef QD_POOLS_H
#define QD_POOLS_H

#include "plan.h"

/* `shares` is the XOR of those of all tasks that share CRCs. If they do not add up, this reads the vectors
 * again, to name the damaged file. */
qd_status qd_check_pools(const qd_plan *plan, uint32_t shares);

#endif
