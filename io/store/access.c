#include "access.h"

#include "arithmetic.h"
#include "arranged.h"
#include "evaluate.h"
#include "extents.h"
#include "file.h"
#include "gather.h"
#include "gaussian.h"
#include "h5.h"
#include "h5_child.h"
#include "h5_read.h"
#include "h5_shared.h"
#include "leaves.h"
#include "nfs.h"
#include "read_ahead.h"
#include "timesheet.h"
#include "write_behind.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_OPEN_FILES = 64 };

/* More of a scattered array than was asked for, which makes each of its small reads longer. */
typedef struct {
    const qd_array *array;
    uint64_t horizon_bytes, offset_bytes, n_bytes, capacity;
    char *bytes;
} scattered_window;

struct qd_access {
    qd_reader reader;
    qd_evaluator evaluator;
    qd_open_file files[MAX_OPEN_FILES]; /* outputs, and the inputs of datasets */
    qd_open_file shared;
    uint64_t clock, memory_bytes;
    bool is_comparing, is_alone;
    scattered_window ahead;
    qd_overlap overlap;
    qd_read_ahead *read_ahead; /* these two may be NULL */
    qd_write_behind *write_behind;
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

qd_status qd_access_overlap(qd_access *access, qd_overlap overlap) {
    access->overlap = overlap;
    access->shared.spares_cache = overlap.spares_cache;
    if (overlap.buffer_bytes > 0 || overlap.spares_cache) {
        QD_TRY(qd_read_ahead_open(&access->read_ahead, overlap.buffer_bytes / 2, overlap.spares_cache));
        access->reader.fetch = qd_read_ahead_fetch;
        access->reader.fetch_context = access->read_ahead;
    }
    /* A shared file is written through MPI, while the rank goes on exchanging messages. */
    bool may_use_thread = overlap.is_mpi_thread_safe || !access->shared.path;
    return qd_write_behind_open(&access->write_behind, access->memory_bytes,
                                may_use_thread ? overlap.buffer_bytes / 2 : 0);
}

qd_status qd_access_is_far(qd_access *access, const qd_array *array, bool *is_far) {
    *is_far = false;
    return access->read_ahead && array->store ? qd_read_ahead_is_far(access->read_ahead, array->store, is_far)
                                              : QD_OK;
}

typedef struct {
    qd_read_ahead *read_ahead;
    uint64_t step;
} forecast;

static qd_status expect_extent(void *context, qd_range bytes) {
    const forecast *f = context;
    return qd_read_ahead_expect(f->read_ahead, f->step, bytes);
}

qd_status qd_access_forecast(qd_access *access, uint64_t step, const qd_array *array, uint64_t offset_bytes,
                             uint64_t n_bytes) {
    uint64_t bits = qd_dtype_bits(array->dtype);
    qd_run run = {.first = offset_bytes * 8 / bits, .end = (offset_bytes + n_bytes) * 8 / bits};
    return qd_each_extent(array, run, expect_extent,
                          &(forecast){.read_ahead = access->read_ahead, .step = step});
}

qd_status qd_access_reach(qd_access *access, uint64_t step) {
    return qd_read_ahead_reach(access->read_ahead, step);
}

static qd_status flush_writes(qd_access *access) {
    return access->write_behind ? qd_write_behind_flush(access->write_behind) : QD_OK;
}

static qd_status find_file(qd_access *access, const qd_store *store, bool is_output, qd_open_file **found) {
    if (qd_access_is_shared(store) && !access->is_comparing) {
        *found = &access->shared;
        return access->shared.path ? QD_OK
                                   : qd_fail("%s: the ranks have not opened it together", store->label);
    }
    qd_open_file *oldest = access->files;
    for (qd_open_file *file = access->files; file < access->files + MAX_OPEN_FILES; file++) {
        if (file->path && file->is_output == is_output && strcmp(file->path, store->path) == 0) {
            file->last_use = ++access->clock;
            *found = file;
            return QD_OK;
        }
        if (file->last_use < oldest->last_use) oldest = file;
    }
    if (oldest->is_output) QD_TRY(flush_writes(access));
    QD_TRY(qd_open_file_retire(oldest));
    QD_TRY(qd_open_file_open(oldest, store, is_output, access->is_comparing ? O_RDONLY : O_RDWR));
    oldest->spares_cache = access->overlap.spares_cache;
    qd_status status = !is_output || access->is_comparing || access->is_alone
                           ? QD_OK
                           : qd_nfs_bypass_cache(oldest->fd, store->label);
    if (status != QD_OK) {
        qd_open_file_forget(oldest);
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
    qd_open_file *file;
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
    scattered_window *ahead = &access->ahead;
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
    qd_open_file *file;
    QD_TRY(flush_writes(access));
    QD_TRY(find_file(access, array->store, true, &file));
    return qd_open_file_read(file, array->offset_bytes + offset_bytes, n_bytes, bytes);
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
    qd_open_file *file;
    QD_TRY(find_file(access, array->store, true, &file));
    offset_bytes += array->offset_bytes;
    if (!access->write_behind)
        return qd_open_file_write(file, array->dataset_address, offset_bytes, n_bytes, bytes);
    return qd_write_behind_add(access->write_behind, file, array->dataset_address, offset_bytes, n_bytes,
                               bytes);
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

qd_status qd_access_sync(qd_access *access) {
    QD_TRY(flush_writes(access));
    for (size_t i = 0; i < MAX_OPEN_FILES; i++) QD_TRY(qd_open_file_retire(&access->files[i]));
    /* H5Fclose never syncs and ignores a failed close, so the rank's own descriptor has to tell. */
    return qd_open_file_sync(&access->shared);
}

bool qd_access_is_shared(const qd_store *store) {
    return store->kind == QD_STORE_HDF5;
}

qd_status qd_access_prepare_shared(qd_access *access, const qd_store *store) {
    qd_open_file *file = &access->shared;
    QD_TRY(qd_open_file_open(file, store, true, O_RDWR));
    QD_TRY(qd_nfs_check_locks(file->fd, store->label));
    return qd_h5_shared_new(&file->shared, file->fd);
}

qd_status qd_access_open_shared(qd_access *access, MPI_Comm comm, MPI_Info hints) {
    qd_open_file *file = &access->shared;
    QD_TRY_IN(qd_h5_shared_open(file->shared, comm, hints), "%s: cannot open it", file->label);
    return QD_OK;
}

qd_status qd_access_close_shared(qd_access *access) {
    qd_open_file *file = &access->shared;
    qd_status status = qd_h5_shared_close(file->shared);
    if (status != QD_OK) qd_prefix_message("%s: cannot close it", file->label);
    free(file->shared);
    file->is_dirty = true;
    if (status == QD_OK) return qd_open_file_retire(file);
    qd_open_file_forget(file);
    return status;
}

void qd_access_close(qd_access *access) {
    if (!access) return;
    qd_write_behind_close(access->write_behind);
    qd_read_ahead_close(access->read_ahead);
    for (size_t i = 0; i < MAX_OPEN_FILES; i++) qd_open_file_forget(&access->files[i]);
    free(access->shared.shared);
    qd_open_file_forget(&access->shared);
    qd_reader_close(&access->reader);
    qd_evaluator_free(&access->evaluator);
    free(access->ahead.bytes);
    free(access);
}
