/* The likeliest targets of each source word, in memory that does not grow with the table. */
#ifndef QD_LIKELIEST_H
#define QD_LIKELIEST_H

#include "status.h"

#include <stdint.h>

/* A key has the probability's bits above the id, so keys order as Marian's pairs do. */
typedef struct {
    uint64_t *keys;
    uint64_t least_key; /* that could still be among the best */
    uint32_t count, capacity;
} qd_candidates;

typedef struct {
    qd_candidates *sources;
    uint32_t *places; /* by target, while one list is pruned */
    uint64_t n_sources, n_best;
} qd_likeliest;

/* Close it after a failure too. */
qd_status qd_likeliest_open(qd_likeliest *likeliest, uint64_t n_sources, uint64_t n_targets, uint64_t n_best);
void qd_likeliest_close(qd_likeliest *likeliest);

/* A pair that comes again keeps its highest probability. */
qd_status qd_likeliest_add(qd_likeliest *likeliest, uint64_t source, uint64_t target, float probability);

/* Leaves only the ids of each source's best targets as its keys, rising. Returns how many there are in all.
 */
uint64_t qd_likeliest_finish(qd_likeliest *likeliest);

#endif
