/* Making the stores that qd_range_read inflates. */
#ifndef QD_DEFLATE_RANGE_H
#define QD_DEFLATE_RANGE_H

#include "model.h"

/* Adds a store of which `compressed` and `size_bytes` are given, and gives the whole of it. Without an index
 * it is a raw deflate stream, as in a zip. Nothing is read yet. */
qd_status qd_add_deflate_store(qd_model *model, qd_store store, qd_range *range);

#endif
