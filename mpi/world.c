#include "world.h"

#include "access.h"
#include "arithmetic.h"

#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

enum { N_BUSY_TURNS = 20, MAX_SLEEP_MICROSECONDS = 4000, BULK_BYTES = 1 << 18 };

/* Either of Open MPI's two I/O layers will do, and a build may have only one. */
static void prepare_io_layers(void) {
    /* A choice that rules OMPIO out could leave none. Without it, the priority still picks ROMIO. */
    const char *chosen = getenv("OMPI_MCA_io");
    bool allows_ompio = chosen && (*chosen == '^') != (strstr(chosen, "ompio") != NULL);
    if (!allows_ompio) setenv("OMPI_MCA_io", "", 1);
    setenv("OMPI_MCA_io_ompio_priority", "1", 0);
    /* qdist locks where that is needed, and wider locks on top of its own could deadlock. */
    setenv("OMPI_MCA_fs_ufs_lock_algorithm", "1", 1);
    /* Nothing uses a shared file pointer. Only this way of keeping one bows out if it cannot make its file.
     */
    setenv("OMPI_MCA_sharedfp", "lockedfile", 1);
}

/* Defaults for Open MPI. The user's own settings win. */
static void prepare_environment(void) {
    /* A lone process needs no daemon, and no session folder, which lone processes would remove under each
     * other. */
    if (qd_is_alone()) setenv("OMPI_MCA_orte_create_session_dirs", "0", 0);
    /* Seeing this, it would look for Slurm's PMI, and abort without it. */
    if (qd_is_alone()) unsetenv("SLURM_NODELIST");
    setenv("OMPI_MCA_ess_singleton_isolated", "1", 0);
    /* Probing for a fast network takes a quarter of a second. */
    if (qd_is_on_one_host()) setenv("OMPI_MCA_pml", "ob1", 0);
    if (qd_is_on_one_host()) setenv("OMPI_MCA_btl", "^openib,ofi,uct,usnic", 0);
}

qd_status qd_world_start(qd_world *world) {
    qd_access_start_libraries();
    prepare_io_layers();
    prepare_environment();
    world->has_no_launcher = qd_is_alone(); /* MPI_Init sets variables that would hide it */
    QD_TRY(qd_check_connected(0, &world->rank));
    /* A write past the file size limit should fail with a message, not kill the rank. */
    signal(SIGXFSZ, SIG_IGN);
    /* A thread writes through MPI-IO where the storage is slow, and another may abandon the job. */
    int provided;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
    world->is_thread_safe = provided == MPI_THREAD_MULTIPLE;
    qd_turn_to(QD_METADATA);
    world->comm = MPI_COMM_WORLD;
    MPI_Comm_rank(world->comm, &world->rank);
    MPI_Comm_size(world->comm, &world->size);
    qd_status status = qd_check_connected(world->size, &world->rank);
    if (status != QD_OK) MPI_Finalize();
    return status;
}

void qd_world_stop(qd_world *world) {
#if defined(OPEN_MPI) && OMPI_MAJOR_VERSION < 5
    /* Its MPI_Finalize waits an hour if its progress thread misses the call to stop, as one that has barely
     * started can. A lone process has no launcher to tell and no session folder to remove. */
    if (world->has_no_launcher) return;
#endif
    /* The launcher kills every rank once one has left with a failure, so none leaves before rank 0 has
     * spoken. */
    qd_agree(world, QD_OK);
    /* Once it has passed a signal on, MPICH's mpiexec takes late exits for 0, but still heeds an abort. */
    if (world->signalled_status && world->rank == 0 && qd_is_under_hydra())
        MPI_Abort(world->comm, world->signalled_status);
    /* Open MPI gives its launcher two seconds to note that a rank has finalized, and otherwise calls the job
     * failed. Where ranks outnumber the cores, they step aside for it. */
    const char *n_local = getenv("OMPI_COMM_WORLD_LOCAL_SIZE");
    if (n_local && strtol(n_local, NULL, 10) > 4 * sysconf(_SC_NPROCESSORS_ONLN))
        setpriority(PRIO_PROCESS, 0, 15);
    MPI_Finalize();
}

void qd_pause(unsigned *n_turns) {
    if (++*n_turns <= N_BUSY_TURNS) return;
    uint64_t microseconds = qd_min(10 * (uint64_t)(*n_turns - N_BUSY_TURNS), MAX_SLEEP_MICROSECONDS);
    qd_activity paused = qd_turn_to(QD_WAITING);
    nanosleep(&(struct timespec){.tv_nsec = (long)microseconds * 1000}, NULL);
    qd_turn_to(paused);
}

void qd_wait(MPI_Request *request) {
    int is_done;
    for (unsigned n_turns = 0;; qd_pause(&n_turns)) {
        MPI_Test(request, &is_done, MPI_STATUS_IGNORE);
        if (is_done) break;
    }
}

uint64_t qd_largest(const qd_world *world, uint64_t value) {
    uint64_t largest;
    MPI_Request request;
    MPI_Iallreduce(&value, &largest, 1, MPI_UINT64_T, MPI_MAX, world->comm, &request);
    qd_wait(&request);
    return largest;
}

/* A large transfer takes many steps, and a sleep in each would leave the cores idle. So the ranks
 * sleep until all are there, and then stay awake. */
static bool meet_for_bulk(const qd_world *world, uint64_t n_bytes) {
    if (n_bytes >= BULK_BYTES) qd_largest(world, 0);
    return n_bytes >= BULK_BYTES;
}

static void finish(MPI_Request *request, bool is_bulk) {
    for (int is_done = false; is_bulk && !is_done; sched_yield())
        MPI_Test(request, &is_done, MPI_STATUS_IGNORE);
    qd_wait(request);
}

void qd_combine(const qd_world *world, void *values, uint64_t n_values, MPI_Datatype type, MPI_Op operation) {
    int value_bytes;
    MPI_Type_size(type, &value_bytes);
    bool is_bulk = meet_for_bulk(world, n_values * (uint64_t)value_bytes);
    /* In pieces, because MPI allocates copies of what it reduces. */
    for (uint64_t done = 0, n; done < n_values; done += n) {
        n = qd_min(n_values - done, 2 * QD_MIB / (uint64_t)value_bytes);
        MPI_Request request;
        MPI_Iallreduce(MPI_IN_PLACE, (char *)values + done * (uint64_t)value_bytes, (int)n, type, operation,
                       world->comm, &request);
        finish(&request, is_bulk);
    }
}

void qd_sum_at(const qd_world *world, int32_t *values, uint64_t n_values, int root) {
    bool is_bulk = meet_for_bulk(world, n_values * sizeof *values);
    for (uint64_t done = 0, n; done < n_values; done += n) {
        n = qd_min(n_values - done, 2 * QD_MIB / sizeof *values);
        MPI_Request request;
        MPI_Ireduce(world->rank == root ? MPI_IN_PLACE : values + done,
                    world->rank == root ? values + done : NULL, (int)n, MPI_INT32_T, MPI_SUM, root,
                    world->comm, &request);
        finish(&request, is_bulk);
    }
}

void qd_broadcast_bytes(const qd_world *world, void *bytes, uint64_t n_bytes, int root) {
    bool is_bulk = meet_for_bulk(world, n_bytes);
    for (uint64_t done = 0, n; done < n_bytes; done += n) {
        n = qd_min(n_bytes - done, 1024 * QD_MIB);
        MPI_Request request;
        MPI_Ibcast((char *)bytes + done, (int)n, MPI_BYTE, root, world->comm, &request);
        finish(&request, is_bulk);
    }
}

qd_status qd_agree(const qd_world *world, qd_status status) {
    uint64_t weight = (uint64_t)(world->size - world->rank) | (uint64_t)(status != QD_STOPPED) << 32;
    uint32_t from_last = (uint32_t)qd_largest(world, status == QD_OK ? 0 : weight);
    if (from_last == 0) return status;
    struct {
        qd_status status;
        char message[QD_MESSAGE_BYTES];
    } verdict = {.status = status};
    snprintf(verdict.message, sizeof verdict.message, "%s", qd_message());
    qd_broadcast_bytes(world, &verdict, sizeof verdict, world->size - (int)from_last);
    qd_set_message("%s", verdict.message);
    return verdict.status == QD_OK ? QD_FAILED : verdict.status;
}

qd_status qd_broadcast(const qd_world *world, qd_text *bytes) {
    uint64_t length = qd_largest(world, world->rank == 0 ? bytes->length : 0);
    if (world->rank != 0) qd_text_repeat(bytes, '\0', length);
    QD_TRY(qd_agree(world, qd_text_status(bytes)));
    qd_broadcast_bytes(world, bytes->data, length, 0);
    return QD_OK;
}

qd_status qd_gather_timesheets(const qd_world *world, double **seconds) {
    uint64_t n_figures = (uint64_t)world->size * QD_N_ACTIVITIES;
    *seconds = calloc(n_figures, sizeof **seconds);
    QD_TRY(qd_agree(world, *seconds ? QD_OK : qd_fail_memory()));
    qd_read_timesheet(*seconds + (size_t)world->rank * QD_N_ACTIVITIES);
    qd_combine(world, *seconds, n_figures, MPI_DOUBLE, MPI_SUM);
    return QD_OK;
}

void qd_abandon(const qd_world *world, const char *message) {
    if (world->report_fatal) world->report_fatal(message);
    if (world->is_thread_safe && !qd_launcher_ends_jobs()) MPI_Abort(world->comm, QD_FAILED);
    _exit(QD_FAILED);
}
