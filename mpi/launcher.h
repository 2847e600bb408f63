/* What the environment says of how this process was started. Nothing here needs MPI to be running. */
#ifndef QD_LAUNCHER_H
#define QD_LAUNCHER_H

#include "status.h"

#include <stdbool.h>

/* This process's rank according to its launcher; -1 if there is no launcher. */
int qd_launcher_rank(void);

/* Whether the job is known to have no other process. */
bool qd_is_alone(void);

/* Whether the job is known to have no other host. */
bool qd_is_on_one_host(void);

/* Whether the launcher is MPICH's mpiexec. */
bool qd_is_under_hydra(void);

/* Whether the launcher ends the whole job when one rank exits without MPI_Finalize. */
bool qd_launcher_ends_jobs(void);

/* Fails if srun started several copies that MPI cannot connect, and leaves *rank 0 in the one that should say
 * so. `world_size` is 0 before MPI_Init, which in that case may abort. */
qd_status qd_check_connected(int world_size, int *rank);

#endif
