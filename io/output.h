/* An output under construction. Its files grow in a staging folder and get their names only in
 * qd_output_commit, so a failed or killed run leaves nothing that looks like a checkpoint. Rank 0 only. */
#ifndef QD_OUTPUT_H
#define QD_OUTPUT_H

#include "model.h"

/* What an entry of an existing output folder is to the format that replaces it. `main_name` is the file that
 * the sink created last: its index, or its only weights. A folder of weights is never replaced whole: what it
 * holds is classified in turn, by its path. */
typedef enum {
    QD_ENTRY_FOREIGN,
    QD_ENTRY_WEIGHTS,
    QD_ENTRY_COMPANION,
    QD_ENTRY_WEIGHTS_FOLDER
} qd_entry_role;
typedef qd_entry_role (*qd_entry_classifier)(const char *name, const char *main_name);

typedef struct {
    const char *path;
    qd_entry_classifier classify_entry; /* NULL if the output is one file */
    bool force;
    bool is_dry_run; /* the files are sparse ones in memory, and nothing on disk changes */
    const qd_model *input;
} qd_output_request;

typedef struct {
    qd_store store;
    const char *name; /* within the folder, or NULL */
    int fd;           /* -1 once sealed */
} qd_output_file;

typedef struct qd_output qd_output;

/* Refuses to replace the input, or anything else without --force. Close it after a failure too. */
qd_status qd_output_open(qd_output **opened, qd_output_request request);

/* `name` is NULL for an output that is one file. *created is open, and lives as long as the output. */
qd_status qd_output_create(qd_output *output, const char *name, qd_store_kind kind, qd_output_file **created);

qd_status qd_output_write(const qd_output_file *file, const void *bytes, uint64_t n_bytes,
                          uint64_t offset_bytes);

/* Closes the file, and records the size that it will have in the end. */
qd_status qd_output_seal(qd_output_file *file, uint64_t size_bytes);
qd_status qd_output_reopen(qd_output_file *file);

/* Creates and seals a copy of a side file under `name`. */
qd_status qd_output_copy(qd_output *output, const char *name, const qd_side_file *original);

/* After the last file is sealed: checks what would be replaced, and claims the space. */
qd_status qd_output_reserve(qd_output *output);

const char *qd_output_path(const qd_output *output);
uint64_t qd_output_bytes(const qd_output *output);

/* NULL past the last. */
const qd_output_file *qd_output_file_at(const qd_output *output, size_t index);

/* Syncs the files and gives them their names. On failure the older output is as it was. */
qd_status qd_output_commit(qd_output *output);

/* Removes the staging folder. Accepts NULL. */
void qd_output_close(qd_output *output);

#endif
