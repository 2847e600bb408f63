/* An output under construction. Its files grow in a staging folder and get their names only in
 * qd_output_commit, so a failed or killed run leaves nothing that looks like a checkpoint. Rank 0 only. */
#ifndef QD_OUTPUT_H
#define QD_OUTPUT_H

#include "privacy.h"

/* What an entry of an existing output folder is to the format that replaces it. `main_name` is the file that
 * the sink created last: its index, or its only weights. A folder of weights is never replaced whole: what it
 * holds is classified in turn, by its path. */
typedef enum {
    QD_ENTRY_FOREIGN,
    QD_ENTRY_WEIGHTS,
    QD_ENTRY_COMPANION, /* if a new one comes, all the old ones leave */
    QD_ENTRY_DEPENDENT, /* leaves with the companions */
    QD_ENTRY_WEIGHTS_FOLDER
} qd_entry_role;
typedef qd_entry_role (*qd_entry_classifier)(const char *name, const char *main_name);

/* Creates an empty file that does not exist yet. */
typedef qd_status (*qd_file_creator)(const void *context, const char *path, const char *label);

/* How a parallel file system spreads a file, which is settled when the file is created. May be zeros. */
typedef struct {
    uint64_t stripe_bytes;
    qd_file_creator create;
    const void *context;
} qd_striping;

typedef struct {
    const char *path;
    qd_entry_classifier classify_entry; /* NULL if the output is one file */
    bool force;
    bool resumes;    /* the output may exist until it is begun */
    bool keeps_work; /* what an earlier run left stays */
    bool is_dry_run; /* nothing on disk changes */
    const qd_model *input;
    qd_striping striping;
    bool has_siblings;  /* its files are named after the path, and lie beside it */
    qd_privacy privacy; /* to which the input's is added */
} qd_output_request;

typedef struct {
    qd_store store;
    const char *name; /* within the folder, or NULL */
    const char *staged_path;
    int fd; /* -1 once sealed */
    qd_privacy privacy;
} qd_output_file;

typedef struct qd_output qd_output;

/* A failure is left for qd_unless_system_failed. */
bool qd_is_same_file(const char *path, const struct stat *other);

/* Refuses to replace the input, or anything else without --force. Close it after a failure too. */
qd_status qd_output_open(qd_output **opened, qd_output_request request);

typedef enum {
    QD_REHEARSE, /* the files are sparse ones in memory */
    QD_CREATE,
    QD_CONTINUE,    /* they take no tensors, and only serve to mend those of an earlier run */
    QD_VERIFY_ONLY, /* the output exists: the files take no tensors, and are only compared with it */
} qd_output_mode;

/* Before a sink lays it out. It forgets the files of any earlier call. */
qd_status qd_output_begin(qd_output *output, qd_output_mode mode);

/* Whether something is under the output's name, other than an empty folder; and whether an earlier run left
 * files in the staging folder. */
bool qd_output_exists(const qd_output *output);
bool qd_output_was_begun(const qd_output *output);

/* If so, nothing will be replaced. */
bool qd_output_is_comparing(const qd_output *output);

/* `name` is NULL for an output that is one file. *created is open, and lives as long as the output. */
qd_status qd_output_create(qd_output *output, const char *name, qd_store_kind kind, qd_output_file **created);

qd_status qd_output_write(const qd_output_file *file, const void *bytes, uint64_t n_bytes,
                          uint64_t offset_bytes);

/* Closes the file, and records the size that it will have in the end. */
qd_status qd_output_seal(qd_output_file *file, uint64_t size_bytes);
qd_status qd_output_reopen(qd_output_file *file);

/* Creates and seals a copy of a side file under `name`. */
qd_status qd_output_copy(qd_output *output, const char *name, const qd_side_file *original);

/* After the last file is sealed: checks what would be replaced, claims the space and syncs. */
qd_status qd_output_reserve(qd_output *output);

const qd_model *qd_output_input(const qd_output *output);
const char *qd_output_path(const qd_output *output);
const char *qd_output_base_name(const qd_output *output);
const char *qd_output_staging(const qd_output *output);
const char *qd_output_journal(const qd_output *output);
const char *qd_output_writers(const qd_output *output);
uint64_t qd_output_bytes(const qd_output *output);
uint64_t qd_output_stripe_bytes(const qd_output *output);

/* NULL past the last. */
const qd_output_file *qd_output_file_at(const qd_output *output, size_t index);

/* The stamps (watch.h) of the files in the staging folder, together; or 0 if they cannot be examined. */
uint64_t qd_output_stamp(const qd_output *output);

/* For QD_VERIFY_ONLY. Fails unless the files to compare with are there. */
qd_status qd_output_find_files(const qd_output *output);

/* For QD_CONTINUE. Makes an earlier run's files what was just laid out, in all but the model's tensors, and
 * points the stores at them. What a file has lost of its tensors reads as zeros. */
qd_status qd_output_mend(qd_output *output, const qd_model *model);

/* For QD_VERIFY_ONLY. The first points the stores at the existing files, or back. The second copies one part
 * from there, for a sink that reads it back. The third compares all but the model's tensors. */
void qd_output_aim(qd_output *output, bool at_existing);
qd_status qd_output_fetch_part(const qd_array *part);
qd_status qd_output_compare_frames(qd_output *output, const qd_model *model);

/* Every rank that writes holds this file locked, shared, so that a later job waits for the stragglers of one
 * that was killed. Returns the descriptor, or -1. */
int qd_output_join_writers(const char *staging);

/* Adds a note if the file system could not lock the output against other jobs. */
qd_status qd_output_note_locks(const qd_output *output, qd_model *model);

/* Syncs the files and gives them their names. On failure the older output is as it was. */
qd_status qd_output_commit(qd_output *output);

/* In place of beginning it: a folder in the staging folder, for a job whose steps have outputs of their
 * own. An earlier run's is still there, if that kept it. The second removes it if it is empty. */
qd_status qd_output_scratch(qd_output *output, const char **folder);
bool qd_output_has_scratch(const qd_output *output);

/* Whether the staging folder outlives the output. */
void qd_output_keep(qd_output *output, bool keeps);
bool qd_output_is_kept(const qd_output *output);

/* Whether files of the older output could not be put back. The staging folder then stays in any case. */
bool qd_output_holds_older_files(const qd_output *output);

/* Removes the staging folder, unless it is kept. Accepts NULL. */
void qd_output_close(qd_output *output);

#endif
