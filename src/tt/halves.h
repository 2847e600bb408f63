/* A train as two halves: the order in which its slices are multiplied, and the matrices that result. */
#ifndef QD_HALVES_H
#define QD_HALVES_H

#include "train.h"

typedef enum { QD_TT_LEFT, QD_TT_RIGHT } qd_tt_side;

typedef struct {
    size_t first_core, n_cores;
    uint64_t n_keys, n_cols; /* the products of its p and of its q */
    uint64_t n_kept; /* matrices in scratch: all, the latest few, or none if a slice serves as it is */
} qd_tt_half;

typedef struct {
    qd_tt_half halves[2];
    uint64_t rank;        /* between them */
    qd_tt_side shared;    /* the kernel's B, along whose columns the vectors lie */
    qd_tt_side sorted_by; /* the half that gains more from rows with one key coming together */
    uint64_t n_stacked;   /* the most rows that go through the kernel at once */
    uint64_t step_floats; /* the largest matrix on the way to a half's */
} qd_tt_contraction;

qd_tt_contraction qd_tt_plan_contraction(const qd_tt_layout *layout);

static inline qd_tt_side qd_tt_other(qd_tt_side side) {
    return side == QD_TT_LEFT ? QD_TT_RIGHT : QD_TT_LEFT;
}

typedef struct {
    qd_tt_layout layout;
    qd_tt_contraction plan;
    const uint8_t *cores[QD_TT_MAX_CORES];
    const uint8_t *scales[QD_TT_MAX_CORES]; /* of I8 cores: the diagonal before each core but the first */
} qd_tt_train;

typedef struct {
    struct {
        uint64_t *latest; /* the index of the matrix last asked for */
        uint64_t *tags;   /* each matrix's key plus 1, or 0 */
        float *matrices;
    } kept[2];
    float *steps[3]; /* plan.step_floats each */
} qd_tt_workspace;

/* The slice of core `k` that a digit picks. */
static inline const uint8_t *qd_tt_slice(const qd_tt_train *train, size_t k, uint64_t digit) {
    const qd_tt_shape *shape = &train->layout.shape;
    qd_dtype dtype = train->layout.core_dtype;
    uint64_t value_bytes = dtype == QD_F32 ? 4 : dtype == QD_F16 ? 2 : 1;
    return train->cores[k] + digit * shape->r[k] * shape->q[k] * shape->r[k + 1] * value_bytes;
}

/* The matrix for the digits that make up `key`; transposed if it is the left one and shared. It is F32,
 * unless the half keeps none, and lasts until n_kept other keys have been asked for. */
const void *qd_tt_half_matrix(const qd_tt_train *train, qd_tt_side side, uint64_t key,
                              const qd_tt_workspace *work);

#endif
