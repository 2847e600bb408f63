/* Orders a table's rows so that those which share leading digits are alike, which lets a train of low
 * ranks fit them. A slot is a row's place in that order, and a block is the slots that differ only in the
 * last digit.
 *
 *  1. The rows are split by balanced 2-means, again and again, at the digits' boundaries. The nodes of each
 *     level of this tree are dealt to the members in turn, and the team merges the order after each level.
 *  2. A node that fits in memory is a region. One member reads it and goes on splitting, down to blocks.
 *  3. Each round then exchanges rows between the blocks of a group, and regroups the blocks by their sums.
 *     That lets rows cross the boundaries which the splits drew.
 *  4. Last, the rows within each block are split down to single ones.
 *
 * Seeds come from the rows' numbers, and a region's size from the table's, so the order depends neither on
 * the team's size nor on the memory given. */
#include "tt_cluster.h"

#include "arena.h"
#include "arithmetic.h"

#include <cblas.h>
#include <malloc.h>
#include <math.h>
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

/* The most that bisect allocates. */
static uint64_t bisect_bytes(qd_extent points) {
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

/* Sorts `items`, which are rows of `points`, along the line between two means, so that a cut anywhere gives
 * two groups. The means come from a sample that `seed` picks. It reads each point once more. */
static qd_status bisect(const qd_table *points, uint32_t *items, uint64_t n_items, uint64_t seed) {
    uint64_t n_cols = points->extent.n_cols;
    bisection b = {.points = points, .n_sampled = sample_points((qd_extent){n_items, n_cols})};
    uint64_t *keys = calloc(1, bisect_bytes((qd_extent){n_items, n_cols}) - n_items * sizeof *keys);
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

/* Tightening. Moving each row to the nearest mean achieves little in small blocks, because a row pulls its
 * own block's mean towards itself. An exchange is therefore judged with the means that it would lead to. */

/* Of the row's squared length. A smaller gain may be rounding. */
#define LEAST_GAIN 1e-4F

/* Rows keep their numbers, and change their blocks. */
typedef struct {
    uint64_t n_rows, n_blocks;
    uint32_t *block_of;
    float *products; /* [row][row] */
    float *pulls;    /* [block][row]: the row's product with the block's sum */
    float *squares;  /* each row's product with itself */
    float *holds;    /* each row's pull from its own block, less its square */
    float *offers;   /* one row's pull from each block */
} group;

/* The most that tighten allocates. */
static uint64_t tighten_bytes(qd_extent rows) {
    uint64_t n = rows.n_rows;
    return n * (rows.n_cols + n + n / 2 + 5) * sizeof(float);
}

static void find_holds(group *g) {
    for (uint64_t i = 0; i < g->n_rows; i++)
        g->holds[i] = g->pulls[g->block_of[i] * g->n_rows + i] - g->squares[i];
}

/* Returns `row` itself if no exchange helps. */
static uint64_t best_partner(group *g, uint64_t row) {
    uint64_t n = g->n_rows, best = row;
    const float *pulls = g->pulls + g->block_of[row] * n, *products = g->products + row * n;
    for (uint64_t block = 0; block < g->n_blocks; block++) g->offers[block] = g->pulls[block * n + row];
    float best_gain = g->holds[row] + LEAST_GAIN * g->squares[row];
    for (uint64_t i = 0; i < n; i++) {
        float gain = pulls[i] + g->offers[g->block_of[i]] - g->holds[i] - 2 * products[i];
        if (gain > best_gain && g->block_of[i] != g->block_of[row]) {
            best_gain = gain;
            best = i;
        }
    }
    return best;
}

static void exchange(group *g, uint64_t a, uint64_t b) {
    uint64_t n = g->n_rows;
    uint32_t block_a = g->block_of[a], block_b = g->block_of[b];
    for (uint64_t i = 0; i < n; i++) {
        float change = g->products[b * n + i] - g->products[a * n + i];
        g->pulls[block_a * n + i] += change;
        g->pulls[block_b * n + i] -= change;
    }
    g->block_of[a] = block_b;
    g->block_of[b] = block_a;
    find_holds(g);
}

static void multiply_rows(group *g, const float *rows, uint64_t n_cols) {
    uint64_t n = g->n_rows;
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)n, (int)n, (int)n_cols, 1, rows, (int)n_cols,
                rows, (int)n_cols, 0, g->products, (int)n);
    for (uint64_t i = 0; i < n; i++) {
        g->block_of[i] = (uint32_t)(i / (n / g->n_blocks));
        g->squares[i] = g->products[i * n + i];
        cblas_saxpy((int)n, 1, g->products + i * n, 1, g->pulls + g->block_of[i] * n, 1);
    }
    find_holds(g);
}

/* `items` are normalized rows of `table`, in blocks of `block_rows`, which is at least 2. It lowers the sum
 * of their squared distances from their blocks' means. */
static qd_status tighten(const qd_table *table, uint32_t *items, uint64_t n_blocks, uint64_t block_rows) {
    uint64_t n = n_blocks * block_rows, n_cols = table->extent.n_cols;
    float *rows = calloc(1, tighten_bytes((qd_extent){n, n_cols}));
    QD_NEED(rows);
    group g = {.n_rows = n, .n_blocks = n_blocks, .products = rows + n * n_cols};
    g.pulls = g.products + n * n;
    g.squares = g.pulls + n_blocks * n;
    g.holds = g.squares + n;
    g.offers = g.holds + n;
    g.block_of = (uint32_t *)(g.offers + n_blocks);
    uint32_t *before = g.block_of + n, *n_filled = before + n;
    qd_status status = qd_read_picked((qd_picked_rows){.source = table, .rows = items}, n, rows);
    if (status == QD_OK) {
        multiply_rows(&g, rows, n_cols);
        for (uint64_t row = 0; row < n; row++) {
            uint64_t partner = best_partner(&g, row);
            if (partner != row) exchange(&g, row, partner);
        }
        memcpy(before, items, n * sizeof *items);
        for (uint64_t i = 0; i < n; i++)
            items[g.block_of[i] * block_rows + n_filled[g.block_of[i]]++] = before[i];
    }
    free(rows);
    return status;
}

enum { MAX_REGION_ROWS = 1 << 16, MIN_REGION_ROWS = 4, REGION_FLOATS = 1 << 22, MAX_GROUP_ROWS = 1024 };

static uint64_t region_rows(qd_extent view) {
    return qd_min(view.n_rows, qd_max(MIN_REGION_ROWS, qd_min(MAX_REGION_ROWS, REGION_FLOATS / view.n_cols)));
}

static uint64_t group_rows(qd_extent view) {
    return qd_min(MAX_GROUP_ROWS, region_rows(view));
}

uint64_t qd_tt_cluster_bytes(qd_extent view) {
    qd_extent region = {region_rows(view), view.n_cols};
    /* Its rows, the sums of its blocks, and lists of both. */
    uint64_t region_bytes = region.n_rows * (view.n_cols * 3 / 2 + 4) * sizeof(float);
    uint64_t group_bytes = tighten_bytes((qd_extent){group_rows(view), view.n_cols});
    return qd_max(bisect_bytes(view), region_bytes + qd_max(bisect_bytes(region), group_bytes));
}

double qd_tt_cluster_passes(qd_extent view) {
    return 1 + ceil(log2((double)view.n_rows / (double)region_rows(view)));
}

/* How many of `n_slots` go left: about half, and whole values of the leading digit that varies in them. */
static uint64_t left_slots(const qd_tt_shape *shape, uint64_t n_slots) {
    uint64_t stride = 1;
    for (size_t k = shape->n_cores - 1; k > 0 && stride * shape->p[k] < n_slots; k--) stride *= shape->p[k];
    return qd_ceil_div(n_slots, stride) / 2 * stride;
}

typedef struct {
    const qd_tt_shape *shape;
    qd_table rows, sums; /* in memory: the region's rows, and the sum of each whole block */
    uint32_t *items;     /* each slot's row of `rows` */
    uint32_t *blocks, *spare;
    uint64_t block_rows, seed;
} region;

/* Points that stand for `point_slots` slots each are bisected until a group has at most `most_slots`. */
static qd_status bisect_down(const region *r, const qd_table *points, uint64_t point_slots, uint32_t *items,
                             uint64_t n_slots, uint64_t most_slots) {
    if (n_slots <= most_slots) return QD_OK;
    QD_TRY(bisect(points, items, n_slots / point_slots, r->seed + items[0]));
    uint64_t n_left = left_slots(r->shape, n_slots);
    QD_TRY(bisect_down(r, points, point_slots, items, n_left, most_slots));
    return bisect_down(r, points, point_slots, items + n_left / point_slots, n_slots - n_left, most_slots);
}

/* Moves whole blocks, so that similar ones are in the same group of at most `most_slots`. */
static qd_status group_blocks(region *r, uint64_t most_slots) {
    uint64_t n_blocks = r->sums.extent.n_rows, n_cols = r->sums.extent.n_cols, length = r->block_rows;
    float *sums = r->sums.context;
    const float *rows = r->rows.context;
    memset(sums, 0, n_blocks * n_cols * sizeof *sums);
    for (uint64_t slot = 0; slot < n_blocks * length; slot++)
        cblas_saxpy((int)n_cols, 1, rows + r->items[slot] * n_cols, 1, sums + slot / length * n_cols, 1);
    for (uint32_t i = 0; i < n_blocks; i++) r->blocks[i] = i;
    r->seed = qd_scramble(r->seed + 1);
    QD_TRY(bisect_down(r, &r->sums, length, r->blocks, n_blocks * length, most_slots));
    memcpy(r->spare, r->items, n_blocks * length * sizeof *r->items);
    for (uint64_t i = 0; i < n_blocks; i++)
        memcpy(r->items + i * length, r->spare + r->blocks[i] * length, length * sizeof *r->items);
    return QD_OK;
}

static qd_status tighten_groups(const region *r, uint32_t *items, uint64_t n_slots, uint64_t most_slots) {
    if (n_slots <= most_slots) return tighten(&r->rows, items, n_slots / r->block_rows, r->block_rows);
    uint64_t n_left = left_slots(r->shape, n_slots);
    QD_TRY(tighten_groups(r, items, n_left, most_slots));
    return tighten_groups(r, items + n_left, n_slots - n_left, most_slots);
}

/* Each round groups the blocks differently, so rows can cross the boundaries that bisection drew. */
static qd_status order_region(region *r, uint64_t most_slots, int n_rounds) {
    uint64_t n_slots = r->rows.extent.n_rows, length = r->block_rows;
    QD_TRY(bisect_down(r, &r->rows, 1, r->items, n_slots, length));
    if (length > 1 && 2 * length <= qd_min(n_slots, most_slots)) {
        for (int round = 1; round <= n_rounds; round++) {
            QD_TRY(tighten_groups(r, r->items, n_slots - n_slots % length, most_slots));
            QD_TRY(group_blocks(r, round < n_rounds ? most_slots : length));
        }
    }
    for (uint64_t first = 0; first < n_slots; first += length)
        QD_TRY(bisect_down(r, &r->rows, 1, r->items + first, qd_min(length, n_slots - first), 1));
    return QD_OK;
}

typedef struct {
    qd_fitting fitting;
    const qd_tt_shape *shape;
    uint64_t leaf_rows;
    int n_rounds;     /* 0 leaves the leaves as they are */
    uint64_t n_dealt; /* nodes of this level of the tree */
} clustering;

static qd_status cluster_region(const clustering *c, uint32_t *rows, uint64_t n_slots) {
    const qd_table *table = c->fitting.table;
    region r = {.shape = c->shape, .block_rows = 1, .seed = rows[0]};
    for (size_t k = 0; k < c->shape->n_cores; k++)
        if (c->shape->p[k] > 1) r.block_rows = c->shape->p[k];
    uint64_t n_cols = table->extent.n_cols, n_blocks = r.block_rows > 1 ? n_slots / r.block_rows : 0;
    float *values = malloc(((n_slots + n_blocks) * n_cols + 3 * n_slots) * sizeof *values);
    QD_NEED(values);
    r.rows = qd_table_in_memory((qd_extent){n_slots, n_cols}, values);
    r.sums = qd_table_in_memory((qd_extent){n_blocks, n_cols}, values + n_slots * n_cols);
    r.items = (uint32_t *)(values + (n_slots + n_blocks) * n_cols);
    r.spare = r.items + n_slots;
    r.blocks = r.spare + n_slots;
    for (uint32_t i = 0; i < n_slots; i++) r.items[i] = i;
    qd_status status = qd_read_picked((qd_picked_rows){.source = table, .rows = rows}, n_slots, values);
    if (status == QD_OK) {
        qd_normalize(values, n_slots * n_cols);
        status = order_region(&r, group_rows(table->extent), c->n_rounds);
    }
    memcpy(r.spare, rows, n_slots * sizeof *rows);
    for (uint64_t i = 0; i < n_slots; i++) rows[i] = r.spare[r.items[i]];
    free(values);
    return status;
}

/* Deals out the nodes at `depth`. A member clears those of the others, for the merge. */
static qd_status work_at_depth(clustering *c, uint32_t *rows, uint64_t n_slots, int depth) {
    const qd_team *team = c->fitting.team;
    bool is_leaf = n_slots <= c->leaf_rows;
    if (depth > 0 && !is_leaf) {
        uint64_t n_left = left_slots(c->shape, n_slots);
        QD_TRY(work_at_depth(c, rows, n_left, depth - 1));
        return work_at_depth(c, rows + n_left, n_slots - n_left, depth - 1);
    }
    if (depth > 0 || (is_leaf && c->n_rounds == 0)) return QD_OK;
    if (c->n_dealt++ % team->size == team->index)
        return is_leaf ? cluster_region(c, rows, n_slots) : bisect(c->fitting.table, rows, n_slots, rows[0]);
    memset(rows, 0, n_slots * sizeof *rows);
    return QD_OK;
}

static qd_status work_down(clustering c, uint32_t *rows) {
    uint64_t n_rows = c.fitting.table->extent.n_rows;
    for (uint64_t i = 0; i < n_rows; i++) rows[i] = (uint32_t)i;
    for (int depth = 0; depth == 0 || c.n_dealt > 0; depth++) {
        c.n_dealt = 0;
        QD_TRY(qd_team_merge(c.fitting.team, work_at_depth(&c, rows, n_rows, depth), rows,
                             n_rows * sizeof *rows));
    }
    /* glibc would keep the regions' pages, on top of the cores that come next. */
    malloc_trim(0);
    return QD_OK;
}

qd_status qd_tt_cluster(qd_fitting fitting, const qd_tt_shape *shape, int n_rounds, uint32_t *rows) {
    return work_down((clustering){.fitting = fitting,
                                  .shape = shape,
                                  .leaf_rows = region_rows(fitting.table->extent),
                                  .n_rounds = n_rounds},
                     rows);
}

qd_status qd_tt_presort(qd_fitting fitting, uint32_t *rows) {
    qd_tt_shape flat = {.n_cores = 1, .p = {fitting.table->extent.n_rows}};
    return work_down((clustering){.fitting = fitting, .shape = &flat, .leaf_rows = MAX_GROUP_ROWS}, rows);
}

double qd_tt_presort_passes(qd_extent view) {
    return fmax(0, log2((double)view.n_rows / MAX_GROUP_ROWS));
}
