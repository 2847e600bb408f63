#include "h5_datasets.h"

#include "arena.h"
#include "arithmetic.h"
#include "h5_child.h"
#include "h5_types.h"
#include "scatter.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { CHUNK_CACHE_SLOTS = 12289, MIN_STRIPS = 8, MAX_CACHED_PLAIN_CHUNK_BYTES = 8 << 20 };

static void close_dataset(qd_h5_dataset *dataset) {
    if (!dataset->is_open) return;
    H5Sclose(dataset->space);
    H5Tclose(dataset->type);
    H5Dclose(dataset->id);
    free(dataset->path);
    *dataset = (qd_h5_dataset){0};
}

qd_status qd_h5_datasets_close(qd_h5_datasets *file) {
    for (size_t i = 0; i < file->n_slots; i++) close_dataset(&file->datasets[i]);
    errno = 0;
    if (file->id >= 0) H5Fclose(file->id);
    return qd_h5_status();
}

/* HDF5 would make a call for each row of each chunk, unless a column of chunks is read into a buffer of its
 * own. */
static bool is_read_in_strips(const qd_array *array) {
    qd_chunking chunk = array->chunk;
    return !chunk.is_compressed && chunk.n_cols &&
           chunk.n_cols <= array->shape[array->n_dims - 1] / MIN_STRIPS;
}

/* An array whose rows are cut is read far ahead, and each such read visits a chunk once. */
static uint64_t cache_bytes(const qd_h5_datasets *file, const qd_array *array) {
    qd_chunking chunk = array->chunk;
    if (chunk.is_compressed) return chunk.n_cols ? chunk.n_bytes : file->chunk_cache_bytes;
    return chunk.n_cols && !is_read_in_strips(array) && chunk.n_bytes <= MAX_CACHED_PLAIN_CHUNK_BYTES
               ? chunk.n_bytes
               : 0;
}

/* The one that is open under that path or, without one, that address; or else a closed one to open it in. */
static qd_h5_dataset *find_slot(qd_h5_datasets *file, const char *path, uint64_t address) {
    qd_h5_dataset *slot = file->datasets, *end = slot + file->n_slots, *oldest = slot;
    for (; slot < end; slot++) {
        if (slot->is_open && (path ? slot->path && strcmp(slot->path, path) == 0 : slot->address == address))
            break;
        if (slot->last_use < oldest->last_use) oldest = slot;
    }
    if (slot == end) close_dataset(slot = oldest);
    slot->last_use = ++file->clock;
    return slot;
}

static qd_status describe(qd_h5_dataset *dataset) {
    dataset->type = qd_h5_memory_type(dataset->id);
    dataset->space = H5Dget_space(dataset->id);
    dataset->is_open = true;
    return qd_h5_status();
}

static qd_status open_input(const qd_h5_datasets *file, const qd_array *array, qd_h5_dataset *dataset) {
    hid_t access = H5Pcreate(H5P_DATASET_ACCESS);
    /* With a preemption of 1, chunks that are partly read would never be evicted. */
    H5Pset_chunk_cache(access, CHUNK_CACHE_SLOTS, cache_bytes(file, array), 0.75);
    dataset->id = H5Dopen2(file->id, array->dataset, access);
    H5Pclose(access);
    QD_TRY(qd_h5_status());
    QD_TRY(qd_h5_check_storage(dataset->id));
    QD_NEED(dataset->path = strdup(array->dataset));
    return describe(dataset);
}

static qd_status open_output(const qd_h5_datasets *file, uint64_t address, qd_h5_dataset *dataset) {
    dataset->address = address;
    dataset->id = H5Oopen_by_addr(file->id, address);
    QD_TRY(qd_h5_status());
    return describe(dataset);
}

typedef struct {
    size_t n_dims;
    uint64_t start[H5S_MAX_RANK], count[H5S_MAX_RANK];
} hyperslab;

/* The memory space has the hyperslab's shape, which is the only case that HDF5 copies quickly. */
static qd_status move_slab(const qd_h5_dataset *dataset, const hyperslab *slab, void *into,
                           const void *from) {
    hsize_t start[H5S_MAX_RANK], count[H5S_MAX_RANK];
    for (size_t i = 0; i < slab->n_dims; i++) start[i] = slab->start[i], count[i] = slab->count[i];
    if (slab->n_dims) H5Sselect_hyperslab(dataset->space, H5S_SELECT_SET, start, NULL, count, NULL);
    hid_t memory = slab->n_dims ? H5Screate_simple((int)slab->n_dims, count, NULL) : H5Screate(H5S_SCALAR);
    /* HDF5 leaves the buffer as it is for data that was never written and has no fill value. */
    if (into && H5Dget_offset(dataset->id) == HADDR_UNDEF)
        memset(into, 0, qd_shape_elements(slab->count, slab->n_dims) * H5Tget_size(dataset->type));
    if (into)
        H5Dread(dataset->id, dataset->type, memory, dataset->space, H5P_DEFAULT, into);
    else
        H5Dwrite(dataset->id, dataset->type, memory, dataset->space, H5P_DEFAULT, from);
    H5Sclose(memory);
    qd_h5_child_step();
    return qd_h5_status();
}

static qd_status read_strips(const qd_h5_dataset *dataset, hyperslab slab, uint64_t strip_cols, size_t width,
                             char *into) {
    size_t last = slab.n_dims - 1;
    uint64_t n_rows = qd_shape_elements(slab.count, last), n_cols = slab.count[last];
    void *strip = malloc(n_rows * strip_cols * width);
    QD_NEED(strip);
    qd_status status = QD_OK;
    for (slab.start[last] = 0; status == QD_OK && slab.start[last] < n_cols; slab.start[last] += strip_cols) {
        slab.count[last] = qd_min(strip_cols, n_cols - slab.start[last]);
        status = move_slab(dataset, &slab, strip, NULL);
        qd_axis axes[] = {{n_rows, slab.count[last], n_cols}, {slab.count[last], 1, 1}};
        if (status == QD_OK) qd_scatter(strip, into + slab.start[last] * width, axes, 2, width);
    }
    free(strip);
    return status;
}

qd_status qd_h5_datasets_read(qd_h5_datasets *file, const qd_array *array, uint64_t offset_bytes,
                              uint64_t n_bytes, void *bytes) {
    qd_h5_dataset *dataset = find_slot(file, array->dataset, 0);
    char *into = bytes;
    errno = 0;
    if (!dataset->is_open) QD_TRY(open_input(file, array, dataset));
    bool is_packed = qd_dtype_bits(array->dtype) < 8;
    uint64_t width = qd_dtype_bytes(array->dtype, 1), packed_bytes = qd_array_bytes(array);
    hyperslab slab = {.n_dims = is_packed ? 1 : array->n_dims};
    if (H5Tget_size(dataset->type) != width || H5Sget_simple_extent_ndims(dataset->space) != (int)slab.n_dims)
        return qd_fail("it changed while it was being read; run again");
    for (uint64_t done = 0, n; done < n_bytes; done += n * width) {
        n = qd_leading_block(is_packed ? &packed_bytes : array->shape, slab.n_dims,
                             (offset_bytes + done) / width, (n_bytes - done) / width, slab.start, slab.count);
        if (is_read_in_strips(array) && n > array->shape[array->n_dims - 1])
            QD_TRY(read_strips(dataset, slab, array->chunk.n_cols, width, into + done));
        else
            QD_TRY(move_slab(dataset, &slab, into + done, NULL));
    }
    return QD_OK;
}

qd_status qd_h5_datasets_write(qd_h5_datasets *file, uint64_t address, uint64_t offset_bytes,
                               uint64_t n_bytes, const void *bytes) {
    qd_h5_dataset *dataset = find_slot(file, NULL, address);
    errno = 0;
    if (!dataset->is_open) QD_TRY(open_output(file, address, dataset));
    hsize_t extents[H5S_MAX_RANK];
    int n_dims = H5Sget_simple_extent_dims(dataset->space, extents, NULL);
    uint64_t shape[H5S_MAX_RANK], width = H5Tget_size(dataset->type),
                                  start_bytes = H5Dget_offset(dataset->id);
    QD_TRY(qd_h5_status());
    hyperslab slab = {.n_dims = (size_t)n_dims};
    for (size_t i = 0; i < slab.n_dims; i++) shape[i] = extents[i];
    if (offset_bytes < start_bytes ||
        !qd_within(offset_bytes - start_bytes, n_bytes, qd_shape_elements(shape, slab.n_dims) * width))
        return qd_fail("it changed while it was being written; run again");

    for (uint64_t done = 0, n; done < n_bytes; done += n * width) {
        n = qd_leading_block(shape, slab.n_dims, (offset_bytes - start_bytes + done) / width,
                             (n_bytes - done) / width, slab.start, slab.count);
        QD_TRY(move_slab(dataset, &slab, NULL, (const char *)bytes + done));
    }
    return QD_OK;
}
