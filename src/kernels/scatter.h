/* Moving elements of 1, 2, 4 or 8 bytes between layouts. */
#ifndef QD_SCATTER_H
#define QD_SCATTER_H

#include <stddef.h>
#include <stdint.h>

/* Strides are in elements. */
typedef struct {
    uint64_t count, from, to;
} qd_axis;

/* Fastest when the last axis has the smallest `from`. */
void qd_scatter(const void *from, void *to, const qd_axis *axes, size_t n_axes, size_t width);

void qd_swap_bytes(void *elements, uint64_t n_elements, size_t width);

#endif
