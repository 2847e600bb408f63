/* Rectangles of a matrix, and regular ways of cutting it into them. */
#ifndef QD_GRID_H
#define QD_GRID_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint64_t n_rows, n_cols;
} qd_extent;

typedef struct {
    uint64_t row, col, n_rows, n_cols;
} qd_region;

/* Rows in any order, or, without `ids`, consecutive ones from `first`. */
typedef struct {
    const uint64_t *ids;
    uint64_t first, n_rows;
} qd_row_list;

static inline uint64_t qd_row_at(qd_row_list rows, uint64_t index) {
    return rows.ids ? rows.ids[index] : rows.first + index;
}

static inline uint64_t qd_area(qd_region region) {
    return region.n_rows * region.n_cols;
}

static inline qd_region qd_whole(qd_extent extent) {
    return (qd_region){.row = 0, .col = 0, .n_rows = extent.n_rows, .n_cols = extent.n_cols};
}

/* How many steps cover `region`. Those on its lower and right edges may be partial. */
uint64_t qd_grid_count(qd_region region, qd_extent step);

/* The steps are numbered in row-major order. */
qd_region qd_grid_at(qd_region region, qd_extent step, uint64_t index);

/* The largest step of whole cells within `max_elements`, or else one cell: a run of rows where a row of
 * cells fits, otherwise a part of one row of cells. */
qd_extent qd_grid_step(qd_extent whole, qd_extent cell, uint64_t max_elements);

/* The longest block of an array that starts at element `first`, in C order, and holds at most `n_wanted`
 * consecutive elements. Returns how many it holds. */
uint64_t qd_leading_block(const uint64_t *shape, size_t n_dims, uint64_t first, uint64_t n_wanted,
                          uint64_t *start, uint64_t *count);

/* Whether every multiple of `step` inside `whole` is a boundary between cells. */
bool qd_falls_on_cells(qd_extent step, qd_extent cell, qd_extent whole);

#endif
