/* Who may not read an input, and so must not read what is made from it. */
#ifndef QD_PRIVACY_H
#define QD_PRIVACY_H

#include "model.h"

#include <sys/stat.h>

/* Zeros mean that anyone may read. */
typedef struct {
    mode_t withheld; /* S_IRWXO, with or without S_IRWXG */
    gid_t group;     /* that may read, if only S_IRWXO is withheld */
} qd_privacy;

/* Adds that of the file, and of each folder between it and `root`, which may be NULL. */
qd_status qd_privacy_add_file(qd_privacy *privacy, const char *root, const char *path);

/* Adds that of the model's own path and of its stores, but for the incidental ones. */
qd_status qd_privacy_add_model(qd_privacy *privacy, const qd_model *model);

/* Takes those permissions from a file or folder. It never gives any. */
qd_status qd_privacy_apply(qd_privacy privacy, const char *path, const char *label);

#endif
