/* Matrix products. Lanes lie along the result's rows, so the vectors' width changes no sum's order. */
#include "arithmetic.h"

/* A tile's sums stay in registers. A large B is taken a band of rows at a time, each from left to right,
 * because caches and their prefetchers do badly down a column. */
enum { TILE_ROWS = 4, TILE_VECTORS = LANES == 1 ? 32 : 8, BAND_TERMS = 16, LARGE_B_BYTES = 1 << 17 };

typedef struct {
    size_t row, col, first_term, end_term;
} tile_place;

INLINE size_t factor_bytes(qd_dtype dtype) {
    return dtype == QD_I8 ? 1 : qd_float_size(dtype);
}

INLINE floats load_factors(const uint8_t *b, qd_dtype dtype, size_t index) {
    return dtype == QD_I8 ? from_integers(load_int8(b, index)) : load_values(b, dtype, index);
}

/* `b` points at the tile's first factor. */
INLINE void add_terms(qd_dtype dtype, size_t n_rows, size_t n_vectors, const qd_product *product,
                      tile_place at, const uint8_t *b, floats sums[]) {
    size_t b_stride = product->n_cols * factor_bytes(dtype), a_stride = product->a_stride;
    size_t width_bytes = n_vectors * LANES * factor_bytes(dtype);
    const void *const *a = product->a_rows + at.row;
    for (size_t i = at.first_term * a_stride; i < at.end_term * a_stride; i += a_stride, b += b_stride) {
        if (n_vectors > 1) __builtin_prefetch(b + 2 * width_bytes);
        for (size_t row = 0; row < n_rows; row++) {
            floats factor = splat(qd_load_float(a[row], QD_F32, i));
            for (size_t v = 0; v < n_vectors; v++)
                sums[row * n_vectors + v] += factor * load_factors(b, dtype, v * LANES);
        }
    }
}

/* The order of the operands lets a NaN through. */
INLINE floats saturate_sums(floats sums) {
    return lesser(splat(FLT_MAX), greater(splat(-FLT_MAX), sums));
}

INLINE void multiply_tile(qd_dtype dtype, size_t n_rows, size_t n_vectors, const qd_product *product,
                          tile_place at) {
    floats sums[TILE_VECTORS];
    uint8_t *c[TILE_ROWS];
    for (size_t row = 0; row < n_rows; row++) c[row] = (uint8_t *)product->c_rows[at.row + row];
    for (size_t i = 0; i < n_rows * n_vectors; i++)
        sums[i] =
            at.first_term ? load_values(c[i / n_vectors], QD_F32, at.col + i % n_vectors * LANES) : splat(0);
    const uint8_t *b = product->b;
    add_terms(dtype, n_rows, n_vectors, product, at,
              b + (at.first_term * product->n_cols + at.col) * factor_bytes(dtype), sums);
    bool is_last = at.end_term == product->n_terms;
    for (size_t i = 0; i < n_rows * n_vectors; i++) {
        floats values = is_last ? saturate_sums(sums[i]) : sums[i];
        memcpy(c[i / n_vectors] + (at.col + i % n_vectors * LANES) * sizeof(float), &values, sizeof values);
    }
}

/* Rows shorter than a vector. Loads run on into B's next rows, and the lanes that they fill are dropped. */
INLINE void multiply_narrow(qd_dtype dtype, size_t n_rows, const qd_product *product, size_t first_row) {
    size_t n_cols = product->n_cols, n_terms = product->n_terms, row_bytes = n_cols * factor_bytes(dtype);
    size_t n_last = qd_min(n_terms, (LANES - 1) / n_cols), n_safe = n_terms - n_last;
    const uint8_t *b = product->b;
    floats sums[TILE_ROWS];
    spare_block last;
    pad_with_zeros(&last, b + n_safe * row_bytes, n_last * row_bytes);
    for (size_t row = 0; row < n_rows; row++) sums[row] = splat(0);
    add_terms(dtype, n_rows, 1, product,
              (tile_place){.row = first_row, .col = 0, .first_term = 0, .end_term = n_safe}, b, sums);
    add_terms(dtype, n_rows, 1, product,
              (tile_place){.row = first_row, .col = 0, .first_term = n_safe, .end_term = n_terms}, last.bytes,
              sums);
    for (size_t row = 0; row < n_rows; row++) {
        floats values = saturate_sums(sums[row]);
        memcpy(product->c_rows[first_row + row], &values, n_cols * sizeof(float));
    }
}

/* Covers the whole vectors of some rows, with tiles as wide as fit. */
INLINE void multiply_strip(qd_dtype dtype, size_t n_rows, const qd_product *product, tile_place at) {
    size_t n_cols = product->n_cols, widest = TILE_VECTORS / n_rows;
    for (; at.col + widest * LANES <= n_cols; at.col += widest * LANES)
        multiply_tile(dtype, n_rows, widest, product, at);
    for (; widest > 4 && at.col + 4 * LANES <= n_cols; at.col += 4 * LANES)
        multiply_tile(dtype, n_rows, 4, product, at);
    for (; widest > 2 && at.col + 2 * LANES <= n_cols; at.col += 2 * LANES)
        multiply_tile(dtype, n_rows, 2, product, at);
    for (; at.col + LANES <= n_cols; at.col += LANES) multiply_tile(dtype, n_rows, 1, product, at);
}

/* A ragged end is covered by a vector that overlaps its neighbour, and gives the same values there. */
INLINE void multiply_ends(qd_dtype dtype, size_t n_rows, const qd_product *product, size_t row) {
    if (product->n_cols < LANES)
        multiply_narrow(dtype, n_rows, product, row);
    else
        multiply_tile(
            dtype, n_rows, 1, product,
            (tile_place){
                .row = row, .col = product->n_cols - LANES, .first_term = 0, .end_term = product->n_terms});
}

INLINE void multiply_as(qd_dtype dtype, qd_product product) {
    size_t n_rows = product.n_rows, n_terms = product.n_terms, row = 0;
    size_t band = n_terms * product.n_cols * factor_bytes(dtype) > LARGE_B_BYTES ? BAND_TERMS : n_terms;
    for (size_t term = 0; term < n_terms; term += band) {
        tile_place at = {.row = 0, .col = 0, .first_term = term, .end_term = qd_min(term + band, n_terms)};
        for (; at.row + TILE_ROWS <= n_rows; at.row += TILE_ROWS)
            multiply_strip(dtype, TILE_ROWS, &product, at);
        if (at.row + 2 <= n_rows) {
            multiply_strip(dtype, 2, &product, at);
            at.row += 2;
        }
        if (at.row < n_rows) multiply_strip(dtype, 1, &product, at);
    }
    if (product.n_cols % LANES == 0) return;
    for (; row + TILE_ROWS <= n_rows; row += TILE_ROWS) multiply_ends(dtype, TILE_ROWS, &product, row);
    for (; row < n_rows; row++) multiply_ends(dtype, 1, &product, row);
}

static void multiply(const qd_product *product) {
    if (product->b_dtype == QD_I8)
        multiply_as(QD_I8, *product);
    else if (product->b_dtype == QD_F16)
        multiply_as(QD_F16, *product);
    else
        multiply_as(QD_F32, *product);
}

static bool transpose_matrix(const void *from, size_t n_rows, size_t n_cols, float *to) {
    if (LANES == 1 || n_rows % LANES != 0 || n_cols % LANES != 0) return false;
    for (size_t row = 0; row < n_rows; row += LANES) {
        for (size_t col = 0; col < n_cols; col += LANES) {
            words square[LANES];
            for (size_t i = 0; i < LANES; i++)
                square[i] = bits_of(load_values(from, QD_F32, (row + i) * n_cols + col));
            transpose(square);
            for (size_t i = 0; i < LANES; i++)
                memcpy(to + (col + i) * n_rows + row, &square[i], sizeof(words));
        }
    }
    return true;
}
