/* Opening and closing a shared output are collective, and a failure on one rank inside them can hang all. */
#ifndef QD_WATCHDOG_H
#define QD_WATCHDOG_H

#include "world.h"

/* Collective. Runs `call` and agrees on its outcome. If this rank has met an error and the agreement does not
 * follow within seconds, the job is abandoned. Without an error it waits for an hour: slow storage is no
 * failure. `before_abandoning` may be NULL, and runs on another thread. */
qd_status qd_run_watched(const qd_world *world, const char *label, qd_status (*call)(void *context),
                         void (*before_abandoning)(void *context), void *context);

#endif
