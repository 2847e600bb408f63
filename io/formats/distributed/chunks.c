#include "chunks.h"

#include "arithmetic.h"

/* The pieces of a tensor travel with each run of its slices, so they stay few. */
enum { MIN_CHUNK_BYTES = 32 << 20, MAX_CHUNKS = 128 };

/* Steps along the first axis. */
static uint64_t choose_chunk_steps(const qd_tensor *tensor) {
    const qd_array *array = tensor->parts;
    uint64_t n_steps = array->shape[0], step_elements = qd_tensor_elements(tensor) / n_steps;
    uint64_t slice_reach = (tensor->slice.n_rows - 1) * tensor->view.n_cols + tensor->slice.n_cols;
    uint64_t least_elements = qd_max(MIN_CHUNK_BYTES / qd_dtype_bytes(array->dtype, 1), slice_reach);
    uint64_t n_chunks = n_steps / qd_ceil_div(least_elements, step_elements);
    return qd_ceil_div(n_steps, qd_min(qd_max(n_chunks, 1), MAX_CHUNKS));
}

qd_status qd_cut_into_chunks(qd_model *model, qd_tensor *tensor) {
    qd_array *array = tensor->parts, whole = *array;
    bool is_cut = qd_array_bytes(array) > MIN_CHUNK_BYTES && qd_dtype_bits(array->dtype) >= 8;
    uint64_t chunk_steps = is_cut ? choose_chunk_steps(tensor) : 0;
    array->n_pieces = is_cut ? (uint32_t)qd_ceil_div(whole.shape[0], chunk_steps) : 1;
    QD_NEW(&model->arena, array->pieces, array->n_pieces);
    for (size_t i = 0; i < array->n_pieces; i++) {
        array->pieces[i] = whole;
        if (!is_cut) break;
        uint64_t *shape = qd_arena_copy(&model->arena, whole.shape, whole.n_dims * sizeof *shape);
        QD_NEED(shape);
        shape[0] = qd_min(chunk_steps, whole.shape[0] - i * chunk_steps);
        array->pieces[i].shape = shape;
    }
    return QD_OK;
}
