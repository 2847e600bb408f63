/* Shared by the output*.c. The staging folder holds:
 *
 *   lock, writers   locked by rank 0, and by every rank
 *   journal         the engine's
 *   new             the output, a file or a folder
 *   frames          the same without tensors, while a resumed run mends `new`
 *   incoming, old   while a folder's files are being exchanged: the names of the new ones, and the older ones
 *   replaced        what `old` is renamed once they all are */
#ifndef QD_OUTPUT_INTERNAL_H
#define QD_OUTPUT_INTERNAL_H

#include "output.h"

#include <sys/stat.h>

struct qd_output {
    qd_output_request request; /* its path has no trailing slash */
    const char *folder;        /* that holds its files: that path, or for siblings its parent */
    qd_output_mode mode;
    bool exists, folder_exists, is_kept, was_begun, lacks_locks;
    bool holds_older_files; /* `old` may exist */
    const char *staging, *lock_path, *writers_path, *journal_path, *new_path, *incoming_path, *old_path,
        *replaced_path, *frames_path;
    int lock_fd;
    QD_LIST(qd_output_file *) files;
    QD_LIST(const char *) leaving; /* the existing folder's files that the new ones replace */
    qd_arena arena;
};

/* Fails if `path` is, by any link, the input or one of its files. */
qd_status qd_output_check_not_input(const qd_output *output, const char *path);

/* Makes the folders between `root` and the file `name` in it. */
qd_status qd_output_make_parents(qd_output *output, const char *root, const char *name);

/* Sets `exists`, for a folder that is there. */
qd_status qd_output_examine_folder(qd_output *output);

/* Fills in `leaving`. */
qd_status qd_output_find_leaving(qd_output *output);

/* Moves `leaving` out of the existing folder and the new files in, or else undoes it all. */
qd_status qd_output_exchange(qd_output *output);

/* Undoes an unfinished exchange. */
qd_status qd_output_put_back(qd_output *output);

/* Names the staging folder and its entries. */
qd_status qd_staging_name(qd_output *output);

/* Locks it, and undoes or completes an exchange that was under way. */
qd_status qd_staging_claim(qd_output *output);

/* The first removes the journal too. */
qd_status qd_staging_forget(qd_output *output);
qd_status qd_staging_remove_files(const qd_output *output);
qd_status qd_staging_remove_frames(const qd_output *output);
void qd_staging_release(qd_output *output);

#define QD_STAGING_SUFFIX ".qdist-partial"

#endif
