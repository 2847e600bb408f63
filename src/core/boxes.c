/* An array may have a million boxes, of which a read meets few. They are sorted by origin, the first axis
 * most significant. A box that meets a block starts, on every axis, before the block's end and within the
 * largest extent of its start. So at a box that starts elsewhere on some axis, a search leaps by bisection to
 * the next one that could. That finds every box of any tiling, and visits few others if their sizes are
 * alike. */
#include "boxes.h"

#include "arithmetic.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static qd_status copy_box(qd_arena *arena, const qd_array *array, const qd_box *given, qd_box *box) {
    size_t n_dims = array->n_dims;
    uint64_t *lists;
    QD_NEW(arena, lists, 3 * n_dims);
    uint64_t *origin = lists, *extent = lists + n_dims, *strides = lists + 2 * n_dims, dense_stride = 1;
    for (size_t i = n_dims; i-- > 0;) {
        origin[i] = given->origin ? given->origin[i] : 0;
        extent[i] = given->extent ? given->extent[i] : array->shape[i];
        if (!qd_within(origin[i], extent[i], array->shape[i]))
            return qd_fail("a chunk lies outside its shape; the checkpoint is damaged");
        strides[i] = given->strides && extent[i] > 1 ? given->strides[i] : dense_stride;
        dense_stride *= extent[i];
    }
    *box = (qd_box){.bytes = given->bytes,
                    .origin = origin,
                    .extent = extent,
                    .strides = strides,
                    .flags = given->flags,
                    .crc = given->crc};
    return QD_OK;
}

static qd_status check_reach(const qd_array *array, const qd_box *box) {
    uint64_t last = 0, step, end_bytes;
    bool fits = qd_within(box->bytes.offset_bytes, box->bytes.size_bytes, box->bytes.store->size_bytes);
    for (size_t i = 0; fits && i < array->n_dims; i++)
        fits = qd_multiply(box->extent[i] - 1, box->strides[i], &step) && qd_add(last, step, &last);
    if (fits && qd_add(last, 1, &last) && qd_multiply(last, qd_dtype_bits(array->dtype) / 8, &end_bytes) &&
        end_bytes <= box->bytes.size_bytes)
        return QD_OK;
    return qd_fail("its view reaches outside its storage of %" PRIu64
                   " bytes; the checkpoint is truncated or damaged",
                   box->bytes.size_bytes);
}

#define PRIME ((((uint64_t)1) << 61) - 1)

/* The volume of a box after each axis is stretched at random. Boxes that cover the array exactly add up to
 * its own volume under any stretch, and others all but never do, so the check takes linear time. */
static uint64_t stretched_volume(const uint64_t *origin, const uint64_t *extent, size_t n_dims) {
    __extension__ unsigned __int128 volume = 1;
    for (size_t i = 0; i < n_dims; i++) {
        uint64_t start = origin ? origin[i] : 0, key = qd_scramble(i + 1);
        volume = volume *
                 (qd_scramble(key + start + extent[i]) % PRIME + PRIME - qd_scramble(key + start) % PRIME) %
                 PRIME;
    }
    return (uint64_t)volume;
}

static int compare_origins(const uint64_t *a, const uint64_t *b, size_t n_axes) {
    for (size_t i = 0; i < n_axes; i++)
        if (a[i] != b[i]) return a[i] < b[i] ? -1 : 1;
    return 0;
}

static int compare_boxes(const void *a, const void *b, void *n_dims) {
    return compare_origins(((const qd_box *)a)->origin, ((const qd_box *)b)->origin,
                           *(const uint32_t *)n_dims);
}

enum { SHORT_RUN_BYTES = 8192, MAX_BOXES_ABREAST = 128, MAX_SMALL_ARRAY_BYTES = 1 << 20 };

/* Whether so many boxes like it lie side by side that a batch of rows takes only a little of each, or in
 * compressed data takes more streams than a rank has. */
static bool is_narrow(const qd_array *array, const qd_box *box) {
    uint64_t run = 1, pitch = 1; /* of the box's elements in the array's order */
    for (size_t i = array->n_dims; i-- > 0 && run == pitch;) {
        run *= box->extent[i];
        pitch *= array->shape[i];
    }
    if (run == qd_shape_elements(box->extent, array->n_dims)) return false;
    if (box->bytes.store->kind == QD_STORE_DEFLATE) return pitch / run > QD_MAX_STREAMS;
    return pitch / run > MAX_BOXES_ABREAST && qd_dtype_bytes(array->dtype, run) < SHORT_RUN_BYTES;
}

static qd_status index_boxes(qd_arena *arena, qd_array *array, qd_box *boxes) {
    uint64_t *reach = NULL, n_narrow = 0;
    if (array->n_boxes > 1) QD_NEW(arena, reach, array->n_dims);
    array->box_reach = reach;
    array->has_scattered_boxes = false;
    for (const qd_box *box = boxes; box < boxes + array->n_boxes; box++) {
        for (size_t i = 0; reach && i < array->n_dims; i++) reach[i] = qd_max(reach[i], box->extent[i]);
        array->has_scattered_boxes |= !qd_box_is_dense(box, array->n_dims);
        n_narrow += is_narrow(array, box);
    }
    array->has_scattered_boxes |= n_narrow > QD_MAX_STREAMS && qd_array_bytes(array) > MAX_SMALL_ARRAY_BYTES;
    qsort_r(boxes, array->n_boxes, sizeof *boxes, compare_boxes, &array->n_dims);
    return QD_OK;
}

qd_status qd_array_set_boxes(qd_arena *arena, qd_array *array, const qd_box *boxes, size_t n_boxes) {
    if (n_boxes > QD_MAX_BOXES)
        return qd_fail("it passes the limit of %d chunks; save it in fewer", QD_MAX_BOXES);
    if (qd_dtype_bits(array->dtype) < 8) return qd_fail("a packed dtype cannot be strided; save it as bytes");
    qd_box *kept;
    QD_NEW(arena, kept, n_boxes);
    uint64_t n_kept = 0, n_covered = 0, volume = 0,
             n_elements = qd_shape_elements(array->shape, array->n_dims);
    for (size_t i = 0; i < n_boxes; i++) {
        /* Writers put an empty chunk at any offset, even past the end. */
        const uint64_t *extent = boxes[i].extent ? boxes[i].extent : array->shape;
        bool is_empty = false;
        for (size_t axis = 0; axis < array->n_dims; axis++) is_empty |= extent[axis] == 0;
        if (is_empty) continue;
        qd_box *box = &kept[n_kept++];
        QD_TRY(copy_box(arena, array, &boxes[i], box));
        QD_TRY(check_reach(array, box));
        n_covered = qd_min(n_covered + qd_shape_elements(box->extent, array->n_dims), n_elements + 1);
        volume = (volume + stretched_volume(box->origin, box->extent, array->n_dims)) % PRIME;
    }
    if (n_covered < n_elements)
        return qd_fail("its chunks cover only %" PRIu64 " of its %" PRIu64
                       " elements; the checkpoint is incomplete, so "
                       "save it again",
                       n_covered, n_elements);
    if (n_covered > n_elements || volume != stretched_volume(NULL, array->shape, array->n_dims))
        return qd_fail(
            "its chunks overlap instead of covering it exactly; the checkpoint is damaged, so save it again");
    array->boxes = n_kept ? kept : NULL;
    array->n_boxes = (uint32_t)n_kept;
    if (n_kept) array->store = kept[0].bytes.store;
    return index_boxes(arena, array, kept);
}

bool qd_box_is_dense(const qd_box *box, size_t n_dims) {
    uint64_t dense_stride = 1;
    for (size_t i = n_dims; i-- > 0; dense_stride *= box->extent[i])
        if (box->extent[i] > 1 && box->strides[i] != dense_stride) return false;
    return true;
}

qd_box_search qd_search_block(const qd_array *array, const uint64_t *start, const uint64_t *count) {
    qd_box_search search = {.array = array, .first = 0, .end = UINT64_MAX};
    for (size_t i = 0; i < array->n_dims; i++) {
        search.low[i] = start[i];
        search.high[i] = start[i] + count[i];
    }
    return search;
}

/* The run's bounds are its ends' up to the first axis on which those differ, and the array's after that. */
qd_box_search qd_search_run(const qd_array *array, uint64_t first, uint64_t end) {
    uint64_t stride = qd_shape_elements(array->shape, array->n_dims);
    qd_box_search search = {.array = array, .first = first, .end = qd_min(end, stride)};
    if (first >= search.end) search.next = array->n_boxes;
    for (size_t i = 0; first < search.end && i < array->n_dims; i++) {
        bool is_bounded = first / stride == (search.end - 1) / stride;
        stride /= array->shape[i];
        search.low[i] = is_bounded ? first / stride % array->shape[i] : 0;
        search.high[i] = is_bounded ? (search.end - 1) / stride % array->shape[i] + 1 : array->shape[i];
    }
    return search;
}

static bool meets(const qd_box_search *search, const qd_box *box) {
    const qd_array *array = search->array;
    uint64_t lowest = 0, highest = 0;
    for (size_t i = 0; i < array->n_dims; i++) {
        if (box->origin[i] >= search->high[i] || box->origin[i] + box->extent[i] <= search->low[i])
            return false;
        lowest = lowest * array->shape[i] + box->origin[i];
        highest = highest * array->shape[i] + box->origin[i] + box->extent[i] - 1;
    }
    return lowest < search->end && highest >= search->first;
}

/* Passes the boxes that start as `origin` does on the axes before `axis`, and below `least` on that one. */
static void pass_boxes(qd_box_search *search, const uint64_t *origin, size_t axis, uint64_t least) {
    for (size_t end = search->array->n_boxes; search->next < end;) {
        size_t middle = search->next + (end - search->next) / 2;
        const uint64_t *other = search->array->boxes[middle].origin;
        if (compare_origins(other, origin, axis) == 0 && other[axis] < least)
            search->next = middle + 1;
        else
            end = middle;
    }
}

static void leap_from(qd_box_search *search, const qd_box *missed) {
    const qd_array *array = search->array;
    for (size_t i = 0; i < array->n_dims; i++) {
        uint64_t least = search->low[i] - qd_min(search->low[i], array->box_reach[i] - 1);
        if (missed->origin[i] >= least && missed->origin[i] < search->high[i]) continue;
        pass_boxes(search, missed->origin, i, missed->origin[i] < least ? least : UINT64_MAX);
        return;
    }
}

const qd_box *qd_next_box(qd_box_search *search) {
    while (search->next < search->array->n_boxes) {
        const qd_box *box = &search->array->boxes[search->next++];
        if (meets(search, box)) return box;
        if (search->array->box_reach) leap_from(search, box);
    }
    return NULL;
}

bool qd_array_covers_its_crcs(const qd_array *array) {
    for (const qd_box *box = array->boxes; box && box < array->boxes + array->n_boxes; box++) {
        if (!box->crc) continue;
        qd_range covered = box->crc->bytes;
        if (!qd_box_is_dense(box, array->n_dims) || covered.store != box->bytes.store ||
            covered.offset_bytes != box->bytes.offset_bytes ||
            covered.size_bytes != qd_dtype_bytes(array->dtype, qd_shape_elements(box->extent, array->n_dims)))
            return false;
    }
    return true;
}
