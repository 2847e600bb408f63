#include "launcher.h"

#include "arithmetic.h"

#include <mpi.h>
#include <stdlib.h>
#include <unistd.h>

static long number_in(const char *variable, long otherwise) {
    const char *value = getenv(variable);
    return value ? strtol(value, NULL, 10) : otherwise;
}

int qd_launcher_rank(void) {
    return (int)number_in("OMPI_COMM_WORLD_RANK", number_in("PMIX_RANK", number_in("PMI_RANK", -1)));
}

/* As against a process that a task started. */
static bool is_slurm_task(void) {
    return number_in("SLURM_TASK_PID", 0) == getpid();
}

/* 0 unless srun is the launcher. Its variables also reach the ranks of launchers that start their daemons
 * with it, and the commands typed into `srun --pty bash`. */
static long count_srun_tasks(void) {
    long n_tasks = number_in("SLURM_STEP_NUM_TASKS", 0);
    bool has_other_launcher =
        getenv("OMPI_COMM_WORLD_SIZE") || getenv("FLUX_JOB_ID") || number_in("PMI_SIZE", n_tasks) != n_tasks;
    bool is_typed = getenv("SLURM_PTY_PORT") && !is_slurm_task();
    return has_other_launcher || is_typed ? 0 : n_tasks;
}

bool qd_is_alone(void) {
    long n_tasks = count_srun_tasks();
    return n_tasks == 1 ? !getenv("PMIX_RANK") : n_tasks == 0 && qd_launcher_rank() < 0;
}

bool qd_is_on_one_host(void) {
    long size = number_in("OMPI_COMM_WORLD_SIZE", 0);
    if (size) return number_in("OMPI_COMM_WORLD_LOCAL_SIZE", 0) == size;
    return count_srun_tasks() ? number_in("SLURM_STEP_NUM_NODES", 0) == 1 : qd_launcher_rank() < 0;
}

bool qd_is_under_hydra(void) {
    return getenv("MPI_LOCALNRANKS") && getenv("PMI_RANK");
}

/* srun does so only through its PMIx plug-in. */
bool qd_launcher_ends_jobs(void) {
    return count_srun_tasks() <= 1 || getenv("PMIX_RANK");
}

#if defined(OPEN_MPI) && OMPI_MAJOR_VERSION < 5
#define SRUN_OPTION "--mpi=pmix"

/* Without PMIx, this Open MPI aborts unless it was built with one of the components for Slurm's older PMI. */
static bool would_init_abort(void) {
    static const char *const settings[] = {"pmix_s1_priority", "pmix_s2_priority", "pmix_cray_major_version"};
    int provided, index;
    if (getenv("PMIX_RANK") || MPI_T_init_thread(MPI_THREAD_FUNNELED, &provided) != MPI_SUCCESS) return false;
    /* The tool interface stays open, because closing it would unload what MPI_Init needs. */
    for (size_t i = 0; i < QD_COUNT(settings); i++)
        if (MPI_T_cvar_get_index(settings[i], &index) == MPI_SUCCESS) return false;
    return true;
}
#else
#define SRUN_OPTION "--mpi=pmix (--mpi=pmi2 for MPICH and its relatives)"

static bool would_init_abort(void) {
    return false;
}
#endif

qd_status qd_check_connected(int world_size, int *rank) {
    long n_tasks = count_srun_tasks();
    if (n_tasks <= 1 || !(world_size ? world_size == 1 : would_init_abort())) return QD_OK;
    /* Where tasks run scripts, task 0 may never call qdist. */
    *rank = is_slurm_task() ? (int)number_in("SLURM_PROCID", 0) : 0;
    return qd_fail_usage("srun started %ld copies that MPI cannot connect; give srun the option " SRUN_OPTION
                         ", or use mpirun. If they are meant to be separate jobs, unset SLURM_STEP_NUM_TASKS",
                         n_tasks);
}
