/* Whether the files that this process has opened as inputs are still what they were when it first did.
 * Local, and for one thread. Each process compares with what it saw itself, so hosts need not agree on
 * devices, inodes or clocks. */
#ifndef QD_WATCH_H
#define QD_WATCH_H

#include "status.h"

#include <stdint.h>
#include <sys/stat.h>

/* In rising order of certainty. */
typedef enum {
    QD_UNCHANGED,
    QD_TOUCHED,  /* as by chmod: only reading it again can tell that from a rewrite that restored its time */
    QD_MODIFIED, /* as its time says, though perhaps with the same bytes */
    QD_REPLACED, /* by another file, which may be a copy */
    QD_CHANGED,  /* it is gone, or has other bytes */
} qd_change;

/* Both forget what was seen. */
void qd_watch_start(void);
void qd_watch_stop(void);

/* Keeps what was seen, and takes no more files for inputs. */
void qd_watch_close(void);

/* For qd_open_input. Does nothing unless the watch takes files and the path is new to it. */
qd_status qd_watch_file(const char *path, int fd, const struct stat *info);

/* A number that changes with a file's inode, size or times. */
uint64_t qd_stamp_of(const char *path, const struct stat *info);

/* Likewise of all the watched files as they were first seen, with their samples. It is 0 if one of them has
 * times that may be made up, so that other bytes could come under the same stamp. */
uint64_t qd_watch_stamp(void);

/* The surest change, with its file in *path until the watch stops. Fails only if the system does. */
qd_status qd_watch_check(qd_change *change, const char **path);

#endif
