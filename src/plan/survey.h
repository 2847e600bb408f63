/* Some schemes need a tensor's largest magnitude before they encode any of it. A pass that only reads finds
 * it. */
#ifndef QD_SURVEY_H
#define QD_SURVEY_H

#include "plan.h"

/* A task for each of the plan's that needs a peak, in their order. It takes over their checking of CRCs,
 * which is cheaper for rows than for columns. */
qd_status qd_plan_survey(qd_plan *survey, qd_plan *plan, uint64_t memory_bytes);

/* Once the survey's tasks have their peaks: passes them on, and refuses a tensor that would be clipped. */
qd_status qd_adopt_peaks(qd_plan *plan, const qd_plan *survey);

#endif
