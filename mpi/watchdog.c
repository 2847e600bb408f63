/* When a collective call of MPI-IO fails on one rank, that rank or the others may wait for ever, inside
 * the library or in the agreement that follows. No message can reach them there, so each rank watches
 * itself from a second thread.
 *
 * The thread wakes every second and looks for a sign of failure: the call's own status, an error that
 * MPI-IO gave to the file error handler, or the calling thread's errno. If the sign lasts for some seconds
 * and the ranks still have not agreed, it abandons the job with that error. With no sign it waits for an
 * hour. Agreement ends the watch, so a failure that all ranks survive takes the usual way out. */
#include "watchdog.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

#define CANNOT_SHARE "%s: the ranks cannot open or close it"

enum { GRACE_SECONDS = 5, PATIENCE_SECONDS = 3600 };

static struct {
    const qd_world *world;
    const char *label;
    void (*before_abandoning)(void *);
    void *context;
    const int *callers_errno;
    sem_t finished;
    char message[QD_MESSAGE_BYTES];
    atomic_bool has_failed; /* set after `message` */
} watch;

static void note_failure(void) {
    if (watch.has_failed) return;
    snprintf(watch.message, sizeof watch.message, "%s", qd_message());
    watch.has_failed = true;
}

/* The caller of MPI-IO may never return the error, but it shows here first. */
static void on_file_error(MPI_File *file, int *code, ...) {
    (void)file;
    (void)code;
    if (!watch.label) return;
    int error = errno;
    if (error == 0) errno = EIO;
    qd_set_errno_message(CANNOT_SHARE, watch.label);
    note_failure();
    errno = error;
}

/* When its own open fails on one rank, OMPIO waits for the others before it reports anything. Only errno
 * tells, of which these values do not arise on the way to success. */
static int hidden_error(void) {
    int error = __atomic_load_n(watch.callers_errno, __ATOMIC_RELAXED);
    bool is_telling = error == EIO || error == ESTALE || error == EMFILE || error == ENFILE ||
                      error == ENOSPC || error == EDQUOT;
    return is_telling ? error : 0;
}

static void *keep_watch(void *unused) {
    /* Rank 0 goes first, so that a failure on all ranks gives one message. */
    int grace = GRACE_SECONDS * (watch.world->rank == 0 ? 1 : 2), seconds_since_failure = 0;
    int error = 0;
    for (int seconds = 0; seconds < PATIENCE_SECONDS + grace && seconds_since_failure < grace; seconds++) {
        struct timespec deadline;
        clock_gettime(CLOCK_REALTIME, &deadline);
        deadline.tv_sec++;
        if (sem_timedwait(&watch.finished, &deadline) == 0) return unused;
        error = hidden_error();
        seconds_since_failure = watch.has_failed || error ? seconds_since_failure + 1 : 0;
    }
    errno = error;
    if (watch.has_failed)
        qd_set_message("%s", watch.message);
    else if (error)
        qd_set_errno_message(CANNOT_SHARE, watch.label);
    else
        qd_set_message("%s: MPI-IO has not answered for an hour; check the storage and run again",
                       watch.label);
    if (watch.before_abandoning) watch.before_abandoning(watch.context);
    qd_abandon(watch.world, qd_message());
}

qd_status qd_run_watched(const qd_world *world, const char *label, qd_status (*call)(void *context),
                         void (*before_abandoning)(void *context), void *context) {
    /* Never freed: in MPICH a file inherits the handler without a reference, yet drops one when it closes. */
    MPI_Errhandler handler;
    MPI_File_create_errhandler(on_file_error, &handler);
    MPI_File_set_errhandler(MPI_FILE_NULL, handler);
    watch.world = world;
    watch.before_abandoning = before_abandoning;
    watch.context = context;
    watch.has_failed = false;
    watch.label = label;
    watch.callers_errno = &errno;
    sem_init(&watch.finished, 0, 0);
    pthread_t thread;
    bool is_watched = pthread_create(&thread, NULL, keep_watch, NULL) == 0;

    errno = 0;
    qd_status status = call(context);
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_RETURN);
    if (status != QD_OK) note_failure();
    status = qd_agree(world, status);

    sem_post(&watch.finished);
    if (is_watched) pthread_join(thread, NULL);
    sem_destroy(&watch.finished);
    watch.label = NULL;
    return status;
}
