/* lookup ARCHIVE IDS BATCH CACHE_BYTES ROWS: reads rows of the first tensor through libqdist, BATCH a call.
 *
 * IDS is a file of 64-bit ids, whose first half only warms up. It prints the CPU seconds of a row in the
 * second half, and their hit rate. ROWS gets the last batch. */
#include "qdist.h"

#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>

typedef struct {
    qdist_reader *reader;
    size_t n_batch_ids, batch_bytes;
    void *rows;
} client;

static void check(qdist_status status) {
    if (status != QDIST_OK) errx(1, "%s", qdist_message());
}

static int64_t *read_ids(const char *path, size_t *n_ids) {
    struct stat info;
    FILE *file = fopen(path, "rb");
    if (!file || fstat(fileno(file), &info) != 0) err(1, "%s", path);
    *n_ids = (size_t)info.st_size / sizeof(int64_t);
    int64_t *ids = calloc(*n_ids, sizeof *ids);
    if (!ids || fread(ids, sizeof *ids, *n_ids, file) != *n_ids) err(1, "%s", path);
    fclose(file);
    return ids;
}

static qdist_cache_info look_up(const client *c, const int64_t *ids, size_t n_ids) {
    for (size_t at = 0; at < n_ids; at += c->n_batch_ids)
        check(qdist_read_rows(c->reader, ids + at, c->n_batch_ids, c->rows, c->batch_bytes));
    qdist_cache_info cache = {sizeof cache};
    check(qdist_describe_cache(c->reader, &cache));
    return cache;
}

int main(int argc, char **argv) {
    if (argc != 6) errx(2, "takes ARCHIVE IDS BATCH CACHE_BYTES ROWS");
    size_t n_ids;
    int64_t *ids = read_ids(argv[2], &n_ids);
    client c = {.n_batch_ids = strtoull(argv[3], NULL, 10)};
    if (c.n_batch_ids == 0 || n_ids / 2 % c.n_batch_ids != 0) errx(2, "BATCH must divide half of the ids");

    qdist_archive *archive;
    qdist_tensor_info info = {sizeof info};
    qdist_reader_options options = {sizeof options, .cache_bytes = strtoull(argv[4], NULL, 10)};
    check(qdist_open(argv[1], NULL, &archive));
    check(qdist_describe_tensor(archive, 0, &info));
    check(qdist_reader_open(archive, 0, &options, &c.reader));
    c.batch_bytes = c.n_batch_ids * info.row_values * sizeof(float);
    if (!(c.rows = malloc(c.batch_bytes))) err(1, "a batch");

    size_t n_timed = n_ids / 2;
    qdist_cache_info before = look_up(&c, ids, n_timed);
    clock_t started = clock();
    qdist_cache_info after = look_up(&c, ids + n_timed, n_timed);
    double seconds = (double)(clock() - started) / CLOCKS_PER_SEC;
    printf("%g %g\n", seconds / (double)n_timed, (double)(after.n_hits - before.n_hits) / (double)n_timed);

    FILE *file = fopen(argv[5], "wb");
    if (!file || fwrite(c.rows, c.batch_bytes, 1, file) != 1 || fclose(file) != 0) err(1, "%s", argv[5]);
    free(c.rows);
    free(ids);
    qdist_reader_close(c.reader);
    qdist_close(archive);
    return 0;
}
