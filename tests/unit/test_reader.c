/* libqdist on the released archives, which have every scheme. runs/test_lookup.py compares it with restore.
 */
#include "arithmetic.h"
#include "harness.h"
#include "qdist.h"
#include "samples.h"

#include <glob.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define WORKS(call) CHECK((call) == QDIST_OK)
#define REFUSES(call, status, text) CHECK((call) == (status) && strstr(qdist_message(), text))

/* More ids than the library takes in one batch. */
enum { N_IDS = 20000, N_THREADS = 4, CACHE_BYTES = 1500 };

typedef struct {
    qdist_reader *reader;
    qdist_tensor_info info;
    size_t row_bytes;
    const char *all;
} table;

static qdist_archive *open_archive(const char *path) {
    qdist_archive *archive;
    WORKS(qdist_open(path, &(qdist_open_options){sizeof(qdist_open_options), QDIST_VERIFY}, &archive));
    return archive;
}

static table open_table(qdist_archive *archive, size_t index, uint64_t flags, uint64_t cache_bytes) {
    table t = {.info.struct_bytes = sizeof t.info};
    WORKS(qdist_describe_tensor(archive, index, &t.info));
    qdist_reader_options options = {sizeof options, flags, cache_bytes};
    WORKS(qdist_reader_open(archive, index, &options, &t.reader));
    t.row_bytes = t.info.row_values * (flags & QDIST_OWN_DTYPE ? t.info.dtype_bits / 8 : sizeof(float));
    void *all = unit_allocate(t.info.n_rows * t.row_bytes);
    WORKS(qdist_read_all(t.reader, all, t.info.n_rows * t.row_bytes));
    t.all = all;
    return t;
}

/* The archive is closed at once: its reader keeps it alive. */
static table open_tall(const char *path, uint64_t flags, uint64_t cache_bytes) {
    qdist_archive *archive = open_archive(path);
    size_t index = 0;
    WORKS(qdist_find_tensor(archive, "tall", &index));
    table t = open_table(archive, index, flags, cache_bytes);
    qdist_close(archive);
    return t;
}

static void for_tables(uint64_t flags, void (*check)(const table *)) {
    glob_t paths;
    CHECK(glob(DATA_FOLDER "/*.qd", 0, NULL, &paths) == 0 && paths.gl_pathc > 10);
    for (size_t i = 0; i < paths.gl_pathc; i++) {
        qdist_archive *archive = open_archive(paths.gl_pathv[i]);
        /* The archive with stacks has thousands of like tensors, so it is sampled. */
        size_t n_tensors = qdist_tensor_count(archive), step = n_tensors > 1000 ? 97 : 1;
        for (size_t j = 0; j < n_tensors; j += step)
            for (uint64_t cache_bytes = 0; cache_bytes <= CACHE_BYTES; cache_bytes += CACHE_BYTES) {
                unit_context("%s, tensor %zu, %s", paths.gl_pathv[i], j, cache_bytes ? "cached" : "uncached");
                table t = open_table(archive, j, flags, cache_bytes);
                check(&t);
                qdist_reader_close(t.reader);
                unit_release();
            }
        qdist_close(archive);
    }
    globfree(&paths);
}

static int64_t *random_ids(const table *t, size_t n_ids, uint64_t seed) {
    int64_t *ids = unit_allocate(n_ids * sizeof *ids);
    for (size_t i = 0; i < n_ids; i++) ids[i] = (int64_t)(random_bits(&seed) % t->info.n_rows);
    return ids;
}

static bool are_rows(const table *t, const int64_t *ids, size_t n_ids, const char *rows) {
    for (size_t i = 0; i < n_ids; i++)
        if (memcmp(rows + i * t->row_bytes, t->all + ids[i] * t->row_bytes, t->row_bytes) != 0) return false;
    return true;
}

static void check_rows(const table *t) {
    const int64_t *ids = random_ids(t, N_IDS, 1);
    char *rows = unit_allocate(N_IDS * t->row_bytes);
    WORKS(qdist_read_rows(t->reader, ids, N_IDS, rows, N_IDS * t->row_bytes));
    CHECK(are_rows(t, ids, N_IDS, rows));
    for (uint64_t first = 0; first <= t->info.n_rows; first++) {
        uint64_t n_rows = qd_min(t->info.n_rows - first, first % 5 + 1), n_bytes = n_rows * t->row_bytes;
        rows = unit_allocate(n_bytes);
        WORKS(qdist_read_range(t->reader, first, n_rows, rows, n_bytes));
        CHECK(memcmp(rows, t->all + first * t->row_bytes, n_bytes) == 0);
    }
}

static void lists_and_ranges_equal_the_whole_tensor(void) {
    for_tables(0, check_rows);
    for_tables(QDIST_OWN_DTYPE, check_rows);
}

static bool are_pooled(const table *t, const qdist_bags *bags, const float *pooled) {
    size_t n_cols = t->info.row_values;
    for (size_t at = 0; at < bags->n_bags * n_cols; at++) {
        size_t bag = at / n_cols, first = bags->offsets[bag];
        size_t end = bag + 1 < bags->n_bags ? (size_t)bags->offsets[bag + 1] : bags->n_ids;
        float sum = 0;
        for (size_t i = first; i < end; i++)
            sum += (bags->weights ? bags->weights[i] : 1) *
                   ((const float *)t->all)[bags->ids[i] * n_cols + at % n_cols];
        if (pooled[at] != (bags->mode == QDIST_MEAN && end > first ? sum / (float)(end - first) : sum))
            return false;
    }
    return true;
}

static void check_bags(const table *t) {
    static const int64_t offsets[] = {0, 0, 1, 4, 4, 4, 100, N_IDS - 7, N_IDS, N_IDS};
    size_t n_bytes = QD_COUNT(offsets) * t->row_bytes;
    float *pooled = memset(unit_allocate(n_bytes), 0xff, n_bytes);
    qdist_bags bags = {sizeof bags, random_ids(t, N_IDS, 2), N_IDS, offsets, QD_COUNT(offsets)};
    WORKS(qdist_pool(t->reader, &bags, pooled, n_bytes));
    CHECK(are_pooled(t, &bags, pooled));
    bags.weights = gaussian_values(3, 103, QD_F32, 1);
    bags.mode = QDIST_MEAN;
    bags.n_bags = 7;
    bags.n_ids = 103;
    WORKS(qdist_pool(t->reader, &bags, pooled, n_bytes));
    CHECK(are_pooled(t, &bags, pooled));
}

static void bags_are_summed_in_order(void) {
    for_tables(0, check_bags);
}

typedef struct {
    const table *t;
    const int64_t *ids;
    char *rows;
    bool is_right;
} client;

static void *read_often(void *context) {
    client *c = context;
    c->is_right = true;
    for (size_t at = 0; at < N_IDS; at += 10)
        c->is_right &=
            qdist_read_rows(c->t->reader, c->ids + at, 10, c->rows, 10 * c->t->row_bytes) == QDIST_OK &&
            are_rows(c->t, c->ids + at, 10, c->rows);
    return NULL;
}

static void threads_share_a_reader_and_its_cache(void) {
    static const char *const paths[] = {DATA_FOLDER "/tt.qd", DATA_FOLDER "/int4.qd"};
    for (size_t p = 0; p < QD_COUNT(paths); p++) {
        table t = open_tall(paths[p], QDIST_OWN_DTYPE, CACHE_BYTES);
        client clients[N_THREADS];
        pthread_t threads[N_THREADS];
        for (size_t i = 0; i < N_THREADS; i++) {
            clients[i] = (client){&t, random_ids(&t, N_IDS, i), unit_allocate(10 * t.row_bytes)};
            CHECK(pthread_create(&threads[i], NULL, read_often, &clients[i]) == 0);
        }
        for (size_t i = 0; i < N_THREADS; i++)
            CHECK(pthread_join(threads[i], NULL) == 0 && clients[i].is_right);
        qdist_cache_info cache = {sizeof cache};
        WORKS(qdist_describe_cache(t.reader, &cache));
        CHECK(cache.n_hits + cache.n_misses == N_THREADS * N_IDS && cache.n_hits > N_IDS &&
              cache.n_misses > N_IDS);
        CHECK(cache.n_rows == cache.max_rows && cache.n_bytes <= CACHE_BYTES);
        qdist_reader_close(t.reader);
    }
}

typedef struct {
    client client;
    qdist_archive *archive;
} opener;

static void *open_often(void *context) {
    opener *o = context;
    client *c = &o->client;
    size_t index = 0, n_bytes = c->t->info.n_rows * c->t->row_bytes;
    int64_t wrong_id = c->ids[0] + 1000000;
    c->is_right = qdist_find_tensor(o->archive, "tall", &index) == QDIST_OK;
    for (int i = 0; i < 20 && c->is_right; i++) {
        qdist_archive *own = NULL;
        qdist_reader *reader = NULL;
        c->is_right = qdist_reader_open(o->archive, index, NULL, &reader) == QDIST_OK &&
                      qdist_read_all(reader, c->rows, n_bytes) == QDIST_OK &&
                      memcmp(c->rows, c->t->all, n_bytes) == 0 &&
                      qdist_open(DATA_FOLDER "/from-hf.qd", NULL, &own) == QDIST_OK &&
                      qdist_read_rows(reader, &wrong_id, 1, c->rows, n_bytes) == QDIST_OUT_OF_RANGE &&
                      strtoll(strstr(qdist_message(), ": row ") + strlen(": row "), NULL, 10) == wrong_id;
        qdist_reader_close(reader);
        qdist_close(own);
    }
    return NULL;
}

static void threads_open_and_verify_at_once_and_keep_their_own_messages(void) {
    table t = open_tall(DATA_FOLDER "/int4.qd", 0, 0);
    qdist_archive *unread = open_archive(DATA_FOLDER "/int4.qd");
    opener openers[N_THREADS];
    pthread_t threads[N_THREADS];
    for (size_t i = 0; i < N_THREADS; i++) {
        openers[i] = (opener){{&t, random_ids(&t, 1, i), unit_allocate(t.info.n_rows * t.row_bytes)}, unread};
        CHECK(pthread_create(&threads[i], NULL, open_often, &openers[i]) == 0);
    }
    for (size_t i = 0; i < N_THREADS; i++)
        CHECK(pthread_join(threads[i], NULL) == 0 && openers[i].client.is_right);
    qdist_close(unread);
    qdist_reader_close(t.reader);
}

static void wrong_rows_and_buffers_are_refused(void) {
    table t = open_tall(DATA_FOLDER "/int8.qd", 0, 0);
    float row[3];
    REFUSES(qdist_read_rows(t.reader, &(int64_t){131}, 1, row, sizeof row), QDIST_OUT_OF_RANGE,
            "int8.qd: tensor 'tall': row 131");
    REFUSES(qdist_read_rows(t.reader, &(int64_t){-1}, 1, row, sizeof row), QDIST_OUT_OF_RANGE, "row -1");
    REFUSES(qdist_read_range(t.reader, 2, UINT64_MAX, row, sizeof row), QDIST_OUT_OF_RANGE, "131 rows");
    REFUSES(qdist_read_range(t.reader, 0, 1, row, sizeof row - 1), QDIST_INVALID, "12 bytes");
    REFUSES(qdist_read_range(t.reader, 0, 1, NULL, sizeof row), QDIST_INVALID, "NULL");
    REFUSES(qdist_read_rows(t.reader, NULL, 1, row, sizeof row), QDIST_INVALID, "NULL");
    REFUSES(qdist_read_all(NULL, row, sizeof row), QDIST_INVALID, "NULL");
    WORKS(qdist_read_rows(t.reader, NULL, 0, NULL, 0));
    qdist_reader_close(t.reader);
}

static void wrong_bags_are_refused(void) {
    table t = open_tall(DATA_FOLDER "/int8.qd", 0, 0),
          own = open_tall(DATA_FOLDER "/int8.qd", QDIST_OWN_DTYPE, 0);
    static const int64_t wrong_offsets[][3] = {{1, 1, 1}, {0, 2, 1}, {0, 1, 3}, {0, -1, 1}};
    int64_t ids[] = {0, 1};
    float rows[3][3];
    qdist_bags bags = {sizeof bags, ids, 2, NULL, 3};
    for (size_t i = 0; i < QD_COUNT(wrong_offsets); i++) {
        bags.offsets = wrong_offsets[i];
        REFUSES(qdist_pool(t.reader, &bags, *rows, sizeof rows), QDIST_INVALID, "offsets start at 0");
    }
    bags.offsets = (int64_t[]){0, 1, 2};
    REFUSES(qdist_pool(t.reader, &bags, *rows, sizeof rows - 1), QDIST_INVALID, "36 bytes");
    REFUSES(qdist_pool(own.reader, &bags, *rows, sizeof rows), QDIST_INVALID, "F16");
    ids[1] = 131;
    REFUSES(qdist_pool(t.reader, &bags, *rows, sizeof rows), QDIST_OUT_OF_RANGE, "row 131");
    bags.mode = 2;
    REFUSES(qdist_pool(t.reader, &bags, *rows, sizeof rows), QDIST_INVALID, "mode");
    WORKS(qdist_pool(t.reader, &(qdist_bags){sizeof bags}, NULL, 0));
    qdist_reader_close(t.reader);
    qdist_reader_close(own.reader);
}

static void structs_of_other_ages_work(void) {
    const char *path = DATA_FOLDER "/int8.qd";
    qdist_archive *archive;
    struct {
        qdist_open_options known;
        uint64_t later;
    } newer = {{sizeof newer}, 1};
    REFUSES(qdist_open(path, &newer.known, &archive), QDIST_INVALID, "newer library");
    REFUSES(qdist_open(path, &(qdist_open_options){sizeof newer.known, 2}, &archive), QDIST_INVALID, "0x2");
    REFUSES(qdist_open(path, &(qdist_open_options){0}, &archive), QDIST_INVALID, "struct_bytes");
    CHECK(!archive);
    newer.later = 0;
    WORKS(qdist_open(path, &newer.known, &archive));

    qdist_tensor_info infos[2] = {{offsetof(qdist_tensor_info, scheme), .scheme = "untouched"}, {1}};
    WORKS(qdist_describe_tensor(archive, 0, infos));
    CHECK(infos->dtype && strcmp(infos->scheme, "untouched") == 0);
    infos->struct_bytes = sizeof infos;
    WORKS(qdist_describe_tensor(archive, 0, infos));
    CHECK(infos->struct_bytes == sizeof infos && strcmp(infos->scheme, "int8") == 0 &&
          infos[1].struct_bytes == 0);
    qdist_close(archive);
}

static void side_files_are_listed_without_the_form_files(void) {
    qdist_archive *archive = open_archive(DATA_FOLDER "/from-hf.qd"),
                  *other = open_archive(DATA_FOLDER "/none.qd");
    qdist_file_info info = {sizeof info};
    size_t index = 0;
    CHECK(qdist_file_count(archive) == 5 && qdist_fingerprint(archive) != qdist_fingerprint(other));
    WORKS(qdist_find_file(archive, "config.json", &index));
    WORKS(qdist_describe_file(archive, index, &info));
    char *text = unit_allocate(info.n_bytes + 1);
    REFUSES(qdist_read_file(archive, index, text, info.n_bytes - 1), QDIST_INVALID, "config.json");
    WORKS(qdist_read_file(archive, index, text, info.n_bytes));
    CHECK(text[0] == '{' && strlen(text) == info.n_bytes);
    REFUSES(qdist_find_file(archive, ".qdist/hf.json", &index), QDIST_NOT_FOUND, "hf.json");
    REFUSES(qdist_describe_file(archive, 5, &info), QDIST_OUT_OF_RANGE, "5");
    REFUSES(qdist_find_tensor(archive, "absent", &index), QDIST_NOT_FOUND, "absent");
    qdist_reader *reader;
    REFUSES(qdist_reader_open(archive, 3, NULL, &reader), QDIST_OUT_OF_RANGE, "3");
    qdist_close(archive);
    qdist_close(other);
}

const unit_case unit_cases[] = {
    UNIT_CASE(lists_and_ranges_equal_the_whole_tensor),
    UNIT_CASE(bags_are_summed_in_order),
    UNIT_CASE(threads_share_a_reader_and_its_cache),
    UNIT_CASE(threads_open_and_verify_at_once_and_keep_their_own_messages),
    UNIT_CASE(wrong_rows_and_buffers_are_refused),
    UNIT_CASE(wrong_bags_are_refused),
    UNIT_CASE(structs_of_other_ages_work),
    UNIT_CASE(side_files_are_listed_without_the_form_files),
    {0},
};
