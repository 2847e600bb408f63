/* Reads any run of an expression's bytes, in memory that does not grow with its arrays. Local. */
#ifndef QD_EVALUATE_H
#define QD_EVALUATE_H

#include "expr.h"
#include "whole.h"

/* Starts as zeros, but for the first two fields. */
typedef struct {
    /* Reads whole elements of an input, and comes back to qd_evaluate for one that is an expression. */
    qd_status (*read)(void *context, const qd_array *array, uint64_t offset_bytes, uint64_t n_bytes,
                      void *bytes, uint32_t *crc);
    void *context;
    struct {
        char *bytes;
        uint64_t capacity;
    } scratch[QD_MAX_EXPR_DEPTH]; /* by a node's depth, which is above that of its inputs */
    qd_loaded loaded;             /* the last tensor of a whole scheme that was decoded */
} qd_evaluator;

/* The run is of whole elements. `crc` may be set only if qd_reads_crcs_once, and is passed to the leaves. */
qd_status qd_evaluate(qd_evaluator *evaluator, const qd_array *array, uint64_t offset_bytes, uint64_t n_bytes,
                      void *bytes, uint32_t *crc);

void qd_evaluator_free(qd_evaluator *evaluator);

#endif
