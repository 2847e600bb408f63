/* The matrices of a train's two halves (contraction.h), made on demand and kept in a thread's scratch. */
#ifndef QD_TT_HALVES_H
#define QD_TT_HALVES_H

#include "contraction.h"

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
