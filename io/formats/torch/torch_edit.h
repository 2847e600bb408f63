/* Making a saved object tree follow --include, --exclude and --rename. */
#ifndef QD_TORCH_EDIT_H
#define QD_TORCH_EDIT_H

#include "torch_paths.h"

typedef struct {
    qd_torch_paths paths;
    const char **names; /* for each step to a tensor, the name that it has now, or NULL if it is gone */
    const char *prefix; /* of all names, and of no key */
    qd_arena *arena;
} qd_torch_edit;

/* Gives each tensor its name after the renames that the model has been through. */
qd_status qd_torch_follow_renames(qd_torch_edit *edit, const qd_model *model);

typedef enum {
    QD_TORCH_KEPT,      /* what is gone was taken out, and keys were renamed where they are */
    QD_TORCH_FLATTENED, /* the new names do not fit the tree, so tensors and extra states moved to `flat` */
    QD_TORCH_UNFIT,     /* the tree is of no use */
} qd_torch_outcome;

/* `flat` is an empty dict. */
qd_status qd_torch_apply_names(qd_torch_edit *edit, qd_py *flat, qd_torch_outcome *outcome);

#endif
