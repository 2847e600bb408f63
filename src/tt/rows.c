/* Rows are decoded in batches. A patched row is copied. Any other is looked up in the stored order, and
 * its number in the train splits into a key for each half (halves.c). The batch is sorted by one half's
 * key, so that its matrix is made once for all the rows that have it. Rows with the same key in the shared
 * half are then stacked, and go through the kernel as one product.
 *
 * No size here overflows: the limits of train.h keep a half's matrix within 2^34 values, and a half keeps
 * either a few or small ones. */
#include "rows.h"

#include "arithmetic.h"
#include "floats.h"
#include "halves.h"
#include "matrices.h"

#include <inttypes.h>
#include <string.h>

enum { INDEX_BITS = 12, BATCH_ROWS = 1 << INDEX_BITS };

typedef struct {
    uint64_t keys[BATCH_ROWS][2]; /* of each row's two halves */
    uint64_t queue[BATCH_ROWS];   /* the rows to compute: their indices, in the low bits */
    uint64_t spare[BATCH_ROWS];
} row_batch;

static inline size_t queued(const row_batch *batch, size_t position) {
    return batch->queue[position] % BATCH_ROWS;
}

enum { RADIX_BITS = 8, RADIX = 1 << RADIX_BITS, FEW_ROWS = 32 };

static void insertion_sort(uint64_t *queue, size_t n_queued) {
    for (size_t i = 1; i < n_queued; i++) {
        uint64_t entry = queue[i];
        size_t at = i;
        for (; at > 0 && queue[at - 1] > entry; at--) queue[at] = queue[at - 1];
        queue[at] = entry;
    }
}

static void sort_by_digit(row_batch *batch, size_t n_queued, unsigned shift) {
    uint32_t starts[RADIX + 1] = {0};
    for (size_t i = 0; i < n_queued; i++) starts[(batch->queue[i] >> shift) % RADIX + 1]++;
    for (size_t digit = 1; digit < RADIX; digit++) starts[digit] += starts[digit - 1];
    for (size_t i = 0; i < n_queued; i++)
        batch->spare[starts[(batch->queue[i] >> shift) % RADIX]++] = batch->queue[i];
    memcpy(batch->queue, batch->spare, n_queued * sizeof *batch->queue);
}

/* Brings rows with one key of the half plan.sorted_by together, and then keys with the same inner slice. */
static void sort_batch(const qd_tt_train *train, row_batch *batch, size_t n_queued) {
    qd_tt_side side = train->plan.sorted_by;
    const qd_tt_half *half = &train->plan.halves[side];
    if (half->n_keys == 1 || n_queued < 2) return;

    /* The slice next to the split is the largest as a rule. On the left its digit comes last in the key. */
    uint64_t n_inner = side == QD_TT_LEFT ? train->layout.shape.p[half->n_cores - 1] : 1;
    uint64_t n_outer = half->n_keys / n_inner;
    for (size_t i = 0; i < n_queued; i++) {
        uint64_t key = batch->keys[queued(batch, i)][side];
        batch->queue[i] |= (key % n_inner * n_outer + key / n_inner) << INDEX_BITS;
    }
    if (n_queued <= FEW_ROWS) insertion_sort(batch->queue, n_queued);
    for (unsigned shift = 0; n_queued > FEW_ROWS && (half->n_keys - 1) >> shift; shift += RADIX_BITS)
        sort_by_digit(batch, n_queued, INDEX_BITS + shift);
}

/* The rows that are stored as they are, and override the train's. */
typedef struct {
    const uint8_t *rows, *lines, *values; /* the parts */
    uint64_t line_bytes;
    uint32_t *buckets;  /* a hash table by row, of slots plus 1 */
    uint64_t n_buckets; /* 0 if no row is patched */
} patch_table;

static int64_t row_of(const patch_table *patches, uint64_t slot) {
    int64_t row;
    memcpy(&row, patches->rows + slot * sizeof row, sizeof row);
    return row;
}

/* Negative if the slot is not in use. */
static int32_t line_of(const patch_table *patches, uint64_t slot) {
    int32_t line;
    memcpy(&line, patches->lines + slot * sizeof line, sizeof line);
    return row_of(patches, slot) < 0 ? -1 : line;
}

/* Below 2^32, since there are fewer than 2^31 slots. */
static uint64_t buckets_for(uint64_t n_slots) {
    return 2 * n_slots;
}

/* The row's bucket, or the empty one that it would take. */
static uint32_t *bucket_of(const patch_table *patches, uint64_t row) {
    uint64_t i = (qd_scramble(row) >> 32) * patches->n_buckets >> 32;
    while (patches->buckets[i] && (uint64_t)row_of(patches, patches->buckets[i] - 1) != row)
        i = i + 1 < patches->n_buckets ? i + 1 : 0;
    return &patches->buckets[i];
}

static uint64_t patch_index_bytes(const qd_tt_layout *layout) {
    return buckets_for(layout->n_patch_slots) * sizeof(uint32_t);
}

/* Fails on a line past the end. Of two slots for one row, the later counts. */
static qd_status index_patches(const qd_tt_layout *layout, const void *const parts[], void *index,
                               patch_table *patches) {
    *patches = (patch_table){0};
    if (layout->n_patch_slots == 0) return QD_OK;
    *patches = (patch_table){.rows = parts[qd_tt_part_of(layout, QD_TT_PATCH_ROWS).index],
                             .lines = parts[qd_tt_part_of(layout, QD_TT_PATCH_LINES).index],
                             .values = parts[qd_tt_part_of(layout, QD_TT_PATCH_VALUES).index],
                             .line_bytes = layout->view.n_cols * sizeof(float),
                             .buckets = index};
    uint64_t n_used = 0;
    for (uint64_t slot = 0; slot < layout->n_patch_slots; slot++) {
        int32_t line = line_of(patches, slot);
        if (line >= (int64_t)layout->n_patch_lines)
            return qd_fail("its cache is damaged: slot %" PRIu64 " names line %" PRId32
                           ", but there are only %" PRIu64,
                           slot, line, layout->n_patch_lines);
        n_used += line >= 0;
    }
    patches->n_buckets = buckets_for(n_used);
    memset(index, 0, patches->n_buckets * sizeof(uint32_t));
    for (uint64_t slot = 0; slot < layout->n_patch_slots; slot++)
        if (line_of(patches, slot) >= 0)
            *bucket_of(patches, (uint64_t)row_of(patches, slot)) = (uint32_t)slot + 1;
    return QD_OK;
}

/* The row's values, or NULL. There must be buckets. */
static const void *find_patch(const patch_table *patches, uint64_t row) {
    uint32_t found = *bucket_of(patches, row);
    return found ? patches->values + (uint64_t)line_of(patches, found - 1) * patches->line_bytes : NULL;
}

enum { CACHE_LINE = 64 };

/* Where things lie in scratch, after the batch. */
typedef struct {
    uint64_t latest[2], tags[2], matrices[2], steps[3], products, row, end;
} scratch_map;

/* The index of the patches follows it. */
typedef struct {
    qd_tt_train train;
    scratch_map map;
    patch_table patches;
    const uint8_t *order;
    uint64_t order_bytes;
    unsigned order_bits;
} decoder;

static uint64_t reserve(scratch_map *map, uint64_t n_bytes) {
    uint64_t offset = map->end;
    map->end += qd_round_up(n_bytes, CACHE_LINE);
    return offset;
}

static uint64_t padded_cols(const qd_tt_contraction *plan) {
    return plan->halves[QD_TT_LEFT].n_cols * plan->halves[QD_TT_RIGHT].n_cols;
}

static scratch_map map_scratch(const qd_tt_contraction *plan) {
    scratch_map map = {.end = sizeof(row_batch)};
    for (qd_tt_side side = QD_TT_LEFT; side <= QD_TT_RIGHT; side++) {
        const qd_tt_half *half = &plan->halves[side];
        map.latest[side] = reserve(&map, sizeof(uint64_t));
        map.tags[side] = reserve(&map, half->n_kept * sizeof(uint64_t));
        map.matrices[side] = reserve(&map, half->n_kept * half->n_cols * plan->rank * sizeof(float));
    }
    for (size_t i = 0; i < QD_COUNT(map.steps); i++)
        map.steps[i] = reserve(&map, plan->step_floats * sizeof(float));
    map.products = reserve(&map, plan->n_stacked * padded_cols(plan) * sizeof(float));
    map.row = reserve(&map, padded_cols(plan) * sizeof(float));
    return map;
}

static void *at(void *scratch, uint64_t offset) {
    return (char *)scratch + offset;
}

static qd_tt_workspace workspace_in(void *scratch, const scratch_map *map) {
    qd_tt_workspace work;
    for (qd_tt_side side = QD_TT_LEFT; side <= QD_TT_RIGHT; side++) {
        work.kept[side].latest = at(scratch, map->latest[side]);
        work.kept[side].tags = at(scratch, map->tags[side]);
        work.kept[side].matrices = at(scratch, map->matrices[side]);
    }
    for (size_t i = 0; i < QD_COUNT(work.steps); i++) work.steps[i] = at(scratch, map->steps[i]);
    return work;
}

uint64_t qd_tt_state_bytes(const qd_tt_layout *layout) {
    return sizeof(decoder) + patch_index_bytes(layout);
}

uint64_t qd_tt_scratch_bytes(const qd_tt_layout *layout) {
    qd_tt_contraction plan = qd_tt_plan_contraction(layout);
    return map_scratch(&plan).end;
}

qd_status qd_tt_prepare(const qd_tt_layout *layout, const void *const parts[], void *state) {
    decoder *d = state;
    *d = (decoder){.train = {.layout = *layout, .plan = qd_tt_plan_contraction(layout)}};
    d->map = map_scratch(&d->train.plan);
    qd_tt_part scales = qd_tt_part_of(layout, QD_TT_SCALES), order = qd_tt_part_of(layout, QD_TT_ORDER);
    for (size_t k = 0; k < layout->shape.n_cores; k++) d->train.cores[k] = parts[QD_TT_CORE + k];
    for (size_t k = 1, n_before = 0; scales.name && k < layout->shape.n_cores;
         n_before += layout->shape.r[k++])
        d->train.scales[k] = (const uint8_t *)parts[scales.index] + n_before * sizeof(float);
    if (order.name) d->order = parts[order.index];
    d->order_bytes = order.extent.n_cols;
    d->order_bits = qd_tt_order_bits(&layout->shape);
    return index_patches(layout, parts, d + 1, &d->patches);
}

/* A row's number in the train. A stored one past the train's end wraps around. */
static uint64_t place_of(const decoder *d, uint64_t row) {
    if (!d->order) return row;
    const qd_tt_half *halves = d->train.plan.halves;
    uint64_t bit = row * d->order_bits, word = 0;
    uint64_t n_places = halves[QD_TT_LEFT].n_keys * halves[QD_TT_RIGHT].n_keys;
    if (bit / 8 + sizeof word <= d->order_bytes)
        memcpy(&word, d->order + bit / 8, sizeof word);
    else
        memcpy(&word, d->order + bit / 8, d->order_bytes - bit / 8);
    uint64_t place = word >> bit % 8 & (((uint64_t)1 << d->order_bits) - 1);
    return place < n_places ? place : place - n_places;
}

/* Copies the patched rows and queues the others. Returns how many those are. */
static size_t fill_batch(const decoder *d, qd_row_list rows, float *values, row_batch *batch) {
    uint64_t n_right_keys = d->train.plan.halves[QD_TT_RIGHT].n_keys, n_cols = d->train.layout.view.n_cols;
    size_t n_queued = 0;
    for (size_t i = 0; i < rows.n_rows; i++) {
        const void *patch = d->patches.n_buckets ? find_patch(&d->patches, qd_row_at(rows, i)) : NULL;
        if (patch) {
            memcpy(values + i * n_cols, patch, n_cols * sizeof *values);
            continue;
        }
        uint64_t place = place_of(d, qd_row_at(rows, i));
        batch->keys[i][QD_TT_LEFT] = place / n_right_keys;
        batch->keys[i][QD_TT_RIGHT] = place % n_right_keys;
        batch->queue[n_queued++] = i;
    }
    return n_queued;
}

/* With the left half shared, the kernel computes the transpose of the row as a matrix. */
static bool comes_transposed(const qd_tt_contraction *plan) {
    return plan->shared == QD_TT_LEFT && plan->halves[QD_TT_RIGHT].n_cols > 1;
}

static void finish_row(const decoder *d, const float *product, float *spare, float *row) {
    const qd_tt_contraction *plan = &d->train.plan;
    uint64_t n_cols = d->train.layout.view.n_cols;
    if (comes_transposed(plan)) {
        float *upright = padded_cols(plan) == n_cols ? row : spare;
        qd_transpose(product, plan->halves[QD_TT_RIGHT].n_cols, plan->halves[QD_TT_LEFT].n_cols, upright);
        product = upright;
    }
    if (product != row) memcpy(row, product, n_cols * sizeof *row);
}

/* Computes the queued rows from `first` on that can go through the kernel at once. Returns their number. */
static size_t decode_stack(const decoder *d, const qd_tt_workspace *work, size_t first, size_t n_queued,
                           float *values, void *scratch) {
    const row_batch *batch = scratch;
    const qd_tt_contraction *plan = &d->train.plan;
    qd_tt_side shared = plan->shared, stacked = qd_tt_other(shared);
    uint64_t key = batch->keys[queued(batch, first)][shared];
    /* Sorting scattered the keys, and the slices have since pushed them out of the cache. */
    if (first + 2 < n_queued) __builtin_prefetch(batch->keys[queued(batch, first + 2)]);
    size_t n_cols = d->train.layout.view.n_cols, n_lines = plan->halves[stacked].n_cols, n = 0;
    bool is_direct = !comes_transposed(plan) && padded_cols(plan) == n_cols;
    float *products = at(scratch, d->map.products);
    qd_stack stack;
    stack.product =
        (qd_product){.n_terms = plan->rank,
                     .n_cols = plan->halves[shared].n_cols,
                     .a_stride = stacked == QD_TT_LEFT ? 1 : n_lines,
                     .b = qd_tt_half_matrix(&d->train, shared, key, work),
                     .b_dtype = plan->halves[shared].n_kept ? QD_F32 : d->train.layout.core_dtype};
    for (; n < plan->n_stacked && first + n < n_queued; n++) {
        size_t index = queued(batch, first + n);
        if (batch->keys[index][shared] != key) break;
        qd_stack_add(&stack, qd_tt_half_matrix(&d->train, stacked, batch->keys[index][stacked], work),
                     stacked == QD_TT_LEFT ? plan->rank : 1, n_lines,
                     is_direct ? values + index * n_cols : products + n * padded_cols(plan));
    }
    qd_stack_flush(&stack);
    for (size_t i = 0; !is_direct && i < n; i++)
        finish_row(d, products + i * padded_cols(plan), at(scratch, d->map.row),
                   values + queued(batch, first + i) * n_cols);
    return n;
}

void qd_tt_decode_rows(const void *state, qd_row_list rows, float *values, void *scratch) {
    const decoder *d = state;
    qd_tt_workspace work = workspace_in(scratch, &d->map);
    bool is_in_order = !rows.ids && !d->order && d->train.plan.sorted_by == QD_TT_LEFT;
    for (uint64_t done = 0; done < rows.n_rows; done += BATCH_ROWS) {
        qd_row_list some = {.ids = rows.ids ? rows.ids + done : NULL,
                            .first = rows.first + done,
                            .n_rows = qd_min(rows.n_rows - done, BATCH_ROWS)};
        float *some_values = values + done * d->train.layout.view.n_cols;
        size_t n_queued = fill_batch(d, some, some_values, scratch);
        if (!is_in_order) sort_batch(&d->train, scratch, n_queued);
        for (size_t i = 0; i < n_queued;) i += decode_stack(d, &work, i, n_queued, some_values, scratch);
    }
}

void qd_tt_widen_core(const void *state, size_t k, uint64_t first, size_t n_values, float *values) {
    const qd_tt_train *train = &((const decoder *)state)->train;
    const qd_tt_shape *shape = &train->layout.shape;
    qd_dtype dtype = train->layout.core_dtype;
    for (uint64_t i = first; i < first + n_values; i++) {
        float value =
            dtype == QD_I8 ? (float)(int8_t)train->cores[k][i] : qd_load_float(train->cores[k], dtype, i);
        uint64_t line = i / (shape->q[k] * shape->r[k + 1]) % shape->r[k];
        *values++ = train->scales[k] ? value * qd_load_float(train->scales[k], QD_F32, line) : value;
    }
}
