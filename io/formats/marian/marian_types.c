#include "marian.h"

#include "arithmetic.h"
#include "text.h"

#include <string.h>

enum { PACKED16_PREFIX_BYTES = 256, PACKED16_SUFFIX_BYTES = 1024, PACKED16_TILE_ROWS = 512 };

#define PLAIN(DTYPE, CODE)                                                                                   \
    {                                                                                                        \
        .scheme = &qd_spec_none, .family = QD_MARIAN_PLAIN, .dtype = (DTYPE), .codes = { CODE, CODE }        \
    }
#define CODED(SCHEME, FAMILY, FORK_CODE, UPSTREAM_CODE)                                                      \
    {                                                                                                        \
        .scheme = &qd_spec_##SCHEME, .family = (FAMILY), .dtype = QD_F32, .codes = {                         \
            FORK_CODE,                                                                                       \
            UPSTREAM_CODE                                                                                    \
        }                                                                                                    \
    }

static const qd_marian_type types[] = {
    CODED(intgemm8, QD_MARIAN_INTGEMM, 0x4101, 0x10001),
    CODED(intgemm16, QD_MARIAN_INTGEMM, 0x4102, 0x10002),
    CODED(packed16, QD_MARIAN_PACKED16, 0x802, 0x802),
    CODED(packed8avx2, QD_MARIAN_PACKED8, 0x1801, 0x1801),
    CODED(packed8avx512, QD_MARIAN_PACKED8, 0x2801, 0x2801),
    PLAIN(QD_F32, 0x404),
    PLAIN(QD_F16, 0x402),
    PLAIN(QD_F64, 0x408),
    PLAIN(QD_I8, 0x101),
    PLAIN(QD_I16, 0x102),
    PLAIN(QD_I32, 0x104),
    PLAIN(QD_I64, 0x108),
    PLAIN(QD_U8, 0x201),
    PLAIN(QD_U16, 0x202),
    PLAIN(QD_U32, 0x204),
    PLAIN(QD_U64, 0x208),
};

qd_spec qd_marian_spec(const qd_marian_type *type, bool is_for_products) {
    qd_spec spec = *type->scheme;
    spec.is_transposed = is_for_products && type->family == QD_MARIAN_INTGEMM;
    return spec;
}

const qd_marian_type *qd_marian_type_of(const qd_spec *scheme, qd_dtype dtype) {
    if (scheme->next) return NULL;
    if (qd_scheme_of(scheme) == &qd_scheme_f32) return qd_marian_type_of(&qd_spec_none, QD_F32);
    for (const qd_marian_type *type = types; type < types + QD_COUNT(types); type++) {
        bool is_named = qd_bare_spec(scheme) == type->scheme;
        if (is_named && (type->family != QD_MARIAN_PLAIN || type->dtype == dtype)) return type;
    }
    return NULL;
}

const qd_marian_type *qd_marian_type_coded(uint64_t code) {
    for (const qd_marian_type *type = types; type < types + QD_COUNT(types); type++)
        if (type->codes[QD_MARIAN_FORK] == code || type->codes[QD_MARIAN_UPSTREAM] == code) return type;
    return NULL;
}

bool qd_marian_is_embedding(const char *name) {
    return strstr(name, "Wemb") != NULL;
}

/* Marian counts from the first "_W" to the end, and takes a name without one to have it at position -1. */
bool qd_marian_is_matrix(const char *name, qd_marian_family family) {
    const char *mark = strstr(name, "_W");
    size_t n_from_mark = mark ? strlen(mark) : strlen(name) + 1;
    return n_from_mark == 3 || (n_from_mark == 2 && family != QD_MARIAN_PACKED16);
}

const qd_tensor *qd_marian_output_layer(const qd_names *names) {
    static const char *const layers[] = {"decoder_ff_logit_out_W", "decoder_ff_logit_out_Wt", "decoder_Wemb",
                                         "Wemb"};
    const qd_tensor *layer = NULL;
    for (size_t i = 0; !layer && i < QD_COUNT(layers); i++) layer = qd_names_find(names, layers[i]);
    return layer;
}

uint64_t qd_marian_place(qd_tensor *tensor, const qd_marian_type *type, const qd_store *store,
                         uint64_t offset_bytes) {
    uint64_t n_bytes = type->family == QD_MARIAN_PACKED16 ? PACKED16_PREFIX_BYTES : 0;
    for (qd_array *part = tensor->parts; part < tensor->parts + tensor->n_parts; part++) {
        part->store = store;
        part->offset_bytes = offset_bytes + n_bytes;
        n_bytes += qd_array_bytes(part);
    }
    if (type->family != QD_MARIAN_PACKED16) return n_bytes;
    uint64_t n_values = qd_round_up(tensor->view.n_rows, PACKED16_TILE_ROWS) * tensor->view.n_cols;
    return PACKED16_PREFIX_BYTES + qd_dtype_bytes(QD_F16, n_values) + PACKED16_SUFFIX_BYTES;
}
