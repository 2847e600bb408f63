#include "halves.h"

#include "floats.h"
#include "matrices.h"

/* F32 slices are used where they lie. */
static const void *widen(const qd_tt_train *train, size_t k, uint64_t digit, float *restrict room) {
    const qd_tt_shape *shape = &train->layout.shape;
    const uint8_t *slice = qd_tt_slice(train, k, digit);
    size_t n_values = shape->r[k] * shape->q[k] * shape->r[k + 1];
    if (train->layout.core_dtype == QD_F32) return slice;
    if (train->layout.core_dtype == QD_F16)
        qd_kernels()->convert(slice, QD_F16, room, QD_F32, n_values);
    else
        for (size_t i = 0; i < n_values; i++) room[i] = (float)(int8_t)slice[i];
    return room;
}

static void scale_columns(float *restrict matrix, size_t n_rows, size_t n_cols, const uint8_t *scales) {
    for (size_t row = 0; scales && row < n_rows; row++)
        for (size_t col = 0; col < n_cols; col++)
            matrix[row * n_cols + col] *= qd_load_float(scales, QD_F32, col);
}

static void scale_rows(float *restrict matrix, size_t n_rows, size_t n_cols, const uint8_t *scales) {
    for (size_t row = 0; scales && row < n_rows; row++)
        for (size_t col = 0; col < n_cols; col++)
            matrix[row * n_cols + col] *= qd_load_float(scales, QD_F32, row);
}

static void split_key(const qd_tt_train *train, qd_tt_side side, uint64_t key, uint64_t digits[]) {
    const qd_tt_half *half = &train->plan.halves[side];
    for (size_t k = half->first_core + half->n_cores - 1; k > half->first_core; k--) {
        digits[k] = key % train->layout.shape.p[k];
        key /= train->layout.shape.p[k];
    }
    digits[half->first_core] = key;
}

/* The scales at the split go with this half. */
static void make_left(const qd_tt_train *train, const uint64_t digits[], float *const steps[],
                      float *matrix) {
    const qd_tt_shape *shape = &train->layout.shape;
    size_t n_cores = train->plan.halves[QD_TT_LEFT].n_cores, n_rows = 1;
    bool is_transposed = train->plan.shared == QD_TT_LEFT;
    const void *so_far = NULL;
    for (size_t k = 0; k < n_cores; k++) {
        float *next = k + 1 == n_cores && !is_transposed ? matrix : steps[k % 2];
        if (k > 0)
            qd_multiply_dense((qd_product){n_rows, shape->r[k], shape->q[k] * shape->r[k + 1],
                                           .b = qd_tt_slice(train, k, digits[k]),
                                           .b_dtype = train->layout.core_dtype},
                              so_far, next);
        so_far = k > 0 ? next : widen(train, 0, digits[0], next);
        n_rows *= shape->q[k];
        scale_columns(next, n_rows, shape->r[k + 1], train->scales[k + 1]);
    }
    if (is_transposed) qd_transpose(so_far, n_rows, train->plan.rank, matrix);
}

static void make_right(const qd_tt_train *train, const uint64_t digits[], float *const steps[],
                       float *matrix) {
    const qd_tt_shape *shape = &train->layout.shape;
    size_t first = train->plan.halves[QD_TT_RIGHT].first_core, n_cols = 1;
    const void *so_far = NULL;
    for (size_t k = shape->n_cores; k-- > first;) {
        float *next = k == first ? matrix : steps[k % 2];
        if (so_far)
            qd_multiply_dense((qd_product){shape->r[k] * shape->q[k], shape->r[k + 1], n_cols, .b = so_far,
                                           .b_dtype = QD_F32},
                              widen(train, k, digits[k], steps[2]), next);
        so_far = so_far ? next : widen(train, k, digits[k], next);
        n_cols *= shape->q[k];
        if (k > first) scale_rows(next, shape->r[k], n_cols, train->scales[k]);
    }
}

const void *qd_tt_half_matrix(const qd_tt_train *train, qd_tt_side side, uint64_t key,
                              const qd_tt_workspace *work) {
    const qd_tt_half *half = &train->plan.halves[side];
    if (half->n_kept == 0) return qd_tt_slice(train, half->first_core, key);
    uint64_t *tags = work->kept[side].tags, index = *work->kept[side].latest;
    if (half->n_kept == half->n_keys)
        index = key;
    else if (tags[index] != key + 1)
        index = index + 1 < half->n_kept ? index + 1 : 0;
    *work->kept[side].latest = index;
    float *matrix = work->kept[side].matrices + index * half->n_cols * train->plan.rank;
    if (tags[index] == key + 1) return matrix;
    tags[index] = key + 1;
    uint64_t digits[QD_TT_MAX_CORES] = {0};
    split_key(train, side, key, digits);
    (side == QD_TT_LEFT ? make_left : make_right)(train, digits, work->steps, matrix);
    return matrix;
}
