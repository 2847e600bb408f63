/* The search for a group's scale and zero point where its columns differ in importance. */
#ifndef QD_SCALED_SEARCH_H
#define QD_SCALED_SEARCH_H

#include "kernels.h"

typedef struct {
    qd_code code;
    bool has_zero_points;
    qd_dtype scale_dtype;
    const float *importance;
    size_t n_values;
    qd_reach reach; /* not 0, and within the range of scale_dtype */
} qd_weighted_group;

/* A search starts with the first of these functions. The kernel try_weighted then adds to its sums. */
typedef struct {
    qd_weighted_trials trials;
    qd_weighted_sums sums;
    float scales[QD_N_WEIGHTED_TRIALS];
    float least_scale;
    qd_dtype scale_dtype;
} qd_weighted_search;

/* `least_scale` is a positive value of scale_dtype. With 8-bit codes, it covers the group. */
void qd_start_weighted_search(qd_weighted_search *search, const qd_weighted_group *group, float least_scale);

/* Its scale is a value of scale_dtype, and not below the least. */
qd_step qd_best_weighted_step(const qd_weighted_search *search);

#endif
