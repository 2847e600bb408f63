/* An input is *far* if reading it has to wait for a disk or a network. One that is in memory is read in
 * place, and left in the page cache. */
#ifndef QD_FAR_FILES_H
#define QD_FAR_FILES_H

#include "model.h"

enum { QD_MAX_FAR_FILES = 64 };

typedef struct {
    char *path;
    int fd, direct_fd; /* the second bypasses the page cache, or is -1 */
    bool is_far;
    uint64_t n_users, last_use;
} qd_far_file;

/* The inputs last asked about. It starts as zeros, but for the first field. */
typedef struct {
    bool spares_cache;
    qd_far_file files[QD_MAX_FAR_FILES];
    uint64_t clock;
} qd_far_files;

/* *found is NULL unless the store is a far file. It stays valid while it has users. */
qd_status qd_find_far_file(qd_far_files *known, const qd_store *store, qd_far_file **found);

/* If the cache is to be spared, drops what it holds of the far files. Closing does so too. */
void qd_far_files_evict(const qd_far_files *known);
void qd_far_files_close(qd_far_files *known);

#endif
