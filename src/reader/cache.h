/* Keeps frequent rows of one table within a byte budget. Any number of threads may use it, and none waits. */
#ifndef QD_CACHE_H
#define QD_CACHE_H

#include "status.h"

#include <stddef.h>
#include <stdint.h>

typedef struct qd_cache qd_cache;

typedef struct {
    uint64_t n_rows, max_rows, n_bytes;
} qd_cache_size;

/* Leaves *cache NULL, without failing, if the budget is too small for one. */
qd_status qd_cache_open(uint64_t budget_bytes, uint64_t n_table_rows, uint64_t row_bytes, qd_cache **cache);
void qd_cache_close(qd_cache *cache);

qd_cache_size qd_cache_measure(const qd_cache *cache);

/* Copies the rows that it holds to their places in `rows`. Returns how many it lacks, and lists their places
 * in `missed`, which has room for all, in any order. */
size_t qd_cache_find(qd_cache *cache, const uint64_t *ids, size_t n_ids, void *rows, uint32_t *missed);

/* Shows it rows that it lacked, of which it keeps some. *random_state is any number that belongs to the
 * thread. */
void qd_cache_offer(qd_cache *cache, const uint64_t *ids, size_t n_ids, const void *rows,
                    uint64_t *random_state);

#endif
