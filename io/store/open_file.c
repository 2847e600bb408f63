#include "open_file.h"

#include "file.h"
#include "h5_shared.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SEND_BYTES = 16 << 20, MAX_CACHED_BYTES = 256 << 20 /* evicting also drops what was read ahead */ };

void qd_open_file_forget(qd_open_file *file) {
    if (file->path && file->fd >= 0) close(file->fd);
    free(file->path);
    free(file->label);
    *file = (qd_open_file){0};
}

qd_status qd_open_file_open(qd_open_file *file, const qd_store *store, bool is_output, int flags) {
    *file = (qd_open_file){
        .path = strdup(store->path), .label = strdup(store->label), .fd = -1, .is_output = is_output};
    qd_status status = file->path && file->label ? QD_OK : qd_fail_memory();
    if (status == QD_OK && !is_output) status = qd_open_input(store->path, &file->fd, &(uint64_t){0});
    if (status == QD_OK && is_output) file->fd = open(store->path, flags | O_CLOEXEC);
    if (status == QD_OK && file->fd < 0) status = qd_fail_errno("%s: cannot open it", store->label);
    if (status != QD_OK) qd_open_file_forget(file);
    return status;
}

static void evict(const qd_open_file *file) {
    if (file->spares_cache) posix_fadvise(file->fd, 0, 0, POSIX_FADV_DONTNEED);
}

qd_status qd_open_file_read(qd_open_file *file, uint64_t offset_bytes, uint64_t n_bytes, void *bytes) {
    if ((file->n_cached_bytes += n_bytes) > MAX_CACHED_BYTES) {
        evict(file);
        file->n_cached_bytes = 0;
    }
    return qd_read_at(file->fd, bytes, n_bytes, offset_bytes, file->label);
}

/* Has the storage start on what was written, so that a sync finds little to wait for. Only clean pages can
 * leave the cache, so sparing it means waiting for the last lot. That takes any error of theirs from a later
 * sync. */
static qd_status send_to_storage(qd_open_file *file) {
    file->n_unsent_bytes = 0;
    unsigned flags = SYNC_FILE_RANGE_WRITE | (file->spares_cache ? SYNC_FILE_RANGE_WAIT_BEFORE : 0);
    bool is_refused = sync_file_range(file->fd, 0, 0, flags) != 0;
    if (is_refused && errno != ENOSYS && errno != EINVAL && errno != EOPNOTSUPP && errno != EPERM)
        return qd_fail_errno("%s: cannot write it", file->label);
    evict(file);
    return QD_OK;
}

qd_status qd_open_file_write(qd_open_file *file, uint64_t dataset, uint64_t offset_bytes, uint64_t n_bytes,
                             const void *bytes) {
    file->is_dirty = true;
    if (file->shared)
        QD_TRY_IN(qd_h5_shared_write(file->shared, dataset, offset_bytes, n_bytes, bytes),
                  "%s: cannot write it", file->label);
    else
        QD_TRY(qd_write_at(file->fd, bytes, n_bytes, offset_bytes, file->label));
    file->n_unsent_bytes += n_bytes;
    return file->n_unsent_bytes >= SEND_BYTES ? send_to_storage(file) : QD_OK;
}

qd_status qd_open_file_sync(qd_open_file *file) {
    if (!file->is_dirty) return QD_OK;
    if (fsync(file->fd) != 0) return qd_fail_errno("%s: cannot sync it", file->label);
    evict(file);
    file->is_dirty = false;
    file->n_unsent_bytes = 0;
    return QD_OK;
}

qd_status qd_open_file_retire(qd_open_file *file) {
    bool was_dirty = file->is_dirty;
    if (file->n_cached_bytes > 0) evict(file);
    qd_status status = qd_open_file_sync(file);
    if (was_dirty) {
        if (close(file->fd) != 0 && status == QD_OK)
            status = qd_fail_errno("%s: cannot close it", file->label);
        file->fd = -1;
    }
    qd_open_file_forget(file);
    return status;
}
