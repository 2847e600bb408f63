/* One NumPy array, as a file or as a member of an npz:
 *
 *     0   "\x93NUMPY", major and minor version
 *     8   the header's length: u16 in version 1, u32 in 2 and 3
 *         {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }, spaces and a newline
 *         the elements
 *
 * A dtype that NumPy lacks is stored as opaque bytes and named in a comment after the dictionary, which
 * NumPy passes over:  {'descr': '|V2', ...} # BF16 */
#ifndef QD_NPY_H
#define QD_NPY_H

#include "names.h"
#include "reader.h"

#define QD_NPY_MAGIC "\x93NUMPY"

typedef struct {
    uint64_t size_bytes; /* all that comes before the elements */
    bool is_tensor;      /* if not, the rest is not set */
    bool is_guessed;     /* opaque bytes that no comment names */
    bool is_big_endian, is_fortran;
    qd_dtype dtype;
    size_t n_dims;
    uint64_t shape[QD_MAX_DIMS];
} qd_npy_header;

/* Parses the dictionary and its comment. The message gives the cause alone. */
qd_status qd_npy_parse(const char *text, qd_npy_header *header);

/* Loads all that comes before the elements into the empty `bytes`, and parses it. */
qd_status qd_npy_read_header(qd_reader *reader, qd_range content, qd_text *bytes, qd_npy_header *header);

/* Appends all that comes before the elements, which is a multiple of 64 bytes. It mentions the tensor in
 * `opaque` if NumPy lacks its dtype. */
qd_status qd_npy_add_header(qd_text *out, const qd_tensor *tensor, qd_mention *opaque);
qd_status qd_npy_note_opaque(const qd_mention *opaque, qd_model *model);

/* Starts as zeros, but for the first two. */
typedef struct {
    qd_reader *reader;
    qd_model *model;
    qd_mention guessed_bf16, guessed_u8, overlong;
} qd_npy_source;

/* Adds the array in `content` as a tensor, if it is one. `crc` covers the content, or is NULL. Messages name
 * the tensor, and not the file. */
qd_status qd_npy_read(qd_npy_source *source, const char *name, qd_range content, qd_crc *crc,
                      bool *is_tensor);

/* After the last array. */
qd_status qd_npy_add_notes(const qd_npy_source *source);

#endif
