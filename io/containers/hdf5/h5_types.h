/* Dtypes and tensor names in HDF5. */
#ifndef QD_H5_TYPES_H
#define QD_H5_TYPES_H

#include "dtype.h"
#include "h5.h"
#include "text.h"

/* Attributes of a tensor. In a plain file they appear only where the dataset cannot speak for itself. */
#define QD_H5_DTYPE "dtype"
#define QD_H5_SHAPE "shape"
#define QD_H5_SCHEME "scheme"

/* An attribute of the root: its links that look escaped are. */
#define QD_H5_ESCAPES "qdist_escaped_names"

enum { QD_H5_MAX_DEPTH = 64 };

/* Whether HDF5's floats can describe the dtype. The others are stored as bytes and named by an attribute. */
bool qd_h5_has_type(qd_dtype dtype);

/* The library owns the result. */
hid_t qd_h5_type_of(qd_dtype dtype);

/* False if the dataset does not hold one of the dtypes. */
bool qd_h5_dtype_of(hid_t dataset, qd_dtype *dtype);

/* The little-endian twin of a dataset's type. The caller closes it. */
hid_t qd_h5_memory_type(hid_t dataset);

/* A name that cannot be a path becomes one link: '%', then the name with '%' and '/' percent-encoded. */
void qd_h5_escape(qd_text *path, const char *name);
void qd_h5_unescape(qd_text *name, const char *path);

/* Whether the path's first link could be such a one. */
bool qd_h5_looks_escaped(const char *path);

#endif
