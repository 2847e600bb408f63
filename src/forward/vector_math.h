/* The arithmetic between a layer's products. Its loops vectorize on any CPU, with the same bits at any width:
 * they call no libm, and they sum in a fixed number of lanes. */
#ifndef QD_VECTOR_MATH_H
#define QD_VECTOR_MATH_H

#include "formula.h"

float qd_sum_floats(const float *values, size_t count);

/* Of the squared distances from `center`. */
float qd_sum_squares_around(const float *values, size_t count, float center);

void qd_scale_floats(float *values, size_t count, float factor);
void qd_multiply_floats(float *values, const float *factors, size_t count);

/* sums += factor * terms */
void qd_add_floats(float *sums, const float *terms, size_t count, float factor);

void qd_clamp_floats(float *values, size_t count, float low, float high);

/* cap * tanh(x / cap) */
void qd_cap_floats(float *values, size_t count, float cap);

void qd_sigmoid(float *values, size_t count);
void qd_activate(float *values, size_t count, qd_activation activation);

/* The largest, or `least` if none is above it. */
float qd_find_highest(const float *values, size_t count, float least);

/* powers = e^(values - shift). The two may be one array. */
void qd_exponentiate(const float *values, size_t count, float shift, float *powers);

/* `sink` is one more score, whose share is dropped; or -INFINITY, as masked scores are. */
void qd_softmax(float *scores, size_t count, float sink);

/* Lists the indices of the highest scores in ascending order. Of equal scores, the first wins. */
void qd_choose_highest(const float *scores, size_t count, size_t n_chosen, uint32_t *chosen);

#endif
