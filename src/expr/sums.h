/* Arrays that combine several of one shape, element by element. See expr.h for what builders promise. */
#ifndef QD_SUMS_H
#define QD_SUMS_H

#include "expr.h"

/* As qd_expr_sum, and then divided. Where that is not finite and all inputs have one value, such as a mask's
 * infinity under weights of both signs, the result is that value. */
qd_status qd_expr_mean(qd_arena *arena, const qd_array *inputs, const float *weights, float divisor,
                       size_t n_inputs, qd_array *result);

/* The first of some arrays of one type, of 8 bits or more. Reading it fails where another differs. */
qd_status qd_expr_agreed(qd_arena *arena, const qd_array *inputs, size_t n_inputs, qd_array *result);

#endif
