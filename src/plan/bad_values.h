/* Which NaNs and infinities a conversion refuses in the tensors that it only copies or casts. A scheme that
 * quantizes refuses them all by itself. */
#ifndef QD_BAD_VALUES_H
#define QD_BAD_VALUES_H

#include "plan.h"

/* If the plan quantizes anything, makes its other tasks refuse the values that would spoil the model. */
void qd_plan_refuse_bad_values(qd_plan *plan, const qd_recipe *recipe);

#endif
