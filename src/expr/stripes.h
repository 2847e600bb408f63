/* Arrays that lie in stripes across the ranks' flat vectors, as ZeRO's parameters do. The arrays of a pool
 * share its list of vectors, so their descriptions do not grow with the ranks.
 *
 * A vector's CRC covers many arrays, so no task can check it alone. But the pieces of a pool hold each of its
 * bytes once, and the shares of all of them together make up the CRCs: see qd_plan_pooled_crcs. */
#ifndef QD_STRIPES_H
#define QD_STRIPES_H

#include "expr.h"

typedef struct qd_vector {
    qd_range bytes; /* whole elements, up to the end of their storage */
    qd_crc *crc;    /* of that storage, or NULL */
    unsigned flags; /* as of a box */
} qd_vector;

typedef struct qd_pool {
    qd_dtype dtype;
    const qd_vector *vectors;
    size_t n_vectors;
    /* Set by a maker whose vectors each have a CRC of just their bytes, and who adds the padding too. */
    bool is_covered;
    bool is_planned;
    struct qd_piece *pieces;
} qd_pool;

typedef struct qd_piece {
    qd_array array;
    const char *name; /* for messages */
    qd_pool *pool;
    bool is_planned;
    struct qd_piece *next;
} qd_piece;

/* Each vector from number `vector` on gives `length` elements, from `offset`. The array starts at element
 * `first` of those. */
typedef struct {
    uint64_t vector, offset, length, first;
} qd_stripes;

/* Adds a piece with the shape of `form` to the pool, which must not move any more. `name` must last. */
qd_status qd_expr_stripes(qd_arena *arena, qd_pool *pool, qd_stripes stripes, const char *name, qd_array form,
                          qd_array *result);

/* Likewise for elements that belong to no tensor. */
qd_status qd_pool_add_padding(qd_arena *arena, qd_pool *pool, qd_stripes stripes, const char *name,
                              uint64_t n_elements);

/* The `numbers` of a STRIPED node. */
enum { QD_STRIPE_LENGTH, QD_STRIPE_FIRST, QD_STRIPE_VECTORS, QD_STRIPE_NUMBERS };

/* Visits the pieces of covered pools, as often as the array uses them. */
qd_status qd_each_pooled(const qd_array *array, qd_status (*visit)(void *context, qd_piece *piece),
                         void *context);

#endif
