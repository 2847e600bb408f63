/* Shared by output.c and output_folder.c. The staging folder holds `lock`, `new` (the output, a file or a
 * folder) and, while a folder's files are being exchanged, `old`, which is renamed
 * `replaced` once they all are. */
#ifndef QD_OUTPUT_INTERNAL_H
#define QD_OUTPUT_INTERNAL_H

#include "output.h"

struct qd_output {
    qd_output_request request; /* its path has no trailing slash */
    bool folder_exists;
    const char *staging, *lock_path, *new_path, *old_path, *replaced_path;
    int lock_fd;
    QD_LIST(qd_output_file *) files;
    QD_LIST(const char *) leaving; /* the existing folder's files that the new ones replace */
    qd_arena arena;
};

/* Fails if `path` is, by any link, the input or one of its files. */
qd_status qd_output_check_not_input(const qd_output *output, const char *path);

/* Makes the folders between `root` and the file `name` in it. */
qd_status qd_output_make_parents(qd_output *output, const char *root, const char *name);

qd_status qd_output_is_empty_folder(const qd_output *output, bool *is_empty);

/* Fills in `leaving`. */
qd_status qd_output_find_leaving(qd_output *output);

/* Moves `leaving` out of the existing folder and the new files in, or else undoes it all. */
qd_status qd_output_exchange(qd_output *output);

/* Returns to the folder the older files that an unfinished exchange took out. */
qd_status qd_output_put_back(qd_output *output);

#define QD_STAGING_SUFFIX ".qdist-partial"

#endif
