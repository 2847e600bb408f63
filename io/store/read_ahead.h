/* Reading far files (far_files.h) in threads, while the rank computes. The rank forecasts its reads in
 * *steps*. A wrong forecast only costs time. */
#ifndef QD_READ_AHEAD_H
#define QD_READ_AHEAD_H

#include "model.h"

typedef struct qd_read_ahead qd_read_ahead;

/* The buffers are allocated, and the threads started, once they are needed. */
qd_status qd_read_ahead_open(qd_read_ahead **ahead, uint64_t buffer_bytes, bool spares_cache);

/* Accepts NULL. */
void qd_read_ahead_close(qd_read_ahead *ahead);

qd_status qd_read_ahead_is_far(qd_read_ahead *ahead, const qd_store *store, bool *is_far);

/* Says that a step will read these bytes of a file. Steps never decrease. */
qd_status qd_read_ahead_expect(qd_read_ahead *ahead, uint64_t step, qd_range bytes);

/* Drops what only the steps before this one needed, and starts on as much of the rest as there is room for.
 */
qd_status qd_read_ahead_reach(qd_read_ahead *ahead, uint64_t step);

/* A qd_fetcher (reader.h), whose context is the qd_read_ahead. */
qd_status qd_read_ahead_fetch(void *context, qd_range wanted, void *bytes, uint64_t *n_fetched);

#endif
