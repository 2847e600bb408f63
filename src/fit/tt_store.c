/* The cores are first scaled to the same largest value. An int8 core then gets a scale for each index of
 * its left rank and one for each of its right rank, so that value = code * left * right. Those are
 * diagonal matrices between the cores, and each two neighbours are stored as their product. */
#include "tt_store.h"

#include "arena.h"
#include "values.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define MAX_F16 65504.0
enum { MAX_CODE = 127 };

static double largest_magnitude(const float *values, uint64_t n_values) {
    float largest = 0;
    for (uint64_t i = 0; i < n_values; i++)
        if (!(fabsf(values[i]) <= largest) && !isnan(largest)) largest = fabsf(values[i]);
    return largest;
}

/* Gives all cores the same largest value, which keeps F16 in range and suits further training. */
static qd_status balance(const qd_tt_layout *layout, float *const cores[]) {
    const qd_tt_shape *shape = &layout->shape;
    double largest[QD_TT_MAX_CORES], product = 1;
    for (size_t k = 0; k < shape->n_cores; k++)
        product *= largest[k] = largest_magnitude(cores[k], qd_tt_core_elements(shape, k));
    double common = pow(product, 1.0 / (double)shape->n_cores);
    if (!isfinite(common)) return qd_fail("its values are too large to decompose in F32");
    if (layout->core_dtype == QD_F16 && common > MAX_F16)
        return qd_fail("its values are too large for cores=f16");
    for (size_t k = 0; k < shape->n_cores; k++) {
        double factor = product > 0 ? common / largest[k] : 0;
        for (uint64_t i = 0, n = qd_tt_core_elements(shape, k); i < n; i++)
            cores[k][i] = (float)(cores[k][i] * factor);
    }
    return QD_OK;
}

/* A core as lines of n_right values, each of which has one left index. */
typedef struct {
    const float *values;
    uint64_t n_lines, n_left, q, n_right;
    double *left, *right; /* value = code * left * right */
} core_scales;

static uint64_t left_index(const core_scales *c, uint64_t line) {
    return line / c->q % c->n_left;
}

static void cover_with_right(core_scales *c) {
    for (uint64_t b = 0; b < c->n_right; b++) c->right[b] = 0;
    for (uint64_t line = 0; line < c->n_lines; line++) {
        double left = c->left[left_index(c, line)], inverse = left > 0 ? 1 / (left * MAX_CODE) : 0;
        for (uint64_t b = 0; b < c->n_right; b++)
            c->right[b] = fmax(c->right[b], fabs(c->values[line * c->n_right + b] * inverse));
    }
}

/* The left scales start as root mean squares, which outliers move less than maxima. */
static void find_scales(core_scales *c) {
    memset(c->left, 0, c->n_left * sizeof *c->left);
    for (uint64_t i = 0; i < c->n_lines * c->n_right; i++)
        c->left[left_index(c, i / c->n_right)] += (double)c->values[i] * c->values[i];
    for (uint64_t a = 0; a < c->n_left; a++) c->left[a] = sqrt(c->left[a]);
    cover_with_right(c);
    memset(c->left, 0, c->n_left * sizeof *c->left);
    for (uint64_t line = 0; line < c->n_lines; line++) {
        double *left = &c->left[left_index(c, line)];
        for (uint64_t b = 0; b < c->n_right; b++)
            if (c->right[b] > 0)
                *left = fmax(*left, fabs(c->values[line * c->n_right + b] / (c->right[b] * MAX_CODE)));
    }
    cover_with_right(c);
}

static void round_to_codes(const core_scales *c, int8_t *codes) {
    for (uint64_t line = 0, i = 0; line < c->n_lines; line++) {
        double left = c->left[left_index(c, line)];
        for (uint64_t b = 0; b < c->n_right; b++, i++)
            codes[i] = (int8_t)(left * c->right[b] > 0 ? lrint(c->values[i] / (left * c->right[b])) : 0);
    }
}

/* One core's right scales and the next one's left scales are stored as their products. The lone scales at the
 * train's ends join their core's others. */
static qd_status store_int8(const qd_tt_layout *layout, float *const cores[], void *const parts[]) {
    const qd_tt_shape *shape = &layout->shape;
    float *between = parts[qd_tt_part_of(layout, QD_TT_SCALES).index];
    double *room = calloc(2 * (size_t)QD_TT_MAX_RANK, sizeof *room);
    QD_NEED(room);
    for (size_t k = 0; k < shape->n_cores; k++) {
        core_scales c = {.values = cores[k],
                         .n_lines = shape->p[k] * shape->r[k] * shape->q[k],
                         .n_left = shape->r[k],
                         .q = shape->q[k],
                         .n_right = shape->r[k + 1],
                         .left = room,
                         .right = room + QD_TT_MAX_RANK};
        find_scales(&c);
        round_to_codes(&c, parts[k]);
        bool is_last = k + 1 == shape->n_cores;
        for (uint64_t a = 0; k > 0 && a < c.n_left; a++, between++)
            *between = (float)(*between * c.left[a] * (is_last ? c.right[0] : 1));
        for (uint64_t b = 0; !is_last && b < c.n_right; b++)
            between[b] = (float)(c.right[b] * (k == 0 ? c.left[0] : 1));
    }
    free(room);
    return QD_OK;
}

qd_status qd_tt_store_cores(const qd_tt_layout *layout, float *const cores[], void *const parts[]) {
    QD_TRY(balance(layout, cores));
    if (layout->core_dtype == QD_I8) return store_int8(layout, cores, parts);
    for (size_t k = 0; k < layout->shape.n_cores; k++)
        if (parts[k] != cores[k])
            qd_convert_values(cores[k], QD_F32, parts[k], layout->core_dtype,
                              qd_tt_core_elements(&layout->shape, k));
    return QD_OK;
}

void qd_tt_store_order(const qd_tt_layout *layout, const uint32_t *rows, void *const parts[]) {
    uint8_t *order = parts[qd_tt_part_of(layout, QD_TT_ORDER).index];
    uint64_t n_bits = qd_tt_order_bits(&layout->shape);
    for (uint64_t slot = 0; slot < layout->view.n_rows; slot++) {
        uint64_t at = rows[slot] * n_bits;
        for (uint64_t bits = slot << at % 8, byte = at / 8; bits; bits >>= 8) order[byte++] |= (uint8_t)bits;
    }
}
