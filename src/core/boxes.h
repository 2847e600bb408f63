/* Arrays that are strided, byte-swapped or cut into chunks. */
#ifndef QD_BOXES_H
#define QD_BOXES_H

#include "model.h"

enum { QD_MAX_BOXES = 1 << 20 };

/* Makes the array out of these boxes, which it copies with their lists. NULL for `origin` means zeros, for
 * `extent` the array's shape and for `strides` C order. Empty boxes are dropped. Fails unless the rest cover
 * the array exactly once and each stays within its `bytes`; the message gives the cause alone. */
qd_status qd_array_set_boxes(qd_arena *arena, qd_array *array, const qd_box *boxes, size_t n_boxes);

/* Whether the box's elements are consecutive, in C order. */
bool qd_box_is_dense(const qd_box *box, size_t n_dims);

bool qd_has_strided_boxes(const qd_array *array);

/* Whether the box may hold any of the array's elements from `first` up to `end`, counted in C order. */
bool qd_box_meets(const qd_box *box, const qd_array *array, uint64_t first, uint64_t end);

/* Whether reading the array once reads every byte that its boxes' CRCs cover, once. */
bool qd_array_covers_its_crcs(const qd_array *array);

#endif
