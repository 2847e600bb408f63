#include "far_files.h"

#include "arithmetic.h"
#include "file.h"
#include "threads.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { N_PROBES = 5, MIN_FAR_BYTES = 1 << 20 /* below which asking costs more than reading */ };

static void evict(const qd_far_files *known, const qd_far_file *file) {
    if (known->spares_cache && file->is_far) posix_fadvise(file->fd, 0, 0, POSIX_FADV_DONTNEED);
}

static void forget(const qd_far_files *known, qd_far_file *file) {
    evict(known, file);
    if (file->path) close(file->fd);
    if (file->path && file->direct_fd >= 0) close(file->direct_fd);
    free(file->path);
    *file = (qd_far_file){0};
}

/* By a majority of single bytes. Each rank asks elsewhere, or it would find what another has just fetched. */
static qd_status probe(qd_far_file *file, uint64_t size_bytes, const char *label) {
    unsigned n_far = 0;
    for (unsigned i = 0; n_far <= N_PROBES / 2 && i - n_far <= N_PROBES / 2; i++) {
        uint64_t offset_bytes = qd_scramble((uint64_t)getpid() * N_PROBES + i) % size_bytes;
        long n_sleeps = qd_count_sleeps();
        QD_TRY(qd_read_at(file->fd, &(char){0}, 1, offset_bytes, label));
        n_far += qd_count_sleeps() > n_sleeps;
    }
    file->is_far = n_far > N_PROBES / 2;
    return QD_OK;
}

static qd_status examine(const qd_far_files *known, qd_far_file *file, const qd_store *store) {
    uint64_t size_bytes;
    QD_TRY(qd_open_input(store->path, &file->fd, &size_bytes));
    file->direct_fd = -1;
    if (!(file->path = strdup(store->path))) {
        close(file->fd);
        return qd_fail_memory();
    }
    if (size_bytes > 0) QD_TRY(probe(file, size_bytes, store->label));
    if (file->is_far && known->spares_cache)
        file->direct_fd = open(store->path, O_RDONLY | O_DIRECT | O_NONBLOCK | O_CLOEXEC);
    return QD_OK;
}

qd_status qd_find_far_file(qd_far_files *known, const qd_store *store, qd_far_file **found) {
    *found = NULL;
    if (store->kind != QD_STORE_FILE || store->size_bytes < MIN_FAR_BYTES) return QD_OK;
    qd_far_file *file = known->files, *end = file + QD_MAX_FAR_FILES, *oldest = NULL;
    for (; file < end && !(file->path && strcmp(file->path, store->path) == 0); file++)
        if (file->n_users == 0 && (!oldest || file->last_use < oldest->last_use)) oldest = file;
    if (file == end) {
        if (!oldest) return QD_OK;
        forget(known, file = oldest);
        QD_TRY(examine(known, file, store));
    }
    file->last_use = ++known->clock;
    if (file->is_far) *found = file;
    return QD_OK;
}

void qd_far_files_evict(const qd_far_files *known) {
    for (size_t i = 0; i < QD_MAX_FAR_FILES; i++) evict(known, &known->files[i]);
}

void qd_far_files_close(qd_far_files *known) {
    for (size_t i = 0; i < QD_MAX_FAR_FILES; i++) forget(known, &known->files[i]);
}
