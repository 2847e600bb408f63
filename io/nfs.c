#include "nfs.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdbool.h>
#include <string.h>
#include <sys/vfs.h>

static bool is_on_nfs(int fd) {
    struct statfs disk;
    return fstatfs(fd, &disk) == 0 && disk.f_type == NFS_SUPER_MAGIC;
}

/* On NFS, direct I/O takes any offset and length. It is used for whole writes and not just for their ends,
 * since the cache's unit may be far larger than a page. */
qd_status qd_nfs_bypass_cache(int fd, const char *label) {
    if (!is_on_nfs(fd) || fcntl(fd, F_SETFL, O_DIRECT) == 0) return QD_OK;
    return qd_fail(
        "%s: it is on NFS without direct I/O (%s), where ranks could overwrite each other's bytes; "
        "run on one rank, or write to another file system",
        label, strerror(errno));
}

qd_status qd_nfs_check_locks(int fd, const char *label) {
    struct flock range = {.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_len = 1};
    if (!is_on_nfs(fd) || fcntl(fd, F_GETLK, &range) == 0) return QD_OK;
    return qd_fail("%s: it is on NFS without byte-range locks (%s), which MPI-IO needs there; have the lock "
                   "service started, or use another file system for this file",
                   label, strerror(errno));
}

void qd_nfs_drop_cache(int fd) {
    if (is_on_nfs(fd)) posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
}
