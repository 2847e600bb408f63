/* Where in the files a run of an array lies, as far as that is worth reading ahead. */
#ifndef QD_EXTENTS_H
#define QD_EXTENTS_H

#include "leaves.h"

typedef qd_status qd_extent_visitor(void *context, qd_range bytes);

/* A forecast: it may leave bytes out, as it does scattered ones, and may hold some that are not needed. */
qd_status qd_each_extent(const qd_array *array, qd_run run, qd_extent_visitor *visit, void *context);

#endif
