/* A file is known by its stamp (inode, size and times) and by a sample from its middle, which is all of a
 * small file. No program can set the time of the last status change, so a rewrite shows in the stamp even if
 * it restores the modification time. The sample settles most doubts without reading the file again. */
#include "watch.h"

#include "arithmetic.h"
#include "checksum.h"
#include "dictionary.h"
#include "file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum { SAMPLE_BYTES = 1 << 16 };

typedef struct {
    const char *path;
    uint64_t inode, size_bytes, sample;
    struct timespec modified, status_changed;
} watched_file;

static _Thread_local struct {
    bool is_on, has_doubtful_stamp;
    uint64_t stamp;
    qd_dictionary paths;
    QD_LIST(watched_file) files;
} watch;

void qd_watch_stop(void) {
    qd_dictionary_free(&watch.paths);
    free(watch.files.items);
    watch.files.items = NULL;
    watch.files.count = watch.files.capacity = 0;
    watch.is_on = watch.has_doubtful_stamp = false;
    watch.stamp = 1;
}

void qd_watch_start(void) {
    qd_watch_stop();
    watch.is_on = true;
}

void qd_watch_close(void) {
    watch.is_on = false;
}

static qd_status take_sample(const watched_file *file, int fd, uint64_t *sample) {
    char bytes[SAMPLE_BYTES];
    uint64_t n_bytes = qd_min(file->size_bytes, sizeof bytes);
    QD_TRY(qd_read_at(fd, bytes, n_bytes, (file->size_bytes - n_bytes) / 2, file->path));
    *sample = qd_checksum_of(bytes, n_bytes);
    return QD_OK;
}

static bool is_same_time(struct timespec a, struct timespec b) {
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

uint64_t qd_stamp_of(const char *path, const struct stat *info) {
    int64_t words[] = {(int64_t)info->st_ino, info->st_size,        info->st_mtim.tv_sec,
                       info->st_mtim.tv_nsec, info->st_ctim.tv_sec, info->st_ctim.tv_nsec};
    return qd_scramble(qd_checksum_of(path, strlen(path)) + qd_checksum_of(words, sizeof words));
}

uint64_t qd_watch_stamp(void) {
    return watch.has_doubtful_stamp ? 0 : watch.stamp;
}

/* A read-only image, such as a container's, has whatever times its maker chose. */
static bool may_have_made_up_times(int fd, const struct stat *info) {
    struct statvfs disk;
    if (info->st_ctim.tv_nsec != 0 || !is_same_time(info->st_ctim, info->st_mtim)) return false;
    return info->st_ctim.tv_sec <= 1 || fstatvfs(fd, &disk) != 0 || (disk.f_flag & ST_RDONLY);
}

qd_status qd_watch_file(const char *path, int fd, const struct stat *info) {
    if (!watch.is_on || qd_dictionary_find(&watch.paths, path, &(uint64_t){0})) return QD_OK;
    watched_file file = {.path = qd_arena_string(&watch.paths.keys, path),
                         .inode = info->st_ino,
                         .size_bytes = (uint64_t)info->st_size,
                         .modified = info->st_mtim,
                         .status_changed = info->st_ctim};
    QD_NEED(file.path);
    QD_TRY(take_sample(&file, fd, &file.sample));
    QD_APPEND(watch.files, file);
    watch.stamp += qd_scramble(qd_stamp_of(path, info) + file.sample);
    watch.has_doubtful_stamp |= may_have_made_up_times(fd, info);
    return qd_dictionary_add(&watch.paths, path, 0);
}

static qd_status compare(const watched_file *file, int fd, qd_change *change) {
    struct stat now;
    uint64_t sample;
    if (fstat(fd, &now) != 0) return qd_fail_errno("%s: cannot examine it", file->path);
    *change = QD_CHANGED;
    if (!S_ISREG(now.st_mode) || (uint64_t)now.st_size < file->size_bytes) return QD_OK;
    QD_TRY(take_sample(file, fd, &sample));
    if (sample != file->sample) return QD_OK;
    bool is_same_inode = now.st_ino == file->inode, is_small = file->size_bytes <= SAMPLE_BYTES;
    if ((uint64_t)now.st_size > file->size_bytes) {
        /* A log in the input's folder, perhaps this job's own. What was read of it still holds. */
        if (is_small && is_same_inode) *change = QD_UNCHANGED;
    } else if (is_same_time(now.st_mtim, file->modified) && is_same_time(now.st_ctim, file->status_changed)) {
        /* FUSE and SMB mounts may number a file anew. */
        *change = is_same_inode ? QD_UNCHANGED : QD_TOUCHED;
    } else if (is_small) {
        *change = QD_TOUCHED;
    } else if (is_same_inode) {
        *change = is_same_time(now.st_mtim, file->modified) ? QD_TOUCHED : QD_MODIFIED;
    } else {
        *change = QD_REPLACED;
    }
    return QD_OK;
}

/* An NFS client asks the server for a file's times when it is opened, but may not for a mere stat. */
static qd_status check_file(const watched_file *file, qd_change *change) {
    int fd = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    *change = QD_CHANGED;
    if (fd < 0) return errno == ENOENT ? QD_OK : qd_fail_errno("%s: cannot open it again", file->path);
    qd_status status = compare(file, fd, change);
    close(fd);
    return status;
}

qd_status qd_watch_check(qd_change *change, const char **path) {
    *change = QD_UNCHANGED;
    for (size_t i = 0; i < watch.files.count && *change != QD_CHANGED; i++) {
        qd_change found;
        QD_TRY(check_file(&watch.files.items[i], &found));
        if (found <= *change) continue;
        *change = found;
        *path = watch.files.items[i].path;
    }
    return QD_OK;
}
