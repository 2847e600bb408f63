/* What a file beside a checkpoint's weights is, as far as its name tells. */
#ifndef QD_FILE_ROLES_H
#define QD_FILE_ROLES_H

#include "model.h"

/* In the order in which ever fewer outputs take them. */
typedef enum {
    QD_FILE_PLAIN,
    QD_FILE_TRAINING,      /* the optimizer's state, logs */
    QD_FILE_OTHER_WEIGHTS, /* an export or an earlier checkpoint, which would disagree with new weights */
    QD_FILE_HIDDEN,        /* in a hidden folder */
    QD_FILE_TOOL,          /* in the folder of a version control system or a cache */
    QD_FILE_SECRET,
    QD_N_FILE_ROLES
} qd_file_role;

/* The form files that hold what an earlier save left among a DCP's files. They count as other weights. */
#define QD_LEFTOVER_FORM QD_FORM_PREFIX "dcp-unlisted/"

#define QD_MEGATRON_TRACKER "latest_checkpointed_iteration.txt"

/* The folder that Megatron-LM's tracker file points to, with its slash; or empty. */
typedef struct {
    char name[32];
} qd_iteration;

qd_status qd_find_iteration(const qd_model *model, qd_iteration *iteration);

/* `name` is a path within the checkpoint, and ends in a slash if it is a folder's. */
qd_file_role qd_file_role_of(const char *name, const qd_iteration *current);

/* How a note on the files of this role starts. */
const char *qd_why_left_out(qd_file_role role);

/* Whether a loader reads a file of this name: a config, a tokenizer, weights or the model's code. */
bool qd_is_loaded_file(const char *name);

/* Whether `path` is a link that leads to a file of credentials. */
bool qd_is_link_to_secret(const char *path);

#endif
