/* Whole reads and writes on POSIX files. `label` is the path that a message should show. */
#ifndef QD_FILE_H
#define QD_FILE_H

#include "model.h"
#include "text.h"

#include <dirent.h>
#include <sys/stat.h>

/* Takes the result of a `stat` or `access`. A failure other than absence is left for qd_unless_system_failed.
 */
bool qd_is_found(int result, const char *label);

/* Likewise for listing a folder. Both return NULL after a failure. */
DIR *qd_open_folder(const char *path);
const struct dirent *qd_next_entry(DIR *folder, const char *label);

/* The type of what is at `path`, as lstat gives it, or 0 if nothing is. */
qd_status qd_examine(const char *path, mode_t *mode);

/* Opens a regular file for reading. */
qd_status qd_open_input(const char *path, int *fd, uint64_t *size_bytes);

qd_status qd_read_at(int fd, void *bytes, uint64_t n_bytes, uint64_t offset_bytes, const char *label);
qd_status qd_write_at(int fd, const void *bytes, uint64_t n_bytes, uint64_t offset_bytes, const char *label);

/* Closes a file that was written, after syncing it if all went well. Returns the first failure. */
qd_status qd_sync_and_close(int fd, qd_status status, const char *label);

/* qd_check_stop, among the many small writes that finish an output. A job with only a few of them ends
 * instead. */
qd_status qd_check_stop_while_writing(uint64_t n_written);

/* A sparse file in memory. */
qd_status qd_open_scratch(int *fd);

#define QD_LFS_POINTER "version https://git-lfs"

/* Fails if a file's first bytes show that a download brought something else in its place. */
qd_status qd_check_not_placeholder(const void *head, size_t n_bytes, const char *label);

/* Adds a regular file to the model's stores. */
qd_status qd_add_file_store(qd_model *model, const char *path, qd_store_kind kind, qd_store **store);

/* Adds the file at `path` as the side file `name`. */
qd_status qd_add_side_file(qd_model *model, const char *name, const char *path);

/* Adds a copy of `content` as the side file `name`. */
qd_status qd_add_side_text(qd_model *model, const char *name, const qd_text *content);

typedef qd_status (*qd_bytes_consumer)(void *context, const void *bytes, size_t n_bytes);

/* Hands a side file's bytes to `consume`, which may be NULL, and checks its checksum if it has one. A long
 * one heeds a request to stop. */
qd_status qd_side_file_stream(const qd_side_file *file, qd_bytes_consumer consume, void *context);

#define QD_MAX_LOADED_BYTES ((uint64_t)256 << 20)

/* Appends a side file's bytes to `content`. Only a form file may have more than QD_MAX_LOADED_BYTES. */
qd_status qd_side_file_load(const qd_side_file *file, qd_text *content);

/* What to say after any sign that a file's bytes changed. */
#define QD_DAMAGED "the file is damaged, so copy it again or make it anew"

/* Fails with the present message, and adds that unless the message has a way out already. */
qd_status qd_fail_as_damaged(void);

#endif
