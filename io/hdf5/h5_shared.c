#include "h5_shared.h"

#include "arena.h"
#include "arithmetic.h"
#include "h5_types.h"
#include "scheme.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { CHUNK_CACHE_SLOTS = 12289 };

typedef struct {
    char *path;
    hid_t id, type, space;
} open_dataset;

struct qd_h5_shared {
    hid_t id;
    uint64_t chunk_cache_bytes;
    /* A writer alternates between a tensor's parts. A reader keeps one, and so one chunk cache. */
    open_dataset datasets[QD_MAX_PARTS];
    size_t n_slots, n_opened;
};

qd_status qd_h5_shared_new(qd_h5_shared **file, uint64_t chunk_cache_bytes) {
    QD_NEED(*file = calloc(1, sizeof **file));
    (*file)->id = -1;
    (*file)->chunk_cache_bytes = chunk_cache_bytes;
    return QD_OK;
}

qd_status qd_h5_shared_open(qd_h5_shared *file, int fd, bool is_output, MPI_Comm comm) {
    qd_h5_scope scope = {0};
    hid_t access = qd_h5_access_list(&scope);
    H5Pset_fapl_mpio(access, comm, MPI_INFO_NULL);
    /* With a preemption of 1, chunks that are partly read would never be evicted. */
    H5Pset_cache(access, 0, CHUNK_CACHE_SLOTS, file->chunk_cache_bytes, 0.75);
    errno = 0;
    file->id = H5Fopen(qd_path_of_fd(fd).text, is_output ? H5F_ACC_RDWR : H5F_ACC_RDONLY, access);
    file->n_slots = is_output ? QD_MAX_PARTS : 1;
    return qd_h5_leave(&scope, QD_OK);
}

static void close_dataset(open_dataset *dataset) {
    if (!dataset->path) return;
    H5Sclose(dataset->space);
    H5Tclose(dataset->type);
    H5Dclose(dataset->id);
    free(dataset->path);
    dataset->path = NULL;
}

qd_status qd_h5_shared_close(qd_h5_shared *file) {
    for (size_t i = 0; i < file->n_slots; i++) close_dataset(&file->datasets[i]);
    errno = 0;
    if (file->id >= 0) H5Fclose(file->id);
    return qd_h5_status();
}

static qd_status find_dataset(qd_h5_shared *file, const char *path, open_dataset **found) {
    for (size_t i = 0; i < file->n_slots; i++) {
        *found = &file->datasets[i];
        if ((*found)->path && strcmp((*found)->path, path) == 0) return QD_OK;
    }
    open_dataset *dataset = *found = &file->datasets[file->n_opened++ % qd_max(file->n_slots, 1)];
    close_dataset(dataset);
    dataset->id = H5Dopen2(file->id, path, H5P_DEFAULT);
    QD_TRY(qd_h5_status());
    dataset->type = qd_h5_memory_type(dataset->id);
    dataset->space = H5Dget_space(dataset->id);
    QD_NEED(dataset->path = strdup(path));
    return qd_h5_status();
}

/* Selects the longest box that starts at element `first` and holds at most `n_wanted` consecutive ones.
 * Returns a memory space of the same shape, which is the only case that HDF5 copies quickly. */
static hid_t select_run(hid_t space, uint64_t first, uint64_t n_wanted, uint64_t *n_selected) {
    hsize_t shape[H5S_MAX_RANK], start[H5S_MAX_RANK], count[H5S_MAX_RANK];
    int n_dims = H5Sget_simple_extent_dims(space, shape, NULL);
    *n_selected = 1;
    if (n_dims <= 0) return H5Screate(H5S_SCALAR);
    bool is_whole_so_far = true;
    for (int axis = n_dims - 1; axis >= 0; axis--) {
        start[axis] = first % qd_max(shape[axis], 1);
        first /= qd_max(shape[axis], 1);
        count[axis] =
            is_whole_so_far ? qd_max(1, qd_min(shape[axis] - start[axis], n_wanted / *n_selected)) : 1;
        is_whole_so_far &= count[axis] == shape[axis];
        *n_selected *= count[axis];
    }
    H5Sselect_hyperslab(space, H5S_SELECT_SET, start, NULL, count, NULL);
    return H5Screate_simple(n_dims, count, NULL);
}

static qd_status transfer(qd_h5_shared *file, const char *path, uint64_t offset_bytes, uint64_t n_bytes,
                          char *into, const char *from) {
    open_dataset *dataset;
    errno = 0;
    QD_TRY(find_dataset(file, path, &dataset));
    uint64_t element_bytes = qd_max(H5Tget_size(dataset->type), 1);
    if (n_bytes % element_bytes != 0) return qd_fail("it changed while it was being read; run again");
    for (uint64_t done = 0, n_elements; done < n_bytes; done += n_elements * element_bytes) {
        hid_t memory = select_run(dataset->space, (offset_bytes + done) / element_bytes,
                                  (n_bytes - done) / element_bytes, &n_elements);
        if (into) {
            /* HDF5 leaves the buffer as it is for a dataset that was never written and has no fill value. */
            if (H5Dget_offset(dataset->id) == HADDR_UNDEF) memset(into + done, 0, n_elements * element_bytes);
            H5Dread(dataset->id, dataset->type, memory, dataset->space, H5P_DEFAULT, into + done);
        } else {
            H5Dwrite(dataset->id, dataset->type, memory, dataset->space, H5P_DEFAULT, from + done);
        }
        H5Sclose(memory);
        QD_TRY(qd_h5_status());
    }
    return QD_OK;
}

qd_status qd_h5_shared_read(qd_h5_shared *file, const char *dataset, uint64_t offset_bytes, uint64_t n_bytes,
                            void *bytes) {
    return transfer(file, dataset, offset_bytes, n_bytes, bytes, NULL);
}

qd_status qd_h5_shared_write(qd_h5_shared *file, const char *dataset, uint64_t offset_bytes, uint64_t n_bytes,
                             const void *bytes) {
    return transfer(file, dataset, offset_bytes, n_bytes, NULL, bytes);
}
