/* A file that one rank holds open, and the way from its writes to the storage. */
#ifndef QD_OPEN_FILE_H
#define QD_OPEN_FILE_H

#include "model.h"

/* All zeros if it is not open. */
typedef struct {
    char *path, *label;
    int fd;
    bool is_output, is_dirty;
    bool spares_cache; /* what has reached the storage leaves the page cache */
    uint64_t last_use, n_unsent_bytes, n_cached_bytes;
    struct qd_h5_shared *shared; /* through which it is written, or NULL */
} qd_open_file;

/* `flags` are those of an output; an input is opened as inputs are. */
qd_status qd_open_file_open(qd_open_file *file, const qd_store *store, bool is_output, int flags);

qd_status qd_open_file_read(qd_open_file *file, uint64_t offset_bytes, uint64_t n_bytes, void *bytes);

/* The dataset of that address holds the range, if the file is shared. Any one thread at a time may call this.
 */
qd_status qd_open_file_write(qd_open_file *file, uint64_t dataset, uint64_t offset_bytes, uint64_t n_bytes,
                             const void *bytes);

/* Both sync the file if it is dirty, and the second closes it. */
qd_status qd_open_file_sync(qd_open_file *file);
qd_status qd_open_file_retire(qd_open_file *file);

/* Closes it without a sync. */
void qd_open_file_forget(qd_open_file *file);

#endif
