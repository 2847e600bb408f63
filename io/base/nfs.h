/* An NFS client writes back whole pages of its cache, with whatever stale bytes they hold. Two hosts that
 * write different parts of one page would so undo each other's work. Those that take a label, and the last,
 * do nothing on other file systems. */
#ifndef QD_NFS_H
#define QD_NFS_H

#include "status.h"

#include <stdint.h>

bool qd_is_on_nfs(int fd);

/* For a file that other ranks write too. */
qd_status qd_nfs_bypass_cache(int fd, const char *label);

/* For a file that MPI-IO will open. Each range is locked while it is written, which is as safe, but ROMIO
 * aborts the job if there are no locks. */
qd_status qd_nfs_check_locks(int fd, const char *label);

/* Around a write. The second releases all of this process's ranges, and returns `status` if that is a
 * failure. */
qd_status qd_nfs_lock(int fd, uint64_t offset_bytes, uint64_t n_bytes);
qd_status qd_nfs_unlock(int fd, qd_status status);

/* For a file that other ranks have written. A client judges its cache by the file's times, and can err. */
void qd_nfs_drop_cache(int fd);

#endif
