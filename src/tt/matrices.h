/* Small dense F32 matrices. Those that are read need no alignment. */
#ifndef QD_TT_MATRICES_H
#define QD_TT_MATRICES_H

#include "kernels.h"

enum { QD_STACK_ROWS = 64 };

/* Collects rows to multiply by one B, and gives them to the kernel together. */
typedef struct {
    qd_product product;
    const void *a_rows[QD_STACK_ROWS];
    void *c_rows[QD_STACK_ROWS];
} qd_stack;

/* Multiplies the rows collected so far. */
void qd_stack_flush(qd_stack *stack);

/* Adds rows of A that start `a_step` floats apart. Their products go densely to `c`. */
static inline void qd_stack_add(qd_stack *stack, const void *a, size_t a_step, size_t n_rows, float *c) {
    for (size_t i = 0; i < n_rows; i++) {
        if (stack->product.n_rows == QD_STACK_ROWS) qd_stack_flush(stack);
        stack->a_rows[stack->product.n_rows] = (const char *)a + i * a_step * sizeof(float);
        stack->c_rows[stack->product.n_rows++] = c + i * stack->product.n_cols;
    }
}

/* c = a b, with the sizes and the B of `product`. */
void qd_multiply_dense(qd_product product, const void *a, float *c);

void qd_transpose(const void *from, size_t n_rows, size_t n_cols, float *to);

#endif
