/* Low-rank updates. Lanes lie along the result's rows, so the vectors' width changes no sum's order. */
#ifndef QD_TEMPLATE_UPDATE_H
#define QD_TEMPLATE_UPDATE_H

/* A tile's sums stay in registers, and each of the right factor's vectors serves all its rows. */
enum { UPDATE_VECTORS = LANES == 1 ? 8 : LANES == 16 ? 4 : 2 };

INLINE void update_tile(size_t n_rows, size_t n_vectors, qd_update u, size_t col) {
    floats sums[QD_UPDATE_ROWS][UPDATE_VECTORS];
    uint8_t *at = (uint8_t *)u.sums + col * sizeof(float);
    for (size_t row = 0; row < n_rows; row++)
        for (size_t v = 0; v < n_vectors; v++)
            sums[row][v] = load_values(at, QD_F32, row * u.sums_pitch + v * LANES);
#pragma GCC unroll 4
    for (size_t term = 0; term < u.n_terms; term++) {
        const uint8_t *right = (const uint8_t *)(u.right + term * u.right_pitch + col);
        for (size_t row = 0; row < n_rows; row++) {
            floats factor = splat(u.left[row * u.left_pitch + term]);
            for (size_t v = 0; v < n_vectors; v++)
                sums[row][v] += factor * load_values(right, QD_F32, v * LANES);
        }
    }
    for (size_t row = 0; row < n_rows; row++)
        for (size_t v = 0; v < n_vectors; v++) {
            floats sum = sums[row][v];
            memcpy(at + (row * u.sums_pitch + v * LANES) * sizeof(float), &sum, sizeof sum);
        }
}

INLINE void update_strip(size_t n_rows, qd_update u, size_t first_row) {
    u.left += first_row * u.left_pitch;
    u.sums = (uint8_t *)u.sums + first_row * u.sums_pitch * sizeof(float);
    size_t col = 0, width = (size_t)UPDATE_VECTORS * LANES;
    for (; col + width <= u.n_cols; col += width) update_tile(n_rows, UPDATE_VECTORS, u, col);
    for (; col + LANES <= u.n_cols; col += LANES) update_tile(n_rows, 1, u, col);
    for (; col < u.n_cols; col++) {
        for (size_t row = 0; row < n_rows; row++) {
            size_t index = row * u.sums_pitch + col;
            float sum = qd_load_float(u.sums, QD_F32, index);
            for (size_t term = 0; term < u.n_terms; term++)
                sum += u.left[row * u.left_pitch + term] * u.right[term * u.right_pitch + col];
            memcpy((uint8_t *)u.sums + index * sizeof sum, &sum, sizeof sum);
        }
    }
}

static void add_product(const qd_update *update) {
    size_t row = 0;
    for (; row + QD_UPDATE_ROWS <= update->n_rows; row += QD_UPDATE_ROWS)
        update_strip(QD_UPDATE_ROWS, *update, row);
    for (; row < update->n_rows; row++) update_strip(1, *update, row);
}

#endif
