#include "bisect.h"

#include "arena.h"
#include "arithmetic.h"

#include <cblas.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SAMPLE_POINTS = 1024, SAMPLE_FLOATS = 1 << 19, POWER_ITERATIONS = 2, MEANS_ITERATIONS = 4 };

typedef struct {
    const qd_table *points;
    uint64_t n_sampled;
    float *sample, *weights, *mean, *direction;
} bisection;

static uint64_t sample_points(qd_extent points) {
    return qd_min(points.n_rows, qd_max(2, qd_min(MAX_SAMPLE_POINTS, SAMPLE_FLOATS / points.n_cols)));
}

uint64_t qd_bisect_bytes(qd_extent points) {
    /* qsort may copy the keys. */
    return 2 * points.n_rows * sizeof(uint64_t) +
           (sample_points(points) + 2) * (points.n_cols + 1) * sizeof(float);
}

static qd_status read_centred_sample(bisection *b, const uint32_t *items, uint64_t n_items, uint64_t seed) {
    uint64_t n_cols = b->points->extent.n_cols, n = b->n_sampled;
    for (uint64_t i = 0; i < n; i++) {
        uint32_t item = items[i * n_items / n + qd_scramble(seed + i) % (n_items / n)];
        QD_TRY(b->points->read(b->points, item, 1, b->sample + i * n_cols));
    }
    qd_normalize(b->sample, n * n_cols);
    for (uint64_t i = 0; i < n; i++)
        cblas_saxpy((int)n_cols, 1 / (float)n, b->sample + i * n_cols, 1, b->mean, 1);
    for (uint64_t i = 0; i < n; i++) cblas_saxpy((int)n_cols, -1, b->mean, 1, b->sample + i * n_cols, 1);
    return QD_OK;
}

/* Power iterations lead 2-means away from a poor start. */
static void find_direction(bisection *b, uint64_t seed) {
    int n = (int)b->n_sampled, n_cols = (int)b->points->extent.n_cols;
    for (int i = 0; i < n; i++) b->weights[i] = (float)(qd_scramble(~seed + (uint64_t)i) >> 40) * 0x1p-24F;
    for (int iteration = 0;; iteration++) {
        cblas_sgemv(CblasRowMajor, CblasTrans, n, n_cols, 1, b->sample, n_cols, b->weights, 1, 0,
                    b->direction, 1);
        qd_normalize(b->direction, (uint64_t)n_cols);
        if (iteration == POWER_ITERATIONS + MEANS_ITERATIONS) break;
        cblas_sgemv(CblasRowMajor, CblasNoTrans, n, n_cols, 1, b->sample, n_cols, b->direction, 1, 0,
                    b->weights, 1);
        for (int i = 0; iteration >= POWER_ITERATIONS && i < n; i++) b->weights[i] = b->weights[i] > 0;
    }
    /* Longer rows then come last in every group, which is a pattern that a core can hold. */
    if (cblas_sdot(n_cols, b->direction, 1, b->mean, 1) < 0) cblas_sscal(n_cols, -1, b->direction, 1);
}

/* Orders as the positions do, and then as the items. */
static uint64_t sorting_key(float position, uint32_t item) {
    uint32_t bits;
    memcpy(&bits, &position, sizeof bits);
    return (uint64_t)(bits >> 31 ? ~bits : bits | 1U << 31) << 32 | item;
}

static int compare_keys(const void *a, const void *b) {
    uint64_t first = *(const uint64_t *)a, second = *(const uint64_t *)b;
    return (first > second) - (first < second);
}

static qd_status sort_along_direction(bisection *b, uint32_t *items, uint64_t n_items, uint64_t *keys) {
    uint64_t n_cols = b->points->extent.n_cols;
    for (uint64_t first = 0, n; first < n_items; first += n) {
        n = qd_min(b->n_sampled, n_items - first);
        QD_TRY(qd_read_picked((qd_picked_rows){b->points, items + first}, n, b->sample));
        for (uint64_t i = 0; i < n; i++)
            keys[first + i] = sorting_key(cblas_sdot((int)n_cols, b->sample + i * n_cols, 1, b->direction, 1),
                                          items[first + i]);
    }
    qsort(keys, n_items, sizeof *keys, compare_keys);
    for (uint64_t i = 0; i < n_items; i++) items[i] = (uint32_t)keys[i];
    return QD_OK;
}

qd_status qd_bisect(const qd_table *points, uint32_t *items, uint64_t n_items, uint64_t seed) {
    uint64_t n_cols = points->extent.n_cols;
    bisection b = {points, sample_points((qd_extent){n_items, n_cols})};
    uint64_t *keys = calloc(1, qd_bisect_bytes((qd_extent){n_items, n_cols}) - n_items * sizeof *keys);
    QD_NEED(keys);
    b.sample = (float *)(keys + n_items);
    b.weights = b.sample + b.n_sampled * n_cols;
    b.mean = b.weights + b.n_sampled;
    b.direction = b.mean + n_cols;
    seed = qd_scramble(seed + n_items);
    qd_status status = read_centred_sample(&b, items, n_items, seed);
    if (status == QD_OK) {
        find_direction(&b, seed);
        status = sort_along_direction(&b, items, n_items, keys);
    }
    free(keys);
    return status;
}
