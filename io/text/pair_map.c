/* Linear probing, in a power of two of slots of which at most half are used. */
#include "pair_map.h"

#include "arena.h"

#include <stdlib.h>

enum { FIRST_CAPACITY = 64 };

struct qd_pair_slot {
    uint32_t left, right;
    uint32_t value_plus_one; /* 0 in a free slot */
};

static struct qd_pair_slot *find_slot(const qd_pair_map *map, uint32_t left, uint32_t right) {
    uint64_t hash = (left * 0x9E3779B97F4A7C15U + right) * 0xD6E8FEB86659FD93U;
    for (size_t i = hash >> 32;; i++) {
        struct qd_pair_slot *slot = &map->slots[i & (map->capacity - 1)];
        if (!slot->value_plus_one || (slot->left == left && slot->right == right)) return slot;
    }
}

static qd_status grow(qd_pair_map *map) {
    qd_pair_map larger = {.count = map->count,
                          .capacity = map->capacity ? 2 * map->capacity : FIRST_CAPACITY};
    QD_NEED(larger.slots = calloc(larger.capacity, sizeof *larger.slots));
    for (size_t i = 0; i < map->capacity; i++) {
        struct qd_pair_slot slot = map->slots[i];
        if (slot.value_plus_one) *find_slot(&larger, slot.left, slot.right) = slot;
    }
    free(map->slots);
    *map = larger;
    return QD_OK;
}

qd_status qd_pair_map_set(qd_pair_map *map, uint32_t left, uint32_t right, uint32_t value) {
    if (2 * map->count >= map->capacity) QD_TRY(grow(map));
    struct qd_pair_slot *slot = find_slot(map, left, right);
    map->count += !slot->value_plus_one;
    *slot = (struct qd_pair_slot){.left = left, .right = right, .value_plus_one = value + 1};
    return QD_OK;
}

uint32_t qd_pair_map_get(const qd_pair_map *map, uint32_t left, uint32_t right) {
    return map->count ? find_slot(map, left, right)->value_plus_one - 1 : QD_NO_ID;
}

void qd_pair_map_free(qd_pair_map *map) {
    free(map->slots);
    *map = (qd_pair_map){0};
}
