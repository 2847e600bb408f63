/* Finds the rows that are stored as they are, and override the train's. */
#ifndef QD_TT_PATCHES_H
#define QD_TT_PATCHES_H

#include "train.h"

typedef struct {
    const uint8_t *rows, *lines, *values; /* the parts */
    uint64_t line_bytes;
    uint32_t *buckets;  /* a hash table by row, of slots plus 1 */
    uint64_t n_buckets; /* 0 if no row is patched */
} qd_tt_patches;

uint64_t qd_tt_patch_index_bytes(const qd_tt_layout *layout);

/* Fails on a line past the end. Of two slots for one row, the later counts. */
qd_status qd_tt_index_patches(const qd_tt_layout *layout, const void *const parts[], void *index,
                              qd_tt_patches *patches);

/* The row's values, or NULL. There must be buckets. */
const void *qd_tt_find_patch(const qd_tt_patches *patches, uint64_t row);

#endif
