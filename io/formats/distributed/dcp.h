/* torch.distributed.checkpoint: `.metadata` (dcp_index.h), and `__RANK_N.distcp` files in which each chunk is
 * a whole torch zip of one tensor and each byte entry is opaque. */
#ifndef QD_DCP_H
#define QD_DCP_H

#include "distributed.h"

#define QD_DCP_INDEX ".metadata"
#define QD_DCP_DATA_ENDING ".distcp"

#define QD_DCP_INDEX_FORM QD_DCP_FORM "index.pkl"           /* the original's `.metadata` */
#define QD_DCP_BYTES_FORM QD_DCP_FORM "state/entries.bytes" /* its byte entries, joined in its order */

qd_status qd_dcp_read(qd_tree *tree, const char *prefix);

qd_status qd_dcp_lay_out(qd_sink *sink, qd_tree_writer *tree, const char *prefix,
                         qd_distributed_writer *writer);

/* The .distcp files that hold tensors. Zarr has none. */
struct qd_distributed_writer {
    struct qd_dcp_file *files;
    size_t n_files;
};

#endif
