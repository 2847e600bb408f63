/* What the files that evaluate nodes share. */
#ifndef QD_NODE_H
#define QD_NODE_H

#include "evaluate.h"

typedef struct {
    qd_evaluator *evaluator;
    const qd_array *array;
    const qd_expr *expr;
    uint64_t width; /* of an element, in bytes */
    uint32_t *crc;
} qd_node;

/* Points `*pointer` to the scratch memory of the node's depth. */
qd_status qd_node_reserve(const qd_node *n, uint64_t n_bytes, void *pointer);

/* Likewise for memory that keeps its content while this node is the last of its depth to be read. Otherwise
 * its first `n_cleared` bytes are zeros. */
qd_status qd_node_hold(const qd_node *n, uint64_t n_bytes, uint64_t n_cleared, void *pointer);

static inline qd_status qd_node_read(const qd_node *n, size_t input, uint64_t offset_bytes, uint64_t n_bytes,
                                     void *into) {
    return n->evaluator->read(n->evaluator->context, &n->expr->inputs[input], offset_bytes, n_bytes, into,
                              n->crc);
}

/* For a builder that has checked its inputs: an array like `form` that this node gives. */
qd_status qd_expr_node(qd_arena *arena, qd_array form, qd_expr expr, qd_array *result);

/* Tells a node from all others. Workers get a new copy with each run of slices, so its address cannot. */
uint64_t qd_next_serial(void);

qd_status qd_require_float_type(qd_dtype dtype);

/* products.c and norms.c, each with the matrix whose regions it reads */
qd_extent qd_product_matrix(const qd_expr *expr);
qd_status qd_read_product(const qd_node *n, qd_region region, char *into);
qd_extent qd_rescaled_matrix(const qd_array *array);
qd_status qd_read_rescaled(const qd_node *n, qd_region region, char *into);

/* bands.c */
qd_status qd_read_banded(const qd_node *n, uint64_t offset_bytes, uint64_t n_bytes, char *into);

/* sums.c */
qd_status qd_read_sum(const qd_node *n, uint64_t first, uint64_t n_elements, char *into);
qd_status qd_read_agreed(const qd_node *n, uint64_t offset_bytes, uint64_t n_bytes, char *into);

/* codes.c */
qd_status qd_read_fields(const qd_node *n, qd_region region, char *into);
qd_status qd_read_grouped(const qd_node *n, qd_region region, char *into);
qd_status qd_read_guarded(const qd_node *n, uint64_t first, uint64_t n_elements, char *into);
qd_status qd_read_codebook(const qd_node *n, uint64_t first, uint64_t n_elements, char *into);

/* stripes.c */
qd_status qd_read_striped(const qd_node *n, uint64_t first, uint64_t n_elements, char *into);

#endif
