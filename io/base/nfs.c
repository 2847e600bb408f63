#include "nfs.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdbool.h>
#include <string.h>
#include <sys/vfs.h>

bool qd_is_on_nfs(int fd) {
    struct statfs disk;
    return fstatfs(fd, &disk) == 0 && disk.f_type == NFS_SUPER_MAGIC;
}

/* On NFS, direct I/O takes any offset and length. It is used for whole writes and not just for their ends,
 * since the cache's unit may be far larger than a page. */
qd_status qd_nfs_bypass_cache(int fd, const char *label) {
    if (!qd_is_on_nfs(fd) || fcntl(fd, F_SETFL, O_DIRECT) == 0) return QD_OK;
    return qd_fail(
        "%s: it is on NFS without direct I/O (%s), where ranks could overwrite each other's bytes; "
        "run on one rank, or write to another file system",
        label, strerror(errno));
}

qd_status qd_nfs_check_locks(int fd, const char *label) {
    struct flock range = {.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_len = 1};
    if (!qd_is_on_nfs(fd) || fcntl(fd, F_GETLK, &range) == 0) return QD_OK;
    return qd_fail("%s: it is on NFS without byte-range locks (%s), which MPI-IO needs there; have the lock "
                   "service started, or use another file system for this file",
                   label, strerror(errno));
}

qd_status qd_nfs_lock(int fd, uint64_t offset_bytes, uint64_t n_bytes) {
    struct flock range = {
        .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = (off_t)offset_bytes, .l_len = (off_t)n_bytes};
    while (n_bytes && fcntl(fd, F_SETLKW, &range) != 0)
        if (errno != EINTR) return qd_fail_errno("cannot lock a range of it");
    return QD_OK;
}

qd_status qd_nfs_unlock(int fd, qd_status status) {
    bool is_unlocked = fcntl(fd, F_SETLK, &(struct flock){.l_type = F_UNLCK, .l_whence = SEEK_SET}) == 0;
    return status != QD_OK || is_unlocked ? status : qd_fail_errno("cannot unlock a range of it");
}

void qd_nfs_drop_cache(int fd) {
    if (qd_is_on_nfs(fd)) posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
}
