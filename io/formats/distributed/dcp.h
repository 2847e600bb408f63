/* torch.distributed.checkpoint: `.metadata`, and `__RANK_N.distcp` files in which each chunk is
 * a whole torch zip of one tensor and each byte entry is opaque. */
#ifndef QD_DCP_H
#define QD_DCP_H

#include "distributed.h"
#include "pickle.h"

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

/* A DCP's `.metadata`: a pickled Metadata object with the attributes
 *   state_dict_metadata  name -> BytesStorageMetadata, or TensorStorageMetadata{properties, size, chunks}
 *   storage_data         MetadataIndex{fqn, offset} -> _StorageInfo{relative_path, offset, length}
 *   planner_data         name -> the keys that lead to it in the nested state dict
 * Messages give the cause alone. */

/* Where one chunk or byte entry lies. */
typedef struct {
    const char *name;
    const uint64_t *origin; /* NULL for a byte entry */
    size_t n_dims;
    const char *file;
    uint64_t offset_bytes, size_bytes;
    bool is_taken; /* for the caller */
} qd_dcp_item;

/* Starts as zeros. Free its arena after a failure too. */
typedef struct {
    qd_py *root;
    qd_py *entries; /* its keys have been checked as names */
    qd_dcp_item *items;
    size_t n_items;
    qd_arena arena;
} qd_dcp_index;

qd_status qd_dcp_index_read(qd_reader *reader, qd_range range, qd_dcp_index *index);

/* NULL if there is none. */
qd_dcp_item *qd_dcp_find(const qd_dcp_index *index, const char *name, const uint64_t *origin, size_t n_dims);

bool qd_dcp_is_bytes(const qd_py *entry);

#endif
