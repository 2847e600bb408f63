/* manifest.jsonl: a header line, a line for each tensor, and a line for each side file.
 * docs/archive-format.md lists the fields. */
#ifndef QD_MANIFEST_H
#define QD_MANIFEST_H

#include "file.h"

enum { QD_ARCHIVE_VERSION = 2 };

/* Hands the manifest to `consume` a line at a time. Its length does not depend on the measured errors. */
qd_status qd_manifest_write(const qd_model *model, const char *recipe_json, qd_bytes_consumer consume,
                            void *context);

/* Starts as zeros, but for the first two fields. */
typedef struct {
    qd_model *model;
    const qd_store *store;
    uint64_t n_lines, n_tensor_lines, n_file_lines;
    qd_text pending;
} qd_manifest_reader;

/* A qd_bytes_consumer for a qd_manifest_reader. It adds tensors and side files to the model. The side files
 * get no offsets. */
qd_status qd_manifest_read(void *context, const void *bytes, size_t n_bytes);

/* Frees the reader. Returns `status`, or a failure if the manifest was incomplete. */
qd_status qd_manifest_finish(qd_manifest_reader *reader, qd_status status);

/* Fails if the text starts with the header of a later version. */
qd_status qd_manifest_check_version(const char *text, size_t length);

#endif
