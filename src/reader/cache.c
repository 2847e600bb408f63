/* A set-associative cache that evicts the least frequently used row.
 *
 * A row's id chooses a set of WAYS places. Each place counts its hits, and a newcomer takes the one with the
 * fewest. Only one miss in ADMISSION_ODDS is let in, so a row that comes once rarely costs a copy or a place,
 * and a frequent one soon gets in. A set halves its counts after every AGING_PERIOD newcomers, and so forgets
 * rows that are no longer asked for as fast as misses arrive.
 *
 * Each set is a sequence lock. A hit on a row whose count is full writes nothing, so cores share the hottest
 * rows without contention. Whoever meets a writer treats the row as missing, or drops its offer. */
#include "cache.h"

#include "arena.h"
#include "arithmetic.h"
#include "prefetch.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { WAYS = 8, MAX_COUNT = 15, ADMISSION_ODDS = 8, AGING_PERIOD = 8 };
enum { LINE_BYTES = 64, HUGE_PAGE_BYTES = 2 << 20, GROUP_IDS = 512, AHEAD_IDS = 32 };

#define LOAD(place) atomic_load_explicit(&(place), memory_order_relaxed)
#define STORE(place, value) atomic_store_explicit(&(place), value, memory_order_relaxed)

/* Rows are copied as atomic words, since a reader may overlap a writer before it learns of that. */
typedef _Atomic uint64_t word;

typedef struct {
    word version;    /* odd while a place is being rewritten */
    word keys[WAYS]; /* id + 1, or 0 in an empty place */
    _Atomic uint8_t counts[WAYS];
} row_set;

struct qd_cache {
    row_set *sets;
    word *rows;
    uint64_t n_sets, row_bytes, row_words, n_bytes;
    word n_rows;
};

/* Hits fall all over the rows, and small pages would make most of them miss the TLB. */
static void ask_for_huge_pages(char *bytes, uint64_t n_bytes) {
    uint64_t n_skipped = -(uintptr_t)bytes % HUGE_PAGE_BYTES;
    if (n_bytes > n_skipped)
        madvise(bytes + n_skipped, (n_bytes - n_skipped) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, MADV_HUGEPAGE);
}

qd_status qd_cache_open(uint64_t budget_bytes, uint64_t n_table_rows, uint64_t row_bytes, qd_cache **cache) {
    *cache = NULL;
    uint64_t row_words = qd_ceil_div(row_bytes, sizeof(word)), fixed_bytes = sizeof **cache + LINE_BYTES;
    uint64_t set_bytes = sizeof(row_set) + WAYS * row_words * sizeof(word);
    if (row_bytes == 0 || n_table_rows == 0 || budget_bytes < fixed_bytes + set_bytes) return QD_OK;
    /* Consecutive ids spread almost evenly, so with two spare places a set the whole table fits. */
    uint64_t n_sets = qd_min((budget_bytes - fixed_bytes) / set_bytes, qd_ceil_div(n_table_rows, WAYS - 2));
    n_sets = qd_min(n_sets, UINT32_MAX);
    uint64_t n_bytes = fixed_bytes + n_sets * set_bytes;
    QD_NEED(*cache = calloc(1, n_bytes));
    ask_for_huge_pages((char *)*cache, n_bytes);
    char *start = (char *)(*cache + 1);
    word *rows = (word *)(start + -(uintptr_t)start % LINE_BYTES);
    **cache = (qd_cache){.sets = (row_set *)(rows + n_sets * WAYS * row_words),
                         .rows = rows,
                         .n_sets = n_sets,
                         .row_bytes = row_bytes,
                         .row_words = row_words,
                         .n_bytes = n_bytes};
    return QD_OK;
}

void qd_cache_close(qd_cache *cache) {
    free(cache);
}

qd_cache_size qd_cache_measure(const qd_cache *cache) {
    return (qd_cache_size){
        .n_rows = LOAD(cache->n_rows), .max_rows = cache->n_sets * WAYS, .n_bytes = cache->n_bytes};
}

/* Fibonacci hashing. */
static row_set *set_of(const qd_cache *cache, uint64_t id) {
    return &cache->sets[((id * 0x9E3779B97F4A7C15u) >> 32) * cache->n_sets >> 32];
}

static word *row_of(const qd_cache *cache, const row_set *set, size_t way) {
    return cache->rows + ((size_t)(set - cache->sets) * WAYS + way) * cache->row_words;
}

/* WAYS if no place has the key. It has no branches, which would be mispredicted. */
static size_t way_of(const row_set *set, uint64_t key) {
    unsigned matches = 1U << WAYS;
#pragma GCC unroll 8
    for (size_t way = 0; way < WAYS; way++) matches |= (unsigned)(LOAD(set->keys[way]) == key) << way;
    return (size_t)__builtin_ctz(matches);
}

static void load_row(const word *from, char *to, uint64_t n_bytes) {
    uint64_t n_words = n_bytes / sizeof(word), value;
#pragma GCC unroll 8
    for (uint64_t i = 0; i < n_words; i++) {
        value = LOAD(from[i]);
        memcpy(to + i * sizeof value, &value, sizeof value);
    }
    if (n_bytes % sizeof(word) == 0) return;
    uint64_t last = LOAD(from[n_words]);
    memcpy(to + n_words * sizeof last, &last, n_bytes % sizeof last);
}

static void store_row(const char *from, word *to, uint64_t n_bytes) {
    uint64_t n_words = n_bytes / sizeof(word), value;
#pragma GCC unroll 8
    for (uint64_t i = 0; i < n_words; i++) {
        memcpy(&value, from + i * sizeof value, sizeof value);
        STORE(to[i], value);
    }
    if (n_bytes % sizeof(word) == 0) return;
    uint64_t last = 0;
    memcpy(&last, from + n_words * sizeof last, n_bytes % sizeof last);
    STORE(to[n_words], last);
}

static bool copy_out(const qd_cache *cache, row_set *set, size_t way, uint64_t id, char *row) {
    uint64_t version = atomic_load_explicit(&set->version, memory_order_acquire);
    if (version % 2 != 0 || LOAD(set->keys[way]) != id + 1) return false;
    load_row(row_of(cache, set, way), row, cache->row_bytes);
    atomic_thread_fence(memory_order_acquire);
    if (LOAD(set->version) != version) return false;
    /* A count that is lost in a race does no harm. */
    uint8_t count = LOAD(set->counts[way]);
    if (count < MAX_COUNT) STORE(set->counts[way], count + 1);
    return true;
}

typedef struct {
    row_set *set;
    uint32_t way, place;
} hit;

/* Each step is taken for a group of ids at once and fetches ahead, so that their waits for memory overlap.
 * Hits and misses are sorted apart without a branch, which would be mispredicted. */
size_t qd_cache_find(qd_cache *cache, const uint64_t *ids, size_t n_ids, void *rows, uint32_t *missed) {
    size_t n_missed = 0;
    for (size_t first = 0; first < n_ids; first += GROUP_IDS) {
        hit hits[GROUP_IDS];
        size_t n_hits = 0;
        for (size_t i = first; i < qd_min(first + GROUP_IDS, n_ids); i++) {
            if (i + AHEAD_IDS < n_ids) qd_prefetch(set_of(cache, ids[i + AHEAD_IDS]), sizeof(row_set));
            row_set *set = set_of(cache, ids[i]);
            size_t way = way_of(set, ids[i] + 1);
            hits[n_hits] = (hit){.set = set, .way = (uint32_t)way, .place = (uint32_t)i};
            missed[n_missed] = (uint32_t)i;
            n_hits += way < WAYS;
            n_missed += way == WAYS;
        }
        for (size_t i = 0, n_fetched = 0; i < n_hits; i++) {
            for (; n_fetched < qd_min(i + AHEAD_IDS, n_hits); n_fetched++)
                qd_prefetch(row_of(cache, hits[n_fetched].set, hits[n_fetched].way), cache->row_bytes);
            hit h = hits[i];
            if (!copy_out(cache, h.set, h.way, ids[h.place], (char *)rows + h.place * cache->row_bytes))
                missed[n_missed++] = h.place;
        }
    }
    return n_missed;
}

static size_t least_used_way(const row_set *set) {
    size_t least = 0;
    for (size_t way = 1; way < WAYS; way++)
        if (LOAD(set->counts[way]) < LOAD(set->counts[least])) least = way;
    return least;
}

static void admit(qd_cache *cache, row_set *set, uint64_t id, const char *row) {
    uint64_t version = LOAD(set->version);
    if (version % 2 != 0 || way_of(set, id + 1) < WAYS) return;
    if (!atomic_compare_exchange_strong(&set->version, &version, version + 1)) return;
    atomic_thread_fence(memory_order_release);
    size_t way = way_of(set, 0);
    if (way < WAYS)
        atomic_fetch_add_explicit(&cache->n_rows, 1, memory_order_relaxed);
    else
        way = least_used_way(set);
    for (size_t i = 0; version / 2 % AGING_PERIOD == 0 && i < WAYS; i++)
        STORE(set->counts[i], LOAD(set->counts[i]) / 2);
    STORE(set->keys[way], id + 1);
    STORE(set->counts[way], 0);
    store_row(row, row_of(cache, set, way), cache->row_bytes);
    atomic_store_explicit(&set->version, version + 2, memory_order_release);
}

void qd_cache_offer(qd_cache *cache, const uint64_t *ids, size_t n_ids, const void *rows,
                    uint64_t *random_state) {
    bool has_room = LOAD(cache->n_rows) < cache->n_sets * WAYS;
    for (size_t i = 0; i < n_ids; i++) {
        row_set *set = set_of(cache, ids[i]);
        /* A set fills in order. */
        if (qd_scramble(++*random_state) % ADMISSION_ODDS == 0 ||
            (has_room && LOAD(set->keys[WAYS - 1]) == 0))
            admit(cache, set, ids[i], (const char *)rows + i * cache->row_bytes);
    }
}
