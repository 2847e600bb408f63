/* Tells a rank's store what the spans that it holds will read, a slice to a step. Local. */
#ifndef QD_FORECAST_H
#define QD_FORECAST_H

#include "slice.h"

/* In the order in which the spans will be run. Sets `first_step`, unless the span's inputs are in memory. */
qd_status qd_forecast_span(qd_worker *worker, qd_span *span);

#endif
