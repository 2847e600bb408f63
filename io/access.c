#include "access.h"

#include "file.h"
#include "h5.h"
#include "h5_shared.h"
#include "synth.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_OPEN_FILES = 64, MAX_SHARED_FILES = 2 };

typedef struct {
    char *path, *label;
    int fd;
    bool is_output, is_dirty;
    uint64_t last_use;
    qd_h5_shared *shared;
} open_file;

struct qd_access {
    open_file files[MAX_OPEN_FILES];
    open_file shared[MAX_SHARED_FILES];
    size_t n_shared;
    uint64_t clock, memory_bytes;
};

void qd_access_start_libraries(void) {
    qd_h5_start();
}

qd_status qd_access_open(qd_access **access, uint64_t memory_bytes) {
    QD_NEED(*access = calloc(1, sizeof **access));
    (*access)->memory_bytes = memory_bytes;
    return QD_OK;
}

static void forget(open_file *file) {
    if (file->path && file->fd >= 0) close(file->fd);
    free(file->path);
    free(file->label);
    *file = (open_file){0};
}

static qd_status retire(open_file *file) {
    qd_status status = QD_OK;
    if (file->is_dirty) {
        status = qd_sync_and_close(file->fd, QD_OK, file->label);
        file->fd = -1;
    }
    forget(file);
    return status;
}

static qd_status open_store(open_file *file, const qd_store *store, bool is_output) {
    *file = (open_file){.path = strdup(store->path), .label = strdup(store->label), .is_output = is_output};
    qd_status status = file->path && file->label ? QD_OK : qd_fail_memory();
    file->fd = status == QD_OK ? open(store->path, (is_output ? O_RDWR : O_RDONLY) | O_CLOEXEC) : -1;
    if (status == QD_OK && file->fd < 0) status = qd_fail_errno("%s: cannot open it", store->label);
    if (status != QD_OK) forget(file);
    return status;
}

static qd_status find_file(qd_access *access, const qd_store *store, bool is_output, open_file **found) {
    bool is_shared = store->kind == QD_STORE_HDF5;
    open_file *files = is_shared ? access->shared : access->files, *oldest = files;
    for (open_file *file = files; file < files + (is_shared ? access->n_shared : MAX_OPEN_FILES); file++) {
        if (file->path && file->is_output == is_output && strcmp(file->path, store->path) == 0) {
            file->last_use = ++access->clock;
            *found = file;
            return QD_OK;
        }
        if (file->last_use < oldest->last_use) oldest = file;
    }
    if (is_shared) return qd_fail("%s: the ranks have not opened it together", store->label);
    QD_TRY(retire(oldest));
    QD_TRY(open_store(oldest, store, is_output));
    oldest->last_use = ++access->clock;
    *found = oldest;
    return QD_OK;
}

qd_status qd_access_read(qd_access *access, const qd_array *array, uint64_t offset_bytes, uint64_t n_bytes,
                         void *bytes) {
    const qd_store *store = array->store;
    offset_bytes += store->kind == QD_STORE_HDF5 ? 0 : array->offset_bytes;
    if (store->kind == QD_STORE_GAUSSIAN || store->kind == QD_STORE_CONSTANT) {
        qd_synth_read(store, offset_bytes, n_bytes, bytes);
        return QD_OK;
    }
    open_file *file;
    QD_TRY(find_file(access, store, false, &file));
    if (!file->shared) return qd_read_at(file->fd, bytes, n_bytes, offset_bytes, store->label);
    QD_TRY_IN(qd_h5_shared_read(file->shared, array->dataset, offset_bytes, n_bytes, bytes),
              "%s: cannot read it", store->label);
    return QD_OK;
}

qd_status qd_access_write(qd_access *access, const qd_array *array, uint64_t offset_bytes, uint64_t n_bytes,
                          const void *bytes) {
    open_file *file;
    QD_TRY(find_file(access, array->store, true, &file));
    file->is_dirty = true;
    if (!file->shared)
        return qd_write_at(file->fd, bytes, n_bytes, array->offset_bytes + offset_bytes, file->label);
    QD_TRY_IN(qd_h5_shared_write(file->shared, array->dataset, offset_bytes, n_bytes, bytes),
              "%s: cannot write it", file->label);
    return QD_OK;
}

qd_status qd_access_sync(qd_access *access) {
    for (size_t i = 0; i < MAX_OPEN_FILES; i++) QD_TRY(retire(&access->files[i]));
    /* H5Fclose never syncs and ignores a failed close, so the rank's own descriptor has to tell. */
    for (open_file *file = access->shared; file < access->shared + access->n_shared; file++)
        if (file->is_dirty && fsync(file->fd) != 0) return qd_fail_errno("%s: cannot sync it", file->label);
    return QD_OK;
}

qd_status qd_access_prepare_shared(qd_access *access, const qd_store *store, bool is_output) {
    if (access->n_shared == MAX_SHARED_FILES)
        return qd_fail("%s: too many HDF5 files in one job", store->label);
    open_file *file = &access->shared[access->n_shared];
    QD_TRY(open_store(file, store, is_output));
    access->n_shared++;
    return qd_h5_shared_new(&file->shared, is_output ? 0 : access->memory_bytes / 2);
}

qd_status qd_access_open_shared(qd_access *access, MPI_Comm comm) {
    open_file *file = &access->shared[access->n_shared - 1];
    QD_TRY_IN(qd_h5_shared_open(file->shared, file->fd, file->is_output, comm), "%s: cannot open it",
              file->label);
    return QD_OK;
}

qd_status qd_access_close_shared(qd_access *access) {
    open_file *file = &access->shared[--access->n_shared];
    qd_status status = qd_h5_shared_close(file->shared);
    if (status != QD_OK) qd_prefix_message("%s: cannot close it", file->label);
    free(file->shared);
    if (status == QD_OK) return retire(file);
    forget(file);
    return status;
}

void qd_access_close(qd_access *access) {
    if (!access) return;
    for (size_t i = 0; i < MAX_OPEN_FILES; i++) forget(&access->files[i]);
    for (size_t i = 0; i < access->n_shared; i++) {
        free(access->shared[i].shared);
        forget(&access->shared[i]);
    }
    free(access);
}
