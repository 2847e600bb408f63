#include "boxes.h"

#include "arithmetic.h"

#include <inttypes.h>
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
    return QD_OK;
}

bool qd_box_is_dense(const qd_box *box, size_t n_dims) {
    uint64_t dense_stride = 1;
    for (size_t i = n_dims; i-- > 0; dense_stride *= box->extent[i])
        if (box->extent[i] > 1 && box->strides[i] != dense_stride) return false;
    return true;
}

bool qd_has_strided_boxes(const qd_array *array) {
    for (size_t i = 0; i < array->n_boxes; i++)
        if (!qd_box_is_dense(&array->boxes[i], array->n_dims)) return true;
    return false;
}

bool qd_box_meets(const qd_box *box, const qd_array *array, uint64_t first, uint64_t end) {
    uint64_t lowest = 0, highest = 0;
    for (size_t i = 0; i < array->n_dims; i++) {
        lowest = lowest * array->shape[i] + box->origin[i];
        highest = highest * array->shape[i] + box->origin[i] + box->extent[i] - 1;
    }
    return lowest < end && highest >= first;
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
