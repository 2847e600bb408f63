/* Reads any run of an expression's bytes, in memory that does not grow with its arrays. Local. */
#ifndef QD_EVALUATE_H
#define QD_EVALUATE_H

#include "expr.h"
#include "whole.h"

enum { QD_MAJOR_BANDS = 2, QD_BANDS = 6 };

/* Some rows of a BANDED node. */
typedef struct {
    uint64_t serial, offset_bytes, capacity, last_use;
    char *bytes;
} qd_band;

/* What a node has worked out, and needs again. */
typedef struct {
    char *bytes;
    uint64_t capacity, serial, n_bytes;
} qd_kept;

/* Starts as zeros, but for the first three fields. */
typedef struct {
    /* Reads whole elements of an input, and comes back to qd_evaluate for one that is an expression. */
    qd_status (*read)(void *context, const qd_array *array, uint64_t offset_bytes, uint64_t n_bytes,
                      void *bytes, uint32_t *crc);
    void *context;
    uint64_t memory_bytes; /* of which the bands take less than a sixth, and factors a quarter */
    qd_band bands[QD_BANDS];
    uint64_t clock;
    struct {
        char *bytes;
        uint64_t capacity;
    } scratch[QD_MAX_EXPR_DEPTH];    /* by a node's depth, which is above that of its inputs */
    qd_kept held[QD_MAX_EXPR_DEPTH]; /* likewise, but it lasts from one read of a node to the next */
    qd_loaded loaded;                /* the last tensor of a whole scheme that was decoded */
} qd_evaluator;

/* The run is of whole elements. `crc` may be set only if qd_reads_crcs_once or if qd_each_crc_run traces the
 * array, and is passed to the leaves. */
qd_status qd_evaluate(qd_evaluator *evaluator, const qd_array *array, uint64_t offset_bytes, uint64_t n_bytes,
                      void *bytes, uint32_t *crc);

/* About what its bands take under this limit on memory. 0 if it has none. */
uint64_t qd_banded_bytes(const qd_array *array, uint64_t memory_bytes);

/* Likewise for the factors of its products. */
uint64_t qd_factor_bytes(const qd_array *array, uint64_t memory_bytes);

void qd_evaluator_free(qd_evaluator *evaluator);

#endif
