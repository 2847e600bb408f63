#include "tt_cluster.h"

#include "arena.h"
#include "arithmetic.h"
#include "bisect.h"
#include "tighten.h"

#include <cblas.h>
#include <malloc.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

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
    uint64_t tighten_bytes = qd_tighten_bytes((qd_extent){group_rows(view), view.n_cols});
    return qd_max(qd_bisect_bytes(view), region_bytes + qd_max(qd_bisect_bytes(region), tighten_bytes));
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
    QD_TRY(qd_bisect(points, items, n_slots / point_slots, r->seed + items[0]));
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
    if (n_slots <= most_slots) return qd_tighten(&r->rows, items, n_slots / r->block_rows, r->block_rows);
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
    region r = {c->shape, .block_rows = 1, .seed = rows[0]};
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
    qd_status status = qd_read_picked((qd_picked_rows){table, rows}, n_slots, values);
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
        return is_leaf ? cluster_region(c, rows, n_slots)
                       : qd_bisect(c->fitting.table, rows, n_slots, rows[0]);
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
    return work_down((clustering){fitting, shape, region_rows(fitting.table->extent), n_rounds}, rows);
}

qd_status qd_tt_presort(qd_fitting fitting, uint32_t *rows) {
    qd_tt_shape flat = {1, .p = {fitting.table->extent.n_rows}};
    return work_down((clustering){fitting, &flat, MAX_GROUP_ROWS}, rows);
}

double qd_tt_presort_passes(qd_extent view) {
    return fmax(0, log2((double)view.n_rows / MAX_GROUP_ROWS));
}
