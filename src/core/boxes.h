/* Arrays that are strided, byte-swapped or cut into chunks. */
#ifndef QD_BOXES_H
#define QD_BOXES_H

#include "model.h"

enum { QD_MAX_BOXES = 1 << 20 };

/* Makes the array out of these boxes, which it copies with their lists. NULL for `origin` means zeros, for
 * `extent` the array's shape and for `strides` C order. Empty boxes are dropped, and the rest sorted. Fails
 * unless they cover the array exactly once and each stays within its `bytes`; the message gives the cause
 * alone. */
qd_status qd_array_set_boxes(qd_arena *arena, qd_array *array, const qd_box *boxes, size_t n_boxes);

/* Whether the box's elements are consecutive, in C order. */
bool qd_box_is_dense(const qd_box *box, size_t n_dims);

/* A walk through some of an array's boxes, in their order. Its cost follows their number, not the array's. */
typedef struct {
    const qd_array *array;
    uint64_t low[QD_MAX_DIMS], high[QD_MAX_DIMS]; /* the bounds on each axis, the second exclusive */
    uint64_t first, end;                          /* those in C order */
    size_t next;
} qd_box_search;

/* For the boxes that meet a block. */
qd_box_search qd_search_block(const qd_array *array, const uint64_t *start, const uint64_t *count);

/* For those that hold any element from `first` up to `end`, counted in C order, and perhaps some beside them.
 */
qd_box_search qd_search_run(const qd_array *array, uint64_t first, uint64_t end);

/* NULL after the last. */
const qd_box *qd_next_box(qd_box_search *search);

/* Whether reading the array once reads every byte that its boxes' CRCs cover, once. */
bool qd_array_covers_its_crcs(const qd_array *array);

#endif
