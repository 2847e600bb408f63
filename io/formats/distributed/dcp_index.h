/* A DCP's `.metadata`: a pickled Metadata object with the attributes
 *   state_dict_metadata  name -> BytesStorageMetadata, or TensorStorageMetadata{properties, size, chunks}
 *   storage_data         MetadataIndex{fqn, offset} -> _StorageInfo{relative_path, offset, length}
 *   planner_data         name -> the keys that lead to it in the nested state dict
 * Messages give the cause alone. */
#ifndef QD_DCP_INDEX_H
#define QD_DCP_INDEX_H

#include "pickle.h"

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
