#ifndef QD_H5_SOURCE_H
#define QD_H5_SOURCE_H

#include "model.h"

/* Adds each numeric dataset as a tensor, and the rest of the file as its skeleton. */
qd_status qd_h5_source_open(const char *path, qd_model *model);

#endif
