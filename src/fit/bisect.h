/* Balanced 2-means: splits points into two groups of given sizes. */
#ifndef QD_BISECT_H
#define QD_BISECT_H

#include "table.h"

/* The most that qd_bisect allocates. */
uint64_t qd_bisect_bytes(qd_extent points);

/* Sorts `items`, which are rows of `points`, along the line between two means, so that a cut anywhere gives
 * two groups. The means come from a sample that `seed` picks. It reads each point once more. */
qd_status qd_bisect(const qd_table *points, uint32_t *items, uint64_t n_items, uint64_t seed);

#endif
