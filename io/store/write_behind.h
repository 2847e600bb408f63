/* Joining a rank's writes into long ones, and handing them to a thread if the storage makes them wait. A
 * write may therefore fail in a later call. After a failure, nothing more is written. */
#ifndef QD_WRITE_BEHIND_H
#define QD_WRITE_BEHIND_H

#include "open_file.h"

typedef struct qd_write_behind qd_write_behind;

/* `thread_bytes` is the room for a thread's buffers, or 0 if there must be no thread. */
qd_status qd_write_behind_open(qd_write_behind **behind, uint64_t memory_bytes, uint64_t thread_bytes);

/* As qd_open_file_write. The file belongs to the writer until the next flush. */
qd_status qd_write_behind_add(qd_write_behind *behind, qd_open_file *file, uint64_t dataset,
                              uint64_t offset_bytes, uint64_t n_bytes, const void *bytes);

/* Returns once all writes are done. */
qd_status qd_write_behind_flush(qd_write_behind *behind);

/* Drops what was not flushed. Accepts NULL. */
void qd_write_behind_close(qd_write_behind *behind);

#endif
