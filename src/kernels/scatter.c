#include "scatter.h"

#include "arithmetic.h"

#include <string.h>

enum { BLOCK = 32, MAX_AXES = 32 };

#define INLINE static inline __attribute__((always_inline))

INLINE void copy_line(const char *from, uint64_t from_stride, char *to, uint64_t to_stride, uint64_t count,
                      size_t width) {
    if (from_stride == 1 && to_stride == 1) {
        memcpy(to, from, count * width);
        return;
    }
#pragma GCC unroll 8
    for (uint64_t i = 0; i < count; i++)
        memcpy(to + i * to_stride * width, from + i * from_stride * width, width);
}

/* Through a small block, so that both sides move whole cache lines. Rows of weights are often a power of two
 * apart, and would otherwise evict each other. */
INLINE void transpose(const char *from, char *to, qd_axis written, qd_axis read, size_t width) {
    char block[BLOCK * BLOCK * sizeof(uint64_t)];
    for (uint64_t r = 0; r < read.count; r += BLOCK) {
        for (uint64_t w = 0; w < written.count; w += BLOCK) {
            uint64_t n_read = qd_min(BLOCK, read.count - r), n_written = qd_min(BLOCK, written.count - w);
            for (uint64_t i = 0; i < n_written; i++)
                copy_line(from + ((w + i) * written.from + r * read.from) * width, read.from,
                          block + i * BLOCK * width, 1, n_read, width);
            for (uint64_t i = 0; i < n_read; i++)
                copy_line(block + i * width, BLOCK, to + ((r + i) * read.to + w * written.to) * width,
                          written.to, n_written, width);
        }
    }
}

INLINE void copy_plane(const char *from, char *to, qd_axis outer, qd_axis inner, size_t width) {
    if (outer.count > 1 && outer.to < inner.to) {
        transpose(from, to, outer, inner, width);
        return;
    }
    for (uint64_t i = 0; i < outer.count; i++)
        copy_line(from + i * outer.from * width, inner.from, to + i * outer.to * width, inner.to, inner.count,
                  width);
}

static void copy_planes(const char *from, char *to, const qd_axis *axes, size_t n_axes, size_t width) {
    if (n_axes > 2) {
        for (uint64_t i = 0; i < axes->count; i++)
            copy_planes(from + i * axes->from * width, to + i * axes->to * width, axes + 1, n_axes - 1,
                        width);
    } else if (width == 1) {
        copy_plane(from, to, axes[0], axes[1], 1);
    } else if (width == 2) {
        copy_plane(from, to, axes[0], axes[1], 2);
    } else if (width == 4) {
        copy_plane(from, to, axes[0], axes[1], 4);
    } else {
        copy_plane(from, to, axes[0], axes[1], 8);
    }
}

void qd_scatter(const void *from, void *to, const qd_axis *axes, size_t n_axes, size_t width) {
    qd_axis ordered[MAX_AXES + 2] = {{.count = 1, .from = 0, .to = UINT64_MAX},
                                     {.count = 1, .from = 0, .to = UINT64_MAX}};
    size_t n = qd_max(n_axes, 2);
    memcpy(ordered + n - n_axes, axes, n_axes * sizeof *axes);
    /* The innermost plane pairs the axis that is read fastest with the one that is written fastest. */
    for (size_t i = 0; i + 2 < n; i++) {
        qd_axis axis = ordered[i];
        if (axis.to >= ordered[n - 2].to) continue;
        ordered[i] = ordered[n - 2];
        ordered[n - 2] = axis;
    }
    copy_planes(from, to, ordered, n, width);
}

INLINE void swap_each(char *elements, uint64_t n_elements, size_t width) {
    for (uint64_t i = 0; i < n_elements; i++) {
        uint64_t value = 0;
        memcpy(&value, elements + i * width, width);
        value = __builtin_bswap64(value) >> (64 - 8 * width);
        memcpy(elements + i * width, &value, width);
    }
}

void qd_swap_bytes(void *elements, uint64_t n_elements, size_t width) {
    if (width == 2) swap_each(elements, n_elements, 2);
    if (width == 4) swap_each(elements, n_elements, 4);
    if (width == 8) swap_each(elements, n_elements, 8);
}
