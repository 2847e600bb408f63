/* --io-hint: keys and values that are handed to MPI-IO as they are. Local. */
#ifndef QD_HINTS_H
#define QD_HINTS_H

#include "arena.h"

#include <mpi.h>
#include <stdint.h>

typedef struct {
    char key[MPI_MAX_INFO_KEY], value[MPI_MAX_INFO_VAL];
} qd_hint;

/* Starts as zeros. */
typedef struct {
    QD_LIST(qd_hint) list;
    uint64_t stripe_bytes; /* striping_unit, the one that qdist heeds too; or 0 */
} qd_hints;

/* Takes KEY=VALUE, and needs no MPI yet. The last value of a key holds. */
qd_status qd_hints_add(qd_hints *hints, const char *text);
qd_status qd_hints_set_stripe(qd_hints *hints, uint64_t n_bytes);

/* The caller frees it with MPI_Info_free. */
MPI_Info qd_hints_info(const qd_hints *hints);

/* A qd_file_creator, whose context is the hints. */
qd_status qd_hints_create_file(const void *hints, const char *path, const char *label);

#define QD_STRIPE_HINT "striping_unit"

#endif
