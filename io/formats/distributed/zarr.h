/* Megatron's zarr checkpoints: a folder for each tensor, with a version 2 `.zarray` (JSON) and raw chunk
 * files named by their place in the grid, such as `0.1.0`. Chunks at the edges are stored at full size. */
#ifndef QD_ZARR_H
#define QD_ZARR_H

#include "distributed.h"

#define QD_ZARR_ARRAY ".zarray"

/* A tar of the small files between the arrays, which can be more than a model has side files. */
#define QD_ZARR_FILES_FORM QD_ZARR_FORM "state/files.tar"

qd_status qd_zarr_read(qd_tree *tree, const char *prefix);
qd_status qd_zarr_lay_out(qd_model *model, qd_tree_writer *tree, const char *prefix);

/* numpy's spelling, or ml_dtypes' for the types that numpy lacks. NULL for the packed types. */
const char *qd_zarr_dtype(qd_dtype dtype);

#endif
