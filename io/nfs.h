/* An NFS client writes back whole pages of its cache, with whatever stale bytes they hold. Two hosts that
 * write different parts of one page would so undo each other's work. Each of these does nothing on other file
 * systems. */
#ifndef QD_NFS_H
#define QD_NFS_H

#include "status.h"

/* For a file that other ranks write too. */
qd_status qd_nfs_bypass_cache(int fd, const char *label);

/* For a file that MPI-IO will open. It locks each range that it touches, which is as safe, but aborts the job
 * if there are no locks. */
qd_status qd_nfs_check_locks(int fd, const char *label);

/* For a file that other ranks have written. A client judges its cache by the file's times, and can err. */
void qd_nfs_drop_cache(int fd);

#endif
