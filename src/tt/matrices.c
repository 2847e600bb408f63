#include "matrices.h"

#include "floats.h"

#include <string.h>

void qd_stack_flush(qd_stack *stack) {
    stack->product.a_rows = stack->a_rows;
    stack->product.c_rows = stack->c_rows;
    qd_kernels()->multiply(&stack->product);
    stack->product.n_rows = 0;
}

void qd_multiply_dense(qd_product product, const void *a, float *c) {
    qd_stack stack;
    stack.product = product;
    stack.product.n_rows = 0;
    stack.product.a_stride = 1;
    qd_stack_add(&stack, a, product.n_terms, product.n_rows, c);
    qd_stack_flush(&stack);
}

/* Every CPU that qdist runs on has vectors of this width, so these serve where no kernel does. */
typedef float quad __attribute__((vector_size(16)));

static quad load_quad(const void *from) {
    quad values;
    memcpy(&values, from, sizeof values);
    return values;
}

static void store_halves(quad a, quad b, float *lower, float *upper) {
    memcpy(lower, &(quad){a[0], b[0], a[1], b[1]}, sizeof(quad));
    memcpy(upper, &(quad){a[2], b[2], a[3], b[3]}, sizeof(quad));
}

static void transpose_square(const char *from, size_t from_stride_bytes, float *to, size_t to_stride) {
    float mixed[16];
    for (size_t i = 0; i < 2; i++)
        store_halves(load_quad(from + i * from_stride_bytes), load_quad(from + (i + 2) * from_stride_bytes),
                     mixed + 4 * i, mixed + 8 + 4 * i);
    for (size_t i = 0; i < 2; i++)
        store_halves(load_quad(mixed + 8 * i), load_quad(mixed + 8 * i + 4), to + 2 * i * to_stride,
                     to + (2 * i + 1) * to_stride);
}

void qd_transpose(const void *from, size_t n_rows, size_t n_cols, float *to) {
    if (qd_kernels()->transpose_matrix(from, n_rows, n_cols, to)) return;
    if (n_rows < 4 || n_cols < 4) {
        for (size_t row = 0; row < n_rows; row++)
            for (size_t col = 0; col < n_cols; col++)
                to[col * n_rows + row] = qd_load_float(from, QD_F32, row * n_cols + col);
        return;
    }
    /* The last squares overlap their neighbours. */
    for (size_t i = 0; i < n_rows; i += 4) {
        for (size_t j = 0; j < n_cols; j += 4) {
            size_t row = i + 4 > n_rows ? n_rows - 4 : i, col = j + 4 > n_cols ? n_cols - 4 : j;
            transpose_square((const char *)from + (row * n_cols + col) * sizeof(float),
                             n_cols * sizeof(float), to + col * n_rows + row, n_rows);
        }
    }
}
