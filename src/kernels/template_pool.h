/* Weighted sums of rows. */
#ifndef QD_TEMPLATE_POOL_H
#define QD_TEMPLATE_POOL_H

static void add_rows(const float *rows, const float *weights, size_t n_rows, size_t n_cols, float *sums) {
    size_t col = 0;
    for (; col + BLOCK <= n_cols; col += BLOCK) {
        floats block[BLOCK_VECTORS];
        memcpy(block, sums + col, sizeof block);
        for (size_t row = 0; row < n_rows; row++) {
            const uint8_t *values = (const uint8_t *)(rows + row * n_cols + col);
            floats weight = splat(weights ? weights[row] : 1);
            for (size_t i = 0; i < BLOCK_VECTORS; i++)
                block[i] += weight * load_values(values, QD_F32, i * LANES);
        }
        memcpy(sums + col, block, sizeof block);
    }
    for (size_t row = 0; col < n_cols && row < n_rows; row++) {
        float weight = weights ? weights[row] : 1;
        for (size_t i = col; i < n_cols; i++) sums[i] += weight * rows[row * n_cols + i];
    }
}

#endif
