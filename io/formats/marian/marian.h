/* Marian's .bin, in the form of the Bergamot fork or of upstream. All numbers are little-endian.
 *
 *     0   u64 version, 1; u64 number of items
 *     16  for each item, u64: its name's length with the NUL, type code, number of axes, data length
 *         the names; the shapes as i32; u64 P; P zeros, up to a multiple of 256
 *         each item's data, padded to a multiple of 256. The last item is the config, as YAML and a NUL. */
#ifndef QD_MARIAN_H
#define QD_MARIAN_H

#include "format.h"
#include "names.h"
#include "scheme.h"

#define QD_MARIAN_CONFIG "special:model.yml"
#define QD_MARIAN_CONFIG_FILE QD_FORM_PREFIX "marian/model.yml"
#define QD_ALPHA_SUFFIX "_QuantMultA"
#define QD_SHORTLISTED_ALPHA "none" QD_ALPHA_SUFFIX /* the columns that a shortlist selects have no name */

typedef enum { QD_MARIAN_FORK, QD_MARIAN_UPSTREAM } qd_marian_form;

extern const qd_format qd_format_marian, qd_format_marian_upstream;

typedef enum { QD_MARIAN_PLAIN, QD_MARIAN_INTGEMM, QD_MARIAN_PACKED8, QD_MARIAN_PACKED16 } qd_marian_family;

typedef struct {
    const qd_spec *scheme; /* without options */
    qd_marian_family family;
    qd_dtype dtype;
    uint64_t codes[2]; /* by form */
} qd_marian_type;

/* NULL if there is none. */
const qd_marian_type *qd_marian_type_of(const qd_spec *scheme, qd_dtype dtype);

/* intgemm's matrices of products are transposed, and its embeddings are not. */
qd_spec qd_marian_spec(const qd_marian_type *type, bool is_for_products);

/* What a name tells Marian. */
bool qd_marian_is_embedding(const char *name);
bool qd_marian_is_matrix(const char *name, qd_marian_family family);

/* The tensor that the last product uses, or NULL. */
const qd_tensor *qd_marian_output_layer(const qd_names *names);

#endif
