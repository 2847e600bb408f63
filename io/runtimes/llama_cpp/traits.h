/* What llama-quantize's mixes ask about a tensor and its model. */
#ifndef QD_TRAITS_H
#define QD_TRAITS_H

#include "model.h"

typedef enum {
    QD_HEAD = 1 << 0, /* or an embedding that stands in for it */
    QD_EMBEDDING = 1 << 1,
    QD_ATTN_Q = 1 << 2,
    QD_ATTN_K = 1 << 3,
    QD_ATTN_V = 1 << 4, /* also with the keys, or with queries and keys */
    QD_ATTN_OUTPUT = 1 << 5,
    QD_GATE = 1 << 6,
    QD_UP = 1 << 7,
    QD_DOWN = 1 << 8,
    QD_EXPERTS = 1 << 9,
    QD_RAGGED = 1 << 10, /* its rows are not whole blocks of the mix's base */

    /* Its place among those of its kind. */
    QD_AMONG_FIRST_2 = 1 << 11,
    QD_AMONG_FIRST_4 = 1 << 12,
    QD_VERY_EARLY = 1 << 13,    /* in the first sixteenth */
    QD_EARLY = 1 << 14,         /* in the first eighth */
    QD_MIDDLE = 1 << 15,        /* in neither the first eighth nor the last */
    QD_FAVOURED = 1 << 16,      /* in those two, or every third between them */
    QD_COUNTED_EARLY = 1 << 17, /* early, if a layer's routed and shared experts count apart */

    QD_GQA = 1 << 18, /* at least 4 query heads share a value head */
    QD_4_EXPERTS_OR_MORE = 1 << 19,
    QD_8_EXPERTS = 1 << 20,
    QD_70B = 1 << 21,
    QD_FALCON = 1 << 22,
    QD_NOT_FALCON = 1 << 23,
    QD_IMATRIX = 1 << 24,
    QD_NO_IMATRIX = 1 << 25,
} qd_trait;

typedef uint32_t qd_traits;

/* Fills in one set for each tensor. */
qd_status qd_find_traits(const qd_model *model, const qd_spec *base, qd_traits *traits);

#endif
