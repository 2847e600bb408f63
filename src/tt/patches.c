#include "patches.h"

#include "arithmetic.h"

#include <inttypes.h>
#include <string.h>

static int64_t row_of(const qd_tt_patches *patches, uint64_t slot) {
    int64_t row;
    memcpy(&row, patches->rows + slot * sizeof row, sizeof row);
    return row;
}

/* Negative if the slot is not in use. */
static int32_t line_of(const qd_tt_patches *patches, uint64_t slot) {
    int32_t line;
    memcpy(&line, patches->lines + slot * sizeof line, sizeof line);
    return row_of(patches, slot) < 0 ? -1 : line;
}

/* Below 2^32, since there are fewer than 2^31 slots. */
static uint64_t buckets_for(uint64_t n_slots) {
    return 2 * n_slots;
}

/* The row's bucket, or the empty one that it would take. */
static uint32_t *bucket_of(const qd_tt_patches *patches, uint64_t row) {
    uint64_t i = (qd_scramble(row) >> 32) * patches->n_buckets >> 32;
    while (patches->buckets[i] && (uint64_t)row_of(patches, patches->buckets[i] - 1) != row)
        i = i + 1 < patches->n_buckets ? i + 1 : 0;
    return &patches->buckets[i];
}

uint64_t qd_tt_patch_index_bytes(const qd_tt_layout *layout) {
    return buckets_for(layout->n_patch_slots) * sizeof(uint32_t);
}

qd_status qd_tt_index_patches(const qd_tt_layout *layout, const void *const parts[], void *index,
                              qd_tt_patches *patches) {
    *patches = (qd_tt_patches){0};
    if (layout->n_patch_slots == 0) return QD_OK;
    *patches = (qd_tt_patches){parts[qd_tt_part_of(layout, QD_TT_PATCH_ROWS).index],
                               parts[qd_tt_part_of(layout, QD_TT_PATCH_LINES).index],
                               parts[qd_tt_part_of(layout, QD_TT_PATCH_VALUES).index],
                               layout->view.n_cols * sizeof(float), index};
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

const void *qd_tt_find_patch(const qd_tt_patches *patches, uint64_t row) {
    uint32_t found = *bucket_of(patches, row);
    return found ? patches->values + (uint64_t)line_of(patches, found - 1) * patches->line_bytes : NULL;
}
