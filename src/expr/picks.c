/* A view grows from its innermost axis outwards: the indices so far are a block, and the next axis counts how
 * often that block repeats at one distance. Where no axis can be added, the next view starts. */
#include "picks.h"

#include "tensors.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_AXES = 4 };

static bool repeats(const uint64_t *indices, uint64_t block, uint64_t times, uint64_t stride) {
    for (uint64_t i = 0; i < block; i++)
        if (indices[times * block + i] != indices[i] + times * stride) return false;
    return true;
}

static qd_view longest_view(const uint64_t *indices, uint64_t n_indices) {
    qd_view view = {.offset = indices[0]};
    for (uint64_t block = 1;
         view.n_axes < MAX_AXES && 2 * block <= n_indices && indices[block] >= indices[0];) {
        uint64_t stride = indices[block] - indices[0], count = 1;
        while ((count + 1) * block <= n_indices && repeats(indices, block, count, stride)) count++;
        if (count == 1) break;
        memmove(view.counts + 1, view.counts, view.n_axes * sizeof *view.counts);
        memmove(view.strides + 1, view.strides, view.n_axes++ * sizeof *view.strides);
        view.counts[0] = count;
        view.strides[0] = stride;
        block *= count;
    }
    return view.n_axes ? view : qd_run_view(indices[0], 1);
}

static uint64_t count_picked(const qd_view *view) {
    return qd_shape_elements(view->counts, view->n_axes);
}

qd_status qd_find_picks(const uint64_t *indices, uint64_t n_indices, qd_picks *picks) {
    for (uint64_t at = 0; at < n_indices; at += count_picked(&picks->items[picks->count - 1]))
        QD_APPEND(*picks, longest_view(indices + at, n_indices - at));
    return QD_OK;
}

qd_status qd_tensor_take_rows(qd_arena *arena, const qd_tensor *input, const qd_picks *picks,
                              qd_tensor *result) {
    qd_tensor *runs = calloc(picks->count, sizeof *runs);
    QD_NEED(runs);
    qd_status status = QD_OK;
    for (size_t i = 0; status == QD_OK && i < picks->count; i++) {
        uint64_t shape[] = {count_picked(&picks->items[i]), input->shape[input->n_dims - 1]};
        status =
            qd_tensor_pick_rows(arena, input, &picks->items[i], shape, input->n_dims > 1 ? 2 : 1, &runs[i]);
    }
    if (status == QD_OK) status = qd_tensor_join_rows(arena, runs, picks->count, result);
    free(runs);
    return status;
}

qd_status qd_tensor_take_columns(qd_arena *arena, const qd_tensor *input, const qd_picks *picks,
                                 qd_tensor *result) {
    qd_array values, *runs;
    QD_NEW(arena, runs, picks->count);
    QD_TRY(qd_expr_values(arena, input, &values));
    for (size_t i = 0; i < picks->count; i++) {
        const qd_view *columns = &picks->items[i];
        qd_view view = {.offset = columns->offset,
                        .n_axes = columns->n_axes + 1,
                        .counts = {input->shape[0]},
                        .strides = {input->shape[1]}};
        memcpy(view.counts + 1, columns->counts, columns->n_axes * sizeof *view.counts);
        memcpy(view.strides + 1, columns->strides, columns->n_axes * sizeof *view.strides);
        uint64_t shape[] = {input->shape[0], count_picked(columns)};
        qd_array form = {.dtype = values.dtype, .n_dims = 2, .shape = shape};
        QD_TRY(qd_expr_view(arena, &values, &view, form, &runs[i]));
    }
    if (picks->count > 1) QD_TRY(qd_expr_concat(arena, runs, picks->count, 1, runs));
    return qd_tensor_of_values(arena, input, runs, result);
}
