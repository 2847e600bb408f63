#include "likeliest.h"

#include "arena.h"
#include "arithmetic.h"

#include <stdlib.h>
#include <string.h>

enum { FIRST_CAPACITY = 8 };

qd_status qd_likeliest_open(qd_likeliest *likeliest, uint64_t n_sources, uint64_t n_targets,
                            uint64_t n_best) {
    QD_NEED(likeliest->sources = calloc(n_sources, sizeof *likeliest->sources));
    likeliest->n_sources = n_sources;
    likeliest->n_best = qd_min(n_best, n_targets);
    QD_NEED(likeliest->places = calloc(n_targets, sizeof *likeliest->places));
    return QD_OK;
}

void qd_likeliest_close(qd_likeliest *likeliest) {
    for (uint64_t i = 0; i < likeliest->n_sources; i++) free(likeliest->sources[i].keys);
    free(likeliest->sources);
    free(likeliest->places);
}

/* A place that an earlier list left behind does not point at its target, so none need be cleared. */
static void merge_repeats(qd_candidates *list, uint32_t *places) {
    uint32_t n_kept = 0;
    for (uint32_t i = 0; i < list->count; i++) {
        uint64_t key = list->keys[i];
        uint32_t target = (uint32_t)key, place = places[target];
        if (place < n_kept && (uint32_t)list->keys[place] == target) {
            list->keys[place] = qd_max(list->keys[place], key);
        } else {
            places[target] = n_kept;
            list->keys[n_kept++] = key;
        }
    }
    list->count = n_kept;
}

static void swap(uint64_t *a, uint64_t *b) {
    uint64_t first = *a;
    *a = *b;
    *b = first;
}

/* Quickselect: afterwards the keys before `place` are greater than the one there. All differ. */
static void put_greater_first(uint64_t *keys, size_t count, size_t place) {
    for (size_t start = 0, end = count; end - start > 1;) {
        swap(&keys[start + qd_scramble(end) % (end - start)], &keys[end - 1]);
        size_t split = start;
        for (size_t i = start; i < end - 1; i++) {
            swap(&keys[i], &keys[split]);
            split += keys[split] > keys[end - 1];
        }
        swap(&keys[split], &keys[end - 1]);
        if (split == place) return;
        if (split < place)
            start = split + 1;
        else
            end = split;
    }
}

static void prune(const qd_likeliest *likeliest, qd_candidates *list) {
    merge_repeats(list, likeliest->places);
    if (list->count <= likeliest->n_best) return;
    put_greater_first(list->keys, list->count, likeliest->n_best);
    list->count = (uint32_t)likeliest->n_best;
    list->least_key = list->keys[list->count] + 1;
}

qd_status qd_likeliest_add(qd_likeliest *likeliest, uint64_t source, uint64_t target, float probability) {
    qd_candidates *list = &likeliest->sources[source];
    uint32_t bits = 0;
    if (probability > 0) memcpy(&bits, &probability, sizeof bits);
    uint64_t key = (uint64_t)bits << 32 | target;
    if (key < list->least_key) return QD_OK;
    uint64_t most = likeliest->n_best + likeliest->n_best / 2 + FIRST_CAPACITY;
    if (list->count == most) prune(likeliest, list);
    if (list->count == list->capacity) {
        uint64_t capacity = qd_min(most, qd_max(FIRST_CAPACITY, 2 * (uint64_t)list->capacity));
        uint64_t *keys = realloc(list->keys, capacity * sizeof *keys);
        QD_NEED(keys);
        list->keys = keys;
        list->capacity = (uint32_t)capacity;
    }
    list->keys[list->count++] = key;
    return QD_OK;
}

static int compare_keys(const void *a, const void *b) {
    uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;
    return (x > y) - (x < y);
}

uint64_t qd_likeliest_finish(qd_likeliest *likeliest) {
    uint64_t n_kept = 0;
    for (qd_candidates *list = likeliest->sources; list < likeliest->sources + likeliest->n_sources; list++) {
        prune(likeliest, list);
        for (uint32_t i = 0; i < list->count; i++) list->keys[i] = (uint32_t)list->keys[i];
        if (list->count) qsort(list->keys, list->count, sizeof *list->keys, compare_keys);
        n_kept += list->count;
    }
    return n_kept;
}
