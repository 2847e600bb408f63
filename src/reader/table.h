/* A tensor as a table of rows: its decoder, behind its cache. */
#ifndef QD_TABLE_H
#define QD_TABLE_H

#include "cache.h"
#include "decoder.h"
#include "workspace.h"

struct qdist_reader {
    qd_workspaces workspaces;
    qdist_archive *archive;
    const char *name;
    qd_decoder decoder;
    uint64_t row_bytes, n_batch_rows;
    qd_cache *cache; /* or NULL */
};

/* Puts the file and the tensor before the message of a failure. */
qdist_status qd_table_outcome(const qdist_reader *reader, qdist_status status);

/* These check a caller's arguments. Their messages give the cause alone. */
qdist_status qd_table_check_ids(const qdist_reader *reader, const int64_t *ids, size_t n_ids);
qd_status qd_table_check_buffer(const qdist_reader *reader, uint64_t n_rows, const void *buffer,
                                size_t buffer_bytes);

/* The rows exist and hold values. */
qd_status qd_table_read(qdist_reader *reader, qd_workspace *workspace, qd_row_list rows, void *values);

#endif
