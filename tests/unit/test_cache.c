#include "arithmetic.h"
#include "cache.h"
#include "harness.h"
#include "samples.h"

#include <inttypes.h>
#include <malloc.h>
#include <math.h>
#include <pthread.h>
#include <string.h>

enum { BATCH = 100, MAX_ROW_BYTES = 67, N_THREADS = 4 };
#define HUGE_TABLE ((uint64_t)1 << 40)

typedef struct {
    qd_cache *cache;
    uint64_t row_bytes, seed, dice, n_wrong;
    uint64_t first, n_rows; /* of the ids that it asks for */
    bool is_zipf;
} client;

static void make_row(uint64_t id, uint64_t n_bytes, uint8_t *row) {
    for (uint64_t i = 0; i < n_bytes; i++) row[i] = (uint8_t)((qd_scramble(id) >> i % 8 * 8) + i);
}

static uint64_t next_id(client *c) {
    uint64_t bits = random_bits(&c->seed);
    return c->first +
           (c->is_zipf ? (uint64_t)pow((double)c->n_rows, (double)bits * 0x1p-64) : bits % c->n_rows);
}

/* Returns the hit rate. */
static double ask(client *c, size_t n_ids) {
    uint64_t ids[BATCH], missed_ids[BATCH], n_hits = 0;
    uint32_t missed[BATCH];
    uint8_t rows[BATCH * MAX_ROW_BYTES], expected[MAX_ROW_BYTES];
    for (size_t done = 0; done < n_ids; done += BATCH) {
        for (size_t i = 0; i < BATCH; i++) ids[i] = next_id(c);
        size_t n_missed = qd_cache_find(c->cache, ids, BATCH, rows, missed);
        for (size_t i = 0; i < n_missed; i++)
            make_row(ids[missed[i]], c->row_bytes, rows + missed[i] * c->row_bytes);
        for (size_t i = 0; i < BATCH; i++) {
            make_row(ids[i], c->row_bytes, expected);
            c->n_wrong += memcmp(expected, rows + i * c->row_bytes, c->row_bytes) != 0;
        }
        for (size_t i = 0; i < n_missed; i++) {
            missed_ids[i] = ids[missed[i]];
            make_row(missed_ids[i], c->row_bytes, rows + i * c->row_bytes);
        }
        qd_cache_offer(c->cache, missed_ids, n_missed, rows, &c->dice);
        n_hits += BATCH - n_missed;
    }
    return (double)n_hits / (double)n_ids;
}

static client open_client(uint64_t budget_bytes, uint64_t n_table_rows, uint64_t row_bytes) {
    client c = {.row_bytes = row_bytes, .seed = 1, .n_rows = n_table_rows};
    CHECK_OK(qd_cache_open(budget_bytes, n_table_rows, row_bytes, &c.cache));
    return c;
}

static void close_client(client *c) {
    CHECK(c->n_wrong == 0);
    qd_cache_close(c->cache);
}

static void memory_follows_the_budget_and_not_the_table(void) {
    for (uint64_t budget = 0; budget < 64 * QD_MIB; budget = budget * 3 + 7) {
        unit_context("%" PRIu64 " bytes", budget);
        client c = open_client(budget, HUGE_TABLE, 256);
        CHECK(c.cache || budget < 4096);
        if (!c.cache) continue;
        qd_cache_size size = qd_cache_measure(c.cache);
        CHECK(size.n_bytes <= budget && size.n_rows == 0);
        CHECK(malloc_usable_size(c.cache) < size.n_bytes + 65536);
        CHECK(budget < 65536 || size.max_rows * 256 > budget * 9 / 10);
        close_client(&c);
    }
}

static void a_table_that_fits_is_held_whole_in_little_more_than_its_size(void) {
    static const uint64_t row_sizes[] = {1, 7, 8, 64, MAX_ROW_BYTES};
    for (size_t i = 0; i < QD_COUNT(row_sizes); i++) {
        unit_context("rows of %" PRIu64 " bytes", row_sizes[i]);
        client c = open_client(UINT64_MAX, 1000, row_sizes[i]);
        ask(&c, 20000);
        CHECK(ask(&c, 2000) == 1);
        CHECK(qd_cache_measure(c.cache).n_rows == 1000 && qd_cache_measure(c.cache).max_rows < 1400);
        close_client(&c);
    }
}

static void zipf_hits_nearly_as_often_as_the_best_choice_of_rows(void) {
    client c = open_client(100000, 1000000, 8);
    c.is_zipf = true;
    ask(&c, 500000);
    double best = log((double)qd_cache_measure(c.cache).max_rows + 1) / log(1000000), rate = ask(&c, 200000);
    unit_context("%.3f of %.3f", rate, best);
    CHECK(rate > 0.92 * best);
    close_client(&c);
}

static void it_follows_a_changed_hot_set_and_keeps_it_through_a_scan(void) {
    client c = open_client(100000, HUGE_TABLE, 8);
    uint64_t max_rows = qd_cache_measure(c.cache).max_rows;
    c.n_rows = max_rows * 3 / 4;
    for (int phase = 0; phase < 4; phase++) {
        c.first = phase * (HUGE_TABLE / 4);
        ask(&c, 50 * max_rows);
        double rate = ask(&c, 2000);
        unit_context("phase %d: %.3f", phase, rate);
        CHECK(rate > 0.9);
    }
    client scan = {.cache = c.cache, .row_bytes = 8, .n_rows = HUGE_TABLE};
    ask(&scan, 2 * max_rows);
    CHECK(ask(&c, 2000) > 0.85);
    close_client(&c);
}

static void *ask_often(void *c) {
    ask(c, 200000);
    return NULL;
}

/* With one set, every reader races every writer. */
static void threads_never_see_a_torn_row(void) {
    client shared = open_client(1000, 24, 64), clients[N_THREADS];
    pthread_t threads[N_THREADS];
    for (size_t i = 0; i < N_THREADS; i++) {
        clients[i] = shared;
        clients[i].seed = clients[i].dice = qd_scramble(i + 1);
        CHECK(pthread_create(&threads[i], NULL, ask_often, &clients[i]) == 0);
    }
    for (size_t i = 0; i < N_THREADS; i++)
        CHECK(pthread_join(threads[i], NULL) == 0 && clients[i].n_wrong == 0);
    CHECK(ask(&shared, 2000) > 0.2);
    close_client(&shared);
}

const unit_case unit_cases[] = {
    UNIT_CASE(memory_follows_the_budget_and_not_the_table),
    UNIT_CASE(a_table_that_fits_is_held_whole_in_little_more_than_its_size),
    UNIT_CASE(zipf_hits_nearly_as_often_as_the_best_choice_of_rows),
    UNIT_CASE(it_follows_a_changed_hot_set_and_keeps_it_through_a_scan),
    UNIT_CASE(threads_never_see_a_torn_row),
    {0},
};
