/* Tensors that are made from others. Codes stay packed where whole rows of them can be moved, and are decoded
 * otherwise.
 *
 * A result keeps its input's name and dtype, and has no checksums and no tied names: the caller lists the
 * input among its model's `replaced` tensors, so that it is still checked. `result` may be the input. A
 * failure's message gives the cause alone. */
#ifndef QD_TENSORS_H
#define QD_TENSORS_H

#include "expr.h"

/* A tensor of `shape` from the rows that the view picks. The rows of a vector are its elements, and those of
 * any other tensor run along its last axis. */
qd_status qd_tensor_pick_rows(qd_arena *arena, const qd_tensor *input, const qd_view *rows,
                              const uint64_t *shape, size_t n_dims, qd_tensor *result);

/* The same elements under another shape. With the same shape, it is the input itself. */
qd_status qd_tensor_reshape(qd_arena *arena, const qd_tensor *input, const uint64_t *shape, size_t n_dims,
                            qd_tensor *result);

/* One entry of the first axis, such as an expert of a stack. */
qd_status qd_tensor_take_entry(qd_arena *arena, const qd_tensor *input, uint64_t index, qd_tensor *result);

/* The inputs one after another along their first axis. Of one, it is that input itself. */
qd_status qd_tensor_join_rows(qd_arena *arena, const qd_tensor *inputs, size_t n_inputs, qd_tensor *result);

/* Swaps the last two axes. Codes stay packed if their scheme has a transposed form. */
qd_status qd_tensor_transpose(qd_arena *arena, const qd_tensor *input, qd_tensor *result);

/* Swaps the last two axes of an array whose bytes are taken for a stack of matrices of this type and extent.
 */
qd_status qd_transpose_stack(qd_arena *arena, const qd_array *input, qd_dtype dtype, qd_extent matrix,
                             qd_array *result);

/* A tensor like `model` with these values, which may have another shape, or be F32. */
qd_status qd_tensor_of_values(qd_arena *arena, const qd_tensor *model, const qd_array *values,
                              qd_tensor *result);

/* The values stay F32 until a scheme rounds them. */
qd_status qd_tensor_map(qd_arena *arena, const qd_tensor *input, qd_map map, qd_tensor *result);

/* Grows a vector or matrix at the end of its axes. */
qd_status qd_tensor_pad(qd_arena *arena, const qd_tensor *input, qd_extent extent, float value,
                        qd_tensor *result);

/* Whether its values are computed in F32, and stand for values of its dtype. */
bool qd_is_computed(const qd_tensor *tensor);

#endif
