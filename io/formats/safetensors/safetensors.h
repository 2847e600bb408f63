/* One safetensors file:
 *
 *   0      u64 N
 *   8      N bytes of JSON: {"__metadata__": {strings}, NAME: {"dtype", "shape", "data_offsets"}, ...}
 *   8 + N  the tensors, with no gap, overlap or trailer
 */
#ifndef QD_SAFETENSORS_H
#define QD_SAFETENSORS_H

#include "format.h"
#include "json_text.h"
#include "text.h"

enum { QD_SAFETENSORS_MAX_HEADER_BYTES = 100 * 1000 * 1000 };
#define QD_SAFETENSORS_METADATA_KEY "__metadata__"

/* A form file with a line for each of the original's files: the text of its metadata, or nothing. */
#define QD_SAFETENSORS_METADATA_FILE QD_FORM_PREFIX "safetensors-metadata.jsonl"

extern const qd_format qd_format_safetensors;

/* Whether it is a map of strings. */
bool qd_safetensors_is_metadata(json_object *object);

/* Adds the file's tensors in the order of their data, and a line to `metadata_lines`. */
qd_status qd_safetensors_read(const char *path, qd_model *model, qd_text *metadata_lines);

/* Likewise for one that may lie inside another file. */
qd_status qd_safetensors_read_range(qd_range range, qd_model *model, qd_text *metadata_lines);

/* Starts as zeros. */
typedef struct {
    qd_text text;
    QD_LIST(const char *) lines;
} qd_safetensors_metadata;

qd_status qd_safetensors_metadata_load(const qd_model *model, qd_safetensors_metadata *metadata);

/* The metadata of one of the original's files, or a default that loaders accept. It may be empty. */
const char *qd_safetensors_metadata_of(const qd_safetensors_metadata *metadata, size_t shard);
void qd_safetensors_metadata_free(qd_safetensors_metadata *metadata);

/* These move the model's method (method.h) out of the metadata of its files, and into it. */
void qd_safetensors_read_mark(qd_model *model, const qd_text *metadata_lines);
qd_status qd_safetensors_write_mark(qd_model *model);

/* Creates the file `name` in the output and places the tensors in it. It reorders `tensors`, and writes
 * those that are in memory already. */
qd_status qd_safetensors_lay_out(qd_sink *sink, const char *name, qd_tensor **tensors, size_t n_tensors,
                                 const char *metadata);

#endif
