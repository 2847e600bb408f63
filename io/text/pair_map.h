/* A hash table from pairs of numbers to numbers. */
#ifndef QD_PAIR_MAP_H
#define QD_PAIR_MAP_H

#include "status.h"

#include <stddef.h>
#include <stdint.h>

#define QD_NO_ID UINT32_MAX

/* Starts as zeros. */
typedef struct {
    struct qd_pair_slot *slots;
    size_t count, capacity;
} qd_pair_map;

/* Replaces an earlier value. `value` is not QD_NO_ID. */
qd_status qd_pair_map_set(qd_pair_map *map, uint32_t left, uint32_t right, uint32_t value);

/* QD_NO_ID if the pair is absent. */
uint32_t qd_pair_map_get(const qd_pair_map *map, uint32_t left, uint32_t right);

void qd_pair_map_free(qd_pair_map *map);

#endif
