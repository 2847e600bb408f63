/* The skeleton of an HDF5 source: a small HDF5 file with everything but the weights. It has the groups,
 * links, attributes and other datasets, and an empty placeholder for each tensor that has attributes. */
#ifndef QD_H5_SKELETON_H
#define QD_H5_SKELETON_H

#include "h5.h"
#include "model.h"

#define QD_H5_SKELETON_FILE QD_FORM_PREFIX "skeleton.h5"

/* Starts as zeros, but for the two files. */
typedef struct {
    hid_t from, to;
    size_t n_extras;     /* things that the tensors alone would not bring back */
    size_t n_references; /* attributes left out, because an address means nothing in another file */
} qd_h5_copier;

/* Copies a link and the object behind it, without a group's members. */
qd_status qd_h5_copy_link(qd_h5_copier *copier, const char *path, const H5L_info_t *link);

/* Copies all attributes but `skipped`, which may be NULL. */
qd_status qd_h5_copy_attributes(qd_h5_copier *copier, hid_t from, hid_t to, const char *skipped);

qd_status qd_h5_add_placeholder(qd_h5_copier *copier, const char *path, hid_t dataset);

/* Copies a whole skeleton, without its placeholders. */
qd_status qd_h5_copy_skeleton(qd_h5_copier *copier);

/* Negative if there is none. */
hid_t qd_h5_open_placeholder(hid_t skeleton, const char *path);

#endif
