#include "grid.h"

#include "arithmetic.h"

uint64_t qd_grid_count(qd_region region, qd_extent step) {
    if (qd_area(region) == 0) return 0;
    return qd_ceil_div(region.n_rows, step.n_rows) * qd_ceil_div(region.n_cols, step.n_cols);
}

qd_region qd_grid_at(qd_region region, qd_extent step, uint64_t index) {
    uint64_t n_across = qd_ceil_div(region.n_cols, step.n_cols);
    uint64_t row = index / n_across * step.n_rows, col = index % n_across * step.n_cols;
    return (qd_region){.row = region.row + row,
                       .col = region.col + col,
                       .n_rows = qd_min(step.n_rows, region.n_rows - row),
                       .n_cols = qd_min(step.n_cols, region.n_cols - col)};
}

qd_extent qd_grid_step(qd_extent whole, qd_extent cell, uint64_t max_elements) {
    if (whole.n_rows == 0 || whole.n_cols == 0) return (qd_extent){1, 1};
    uint64_t cell_rows = qd_min(cell.n_rows, whole.n_rows);
    uint64_t n_bands = max_elements / whole.n_cols / cell_rows;
    if (n_bands > 0) return (qd_extent){qd_min(n_bands * cell_rows, whole.n_rows), whole.n_cols};
    uint64_t n_cells = qd_max(1, max_elements / cell_rows / cell.n_cols);
    return (qd_extent){cell_rows, qd_min(n_cells * cell.n_cols, whole.n_cols)};
}

bool qd_falls_on_cells(qd_extent step, qd_extent cell, qd_extent whole) {
    if (whole.n_rows == 0 || whole.n_cols == 0) return true;
    return (step.n_rows >= whole.n_rows || step.n_rows % cell.n_rows == 0) &&
           (step.n_cols >= whole.n_cols || step.n_cols % cell.n_cols == 0);
}

uint64_t qd_leading_block(const uint64_t *shape, size_t n_dims, uint64_t first, uint64_t n_wanted,
                          uint64_t *start, uint64_t *count) {
    uint64_t n_held = 1;
    bool is_whole_so_far = true;
    for (size_t axis = n_dims; axis-- > 0;) {
        start[axis] = first % qd_max(shape[axis], 1);
        first /= qd_max(shape[axis], 1);
        count[axis] = is_whole_so_far ? qd_max(1, qd_min(shape[axis] - start[axis], n_wanted / n_held)) : 1;
        is_whole_so_far &= count[axis] == shape[axis];
        n_held *= count[axis];
    }
    return n_held;
}
