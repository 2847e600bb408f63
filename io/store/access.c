#include "access.h"

#include "arithmetic.h"
#include "arranged.h"
#include "evaluate.h"
#include "file.h"
#include "gather.h"
#include "gaussian.h"
#include "h5.h"
#include "h5_child.h"
#include "h5_read.h"
#include "h5_shared.h"
#include "leaves.h"
#include "nfs.h"
#include "timesheet.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_OPEN_FILES = 64 };

typedef struct {
    char *path, *label;
    int fd;
    bool is_output, is_dirty;
    uint64_t last_use;
    qd_h5_shared *shared;
} open_file;

/* More of a scattered array than was asked for, which makes each of its small reads longer. */
typedef struct {
    const qd_array *array;
    uint64_t horizon_bytes, offset_bytes, n_bytes, capacity;
    char *bytes;
} read_ahead;

struct qd_access {
    qd_reader reader;
    qd_evaluator evaluator;
    open_file files[MAX_OPEN_FILES]; /* outputs, and the inputs of datasets */
    open_file shared;
    uint64_t clock, memory_bytes;
    bool is_comparing, is_alone;
    read_ahead ahead;
    char staging[QD_STAGING_BYTES];
};

void qd_access_start_libraries(void) {
    qd_h5_child_start();
    qd_h5_start();
}

qd_status qd_access_open(qd_access **access, uint64_t memory_bytes, bool is_comparing, bool is_alone) {
    QD_NEED(*access = calloc(1, sizeof **access));
    (*access)->memory_bytes = memory_bytes;
    (*access)->evaluator.memory_bytes = memory_bytes;
    (*access)->is_comparing = is_comparing;
    (*access)->is_alone = is_alone;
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

static qd_status open_store(const qd_access *access, open_file *file, const qd_store *store, bool is_output) {
    *file = (open_file){.path = strdup(store->path), .label = strdup(store->label), .is_output = is_output};
    qd_status status = file->path && file->label ? QD_OK : qd_fail_memory();
    file->fd = -1;
    if (status == QD_OK && !is_output) status = qd_open_input(store->path, &file->fd, &(uint64_t){0});
    if (status == QD_OK && is_output)
        file->fd = open(store->path, (access->is_comparing ? O_RDONLY : O_RDWR) | O_CLOEXEC);
    if (status == QD_OK && file->fd < 0) status = qd_fail_errno("%s: cannot open it", store->label);
    if (status != QD_OK) forget(file);
    return status;
}

static qd_status find_file(qd_access *access, const qd_store *store, bool is_output, open_file **found) {
    if (qd_access_is_shared(store) && !access->is_comparing) {
        *found = &access->shared;
        return access->shared.path ? QD_OK
                                   : qd_fail("%s: the ranks have not opened it together", store->label);
    }
    open_file *oldest = access->files;
    for (open_file *file = access->files; file < access->files + MAX_OPEN_FILES; file++) {
        if (file->path && file->is_output == is_output && strcmp(file->path, store->path) == 0) {
            file->last_use = ++access->clock;
            *found = file;
            return QD_OK;
        }
        if (file->last_use < oldest->last_use) oldest = file;
    }
    QD_TRY(retire(oldest));
    QD_TRY(open_store(access, oldest, store, is_output));
    qd_status status = !is_output || access->is_comparing || access->is_alone
                           ? QD_OK
                           : qd_nfs_bypass_cache(oldest->fd, store->label);
    if (status != QD_OK) {
        forget(oldest);
        return status;
    }
    oldest->last_use = ++access->clock;
    *found = oldest;
    return QD_OK;
}

/* A multiple of this read, so that the next ones of its size are served whole. */
static uint64_t bytes_ahead(const qd_access *access, uint64_t offset_bytes, uint64_t n_bytes) {
    return qd_min(access->memory_bytes / 2 / n_bytes * n_bytes, access->ahead.horizon_bytes - offset_bytes);
}

static qd_status read_dataset(qd_access *access, const qd_array *array, uint64_t offset_bytes,
                              uint64_t n_bytes, void *bytes) {
    if (n_bytes == 0) return QD_OK;
    open_file *file;
    QD_TRY(find_file(access, array->store, false, &file));
    qd_h5_reading reading = {
        .offset_bytes = offset_bytes,
        .n_bytes = n_bytes,
        .n_ahead_bytes = array == access->ahead.array ? bytes_ahead(access, offset_bytes, n_bytes) : 0,
        .chunk_cache_bytes = access->memory_bytes / 2};
    QD_TRY_IN(qd_h5_read(file->fd, array, reading, bytes), "%s: cannot read it", file->label);
    return QD_OK;
}

static qd_status read_directly(qd_access *access, const qd_array *array, uint64_t offset_bytes,
                               uint64_t n_bytes, void *bytes, uint32_t *crc) {
    const qd_store *store = array->store;
    if (array->expr) return qd_evaluate(&access->evaluator, array, offset_bytes, n_bytes, bytes, crc);
    if (array->boxes) {
        uint64_t width = qd_dtype_bytes(array->dtype, 1);
        return qd_gather(&(qd_gatherer){.reader = &access->reader, .staging = access->staging, .crc = crc},
                         array, offset_bytes / width, n_bytes / width, bytes);
    }
    if (store->kind == QD_STORE_GAUSSIAN) {
        qd_gaussian_read(store, array->offset_bytes + offset_bytes, n_bytes, bytes);
        return QD_OK;
    }
    if (array->dataset) return read_dataset(access, array, offset_bytes, n_bytes, bytes);
    return qd_range_read(&access->reader,
                         (qd_range){.store = store, .offset_bytes = 0, .size_bytes = store->size_bytes},
                         array->offset_bytes + offset_bytes, n_bytes, bytes);
}

void qd_access_expect(qd_access *access, const qd_array *array, uint64_t horizon_bytes) {
    access->ahead.array = array && qd_is_scattered(array) ? array : NULL;
    access->ahead.horizon_bytes = horizon_bytes;
    access->ahead.n_bytes = 0;
}

static qd_status read_through_ahead(qd_access *access, uint64_t offset_bytes, uint64_t n_bytes, void *bytes) {
    read_ahead *ahead = &access->ahead;
    if (offset_bytes < ahead->offset_bytes ||
        !qd_within(offset_bytes - ahead->offset_bytes, n_bytes, ahead->n_bytes)) {
        uint64_t n_wanted = bytes_ahead(access, offset_bytes, n_bytes);
        if (n_wanted <= n_bytes)
            return read_directly(access, ahead->array, offset_bytes, n_bytes, bytes, NULL);
        ahead->n_bytes = 0;
        if (ahead->capacity < n_wanted) {
            free(ahead->bytes);
            ahead->capacity = 0;
            QD_NEED(ahead->bytes = malloc(n_wanted));
            ahead->capacity = n_wanted;
        }
        QD_TRY(read_directly(access, ahead->array, offset_bytes, n_wanted, ahead->bytes, NULL));
        ahead->offset_bytes = offset_bytes;
        ahead->n_bytes = n_wanted;
    }
    memcpy(bytes, ahead->bytes + (offset_bytes - ahead->offset_bytes), n_bytes);
    return QD_OK;
}

static qd_status read_unarranged(void *access, const qd_array *array, uint64_t offset_bytes, uint64_t n_bytes,
                                 void *bytes) {
    return read_directly(access, array, offset_bytes, n_bytes, bytes, NULL);
}

static qd_status read_array(void *context, const qd_array *array, uint64_t offset_bytes, uint64_t n_bytes,
                            void *bytes, uint32_t *crc) {
    qd_access *access = context;
    if (qd_is_arranged(array))
        return qd_arranged_read(read_unarranged, access, array, offset_bytes, n_bytes, bytes);
    if (array == access->ahead.array && !crc && !array->dataset)
        return read_through_ahead(access, offset_bytes, n_bytes, bytes);
    return read_directly(access, array, offset_bytes, n_bytes, bytes, crc);
}

qd_status qd_access_read(qd_access *access, const qd_array *array, uint64_t offset_bytes, uint64_t n_bytes,
                         void *bytes, uint32_t *crc) {
    qd_activity earlier = qd_turn_to(QD_READING);
    access->evaluator.read = read_array;
    access->evaluator.context = access;
    qd_status status = read_array(access, array, offset_bytes, n_bytes, bytes, crc);
    qd_turn_to(earlier);
    return status;
}

qd_status qd_access_read_back(qd_access *access, const qd_array *array, uint64_t offset_bytes,
                              uint64_t n_bytes, void *bytes) {
    open_file *file;
    QD_TRY(find_file(access, array->store, true, &file));
    return qd_read_at(file->fd, bytes, n_bytes, array->offset_bytes + offset_bytes, file->label);
}

static qd_status compare(qd_access *access, const qd_array *array, uint64_t offset_bytes, uint64_t n_bytes,
                         const char *bytes) {
    for (uint64_t done = 0, n; done < n_bytes; done += n) {
        n = qd_min(n_bytes - done, sizeof access->staging);
        QD_TRY(qd_access_read_back(access, array, offset_bytes + done, n, access->staging));
        if (memcmp(access->staging, bytes + done, n) != 0)
            return qd_fail("%s has other values", array->store->label);
    }
    return QD_OK;
}

static qd_status write_unarranged(void *context, const qd_array *array, uint64_t offset_bytes,
                                  uint64_t n_bytes, void *bytes) {
    qd_access *access = context;
    if (access->is_comparing) return compare(access, array, offset_bytes, n_bytes, bytes);
    open_file *file;
    QD_TRY(find_file(access, array->store, true, &file));
    file->is_dirty = true;
    if (!file->shared)
        return qd_write_at(file->fd, bytes, n_bytes, array->offset_bytes + offset_bytes, file->label);
    QD_TRY_IN(
        qd_h5_shared_write(file->shared, array->dataset, array->offset_bytes + offset_bytes, n_bytes, bytes),
        "%s: cannot write it", file->label);
    return QD_OK;
}

qd_status qd_access_write(qd_access *access, const qd_array *array, uint64_t offset_bytes, uint64_t n_bytes,
                          const void *bytes) {
    qd_activity earlier = qd_turn_to(access->is_comparing ? QD_READING : QD_WRITING);
    qd_status status = qd_is_arranged(array)
                           ? qd_arranged_write(write_unarranged, access, array, offset_bytes, n_bytes, bytes)
                           : write_unarranged(access, array, offset_bytes, n_bytes, (void *)bytes);
    qd_turn_to(earlier);
    return status;
}

static void start_syncing(const open_file *files, size_t n_files) {
    for (size_t i = 0; i < n_files; i++)
        if (files[i].is_dirty) sync_file_range(files[i].fd, 0, 0, SYNC_FILE_RANGE_WRITE);
}

void qd_access_start_syncing(qd_access *access) {
    start_syncing(access->files, MAX_OPEN_FILES);
    start_syncing(&access->shared, 1);
}

qd_status qd_access_sync(qd_access *access) {
    for (size_t i = 0; i < MAX_OPEN_FILES; i++) QD_TRY(retire(&access->files[i]));
    /* H5Fclose never syncs and ignores a failed close, so the rank's own descriptor has to tell. */
    open_file *file = &access->shared;
    if (file->is_dirty && fsync(file->fd) != 0) return qd_fail_errno("%s: cannot sync it", file->label);
    file->is_dirty = false;
    return QD_OK;
}

bool qd_access_is_shared(const qd_store *store) {
    return store->kind == QD_STORE_HDF5;
}

qd_status qd_access_prepare_shared(qd_access *access, const qd_store *store) {
    open_file *file = &access->shared;
    QD_TRY(open_store(access, file, store, true));
    QD_TRY(qd_nfs_check_locks(file->fd, store->label));
    return qd_h5_shared_new(&file->shared, file->fd);
}

qd_status qd_access_open_shared(qd_access *access, MPI_Comm comm, MPI_Info hints) {
    open_file *file = &access->shared;
    QD_TRY_IN(qd_h5_shared_open(file->shared, comm, hints), "%s: cannot open it", file->label);
    return QD_OK;
}

qd_status qd_access_close_shared(qd_access *access) {
    open_file *file = &access->shared;
    qd_status status = qd_h5_shared_close(file->shared);
    if (status != QD_OK) qd_prefix_message("%s: cannot close it", file->label);
    free(file->shared);
    file->is_dirty = true;
    if (status == QD_OK) return retire(file);
    forget(file);
    return status;
}

void qd_access_close(qd_access *access) {
    if (!access) return;
    for (size_t i = 0; i < MAX_OPEN_FILES; i++) forget(&access->files[i]);
    free(access->shared.shared);
    forget(&access->shared);
    qd_reader_close(&access->reader);
    qd_evaluator_free(&access->evaluator);
    free(access->ahead.bytes);
    free(access);
}
