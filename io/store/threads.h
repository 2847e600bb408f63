/* What the threads that read ahead and write behind have in common. */
#ifndef QD_THREADS_H
#define QD_THREADS_H

#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/resource.h>

/* How often this thread has gone to sleep. A call that raises it had to wait for a disk or a network, which
 * is when a thread pays. Unlike a time, this does not depend on the machine's load. */
static inline long qd_count_sleeps(void) {
    struct rusage usage;
    return getrusage(RUSAGE_THREAD, &usage) == 0 ? usage.ru_nvcsw : 0;
}

/* Signals stay with the main thread. Returns false at a limit on processes; the caller then does without. */
static inline bool qd_start_thread(pthread_t *thread, void *(*run)(void *), void *context) {
    sigset_t all, earlier;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &earlier);
    bool has_started = pthread_create(thread, NULL, run, context) == 0;
    pthread_sigmask(SIG_SETMASK, &earlier, NULL);
    return has_started;
}

#endif
