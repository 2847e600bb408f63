/* A GGUF file. A string is a u64 length and that many bytes.
 *
 *   0   "GGUF", u32 version, u64 tensors, u64 entries
 *   24  each entry: a string key, a u32 type and a value; see entries.h
 *       each tensor: a string name, u32 axes, their u64 sizes from the innermost, u32 type, u64 offset
 *       the tensors, from which that offset counts. Zeros pad the header and each of them to the alignment.
 *
 * Splits are such files named STEM-00001-of-00003.gguf, of which only the first has the model's entries. */
#ifndef QD_GGUF_H
#define QD_GGUF_H

#include "format.h"

#define QD_GGUF_FORMAT "gguf"
#define QD_GGUF_MAGIC "GGUF"
#define QD_GGUF_SUFFIX ".gguf"
#define QD_GGUF_SPLIT_ENDING "-%05u-of-%05u" QD_GGUF_SUFFIX
#define QD_GGUF_SPLIT_GLOB "-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]" QD_GGUF_SUFFIX

/* A form file: the entries as they lie in a file, less those about splits and alignment. */
#define QD_GGUF_ENTRIES_FILE QD_FORM_PREFIX "gguf-entries"

enum { QD_GGUF_VERSION = 3, QD_GGUF_ALIGNMENT = 32, QD_GGUF_MAX_DIMS = 4, QD_GGUF_MAX_NAME_BYTES = 63 };

typedef struct {
    uint32_t id;
    const qd_spec *scheme;
    qd_dtype dtype; /* of a plain tensor, or what blocks decode to */
    /* The values of general.file_type that have it as their base: for the type alone, for wider blocks mixed
     * in, and for other mixes. */
    uint32_t file_types[4];
} qd_gguf_type;

/* These return NULL if there is none. */
const qd_gguf_type *qd_gguf_type_with_id(uint32_t id);
const qd_gguf_type *qd_gguf_type_of(const qd_tensor *tensor);

/* Why llama.cpp needs the tensor in floats, or NULL. */
const char *qd_gguf_reason_for_floats(const qd_tensor *tensor);

/* The general.file_type that describes the model. The one that was asked for, to which the model's
 * format_state may point, comes first if it does, and then `earlier`. */
uint32_t qd_gguf_file_type(const qd_model *model, uint32_t earlier);

extern const qd_format qd_format_gguf;

qd_status qd_gguf_open(const char *path, qd_model *model);
qd_status qd_gguf_lay_out(qd_sink *sink);

/* Whether its names, rows and entries are GGUF's already. */
bool qd_is_from_gguf(const qd_model *model);

/* The length of the path without its suffix. */
size_t qd_gguf_stem_length(const char *path);

#endif
