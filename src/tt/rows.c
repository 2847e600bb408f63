#include "rows.h"

#include "arithmetic.h"
#include "kernels.h"

#include <string.h>

typedef struct {
    qd_tt_layout layout;
    const void *parts[QD_TT_N_ROLES];
} train;

uint64_t qd_tt_state_bytes(const qd_tt_layout *layout) {
    (void)layout;
    return sizeof(train);
}

static uint64_t room_floats(const qd_tt_shape *shape) {
    uint64_t n = 0;
    for (size_t k = 0; k < shape->n_cores; k++)
        n = qd_max(n, qd_max(qd_tt_product(shape->q, k), shape->r[k]) * shape->q[k] * shape->r[k + 1]);
    return n;
}

uint64_t qd_tt_scratch_bytes(const qd_tt_layout *layout) {
    return 3 * room_floats(&layout->shape) * sizeof(float);
}

qd_status qd_tt_prepare(const qd_tt_layout *layout, const void *const parts[], void *state) {
    train *t = state;
    *t = (train){*layout};
    for (qd_tt_role role = 0; role < QD_TT_N_ROLES; role++) {
        qd_tt_part part = qd_tt_part_of(layout, role);
        if (part.name) t->parts[role] = parts[part.index];
    }
    return QD_OK;
}

static uint64_t slot_of(const train *t, uint64_t row) {
    const uint8_t *order = t->parts[QD_TT_ORDER];
    if (!order) return row;
    uint64_t n_bits = qd_tt_order_bits(&t->layout.shape), slot = 0;
    for (uint64_t i = 0, at = row * n_bits; i < n_bits; i++, at++)
        slot |= (uint64_t)(order[at / 8] >> at % 8 & 1) << i;
    return slot;
}

void qd_tt_decode_rows(const void *state, qd_row_list rows, float *values, void *scratch) {
    const train *t = state;
    const qd_tt_shape *shape = &t->layout.shape;
    qd_dtype dtype = t->layout.core_dtype;
    uint64_t room = room_floats(shape), n_cols = t->layout.view.n_cols;
    for (size_t row = 0; row < rows.n_rows; row++) {
        float *left = scratch, *product = left + room, *slice = product + room;
        const float *scales = t->parts[QD_TT_SCALES];
        uint64_t slot = slot_of(t, qd_row_at(rows, row));
        left[0] = 1;
        for (size_t k = 0, m = 1; k < shape->n_cores; m *= shape->q[k++]) {
            uint64_t digit = slot / qd_tt_product(shape->p + k + 1, shape->n_cores - k - 1) % shape->p[k];
            uint64_t r = shape->r[k], n = shape->q[k] * shape->r[k + 1];
            const char *stored = (const char *)t->parts[k] + qd_dtype_bytes(dtype, digit * r * n);
            if (dtype != QD_I8) qd_kernels()->convert(stored, dtype, slice, QD_F32, r * n);
            for (size_t i = 0; dtype == QD_I8 && i < r * n; i++)
                slice[i] = (float)(int8_t)stored[i] * (k ? scales[i / n] : 1);
            if (scales && k) scales += r;
            memset(product, 0, m * n * sizeof *product);
            for (size_t i = 0; i < m; i++)
                for (size_t a = 0; a < r; a++)
                    for (size_t j = 0; j < n; j++) product[i * n + j] += left[i * r + a] * slice[a * n + j];
            float *swap = left;
            left = product;
            product = swap;
        }
        memcpy(values + row * n_cols, left, n_cols * sizeof *values);
    }
}
