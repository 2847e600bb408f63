#include "train.h"

#include "arithmetic.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

/* Padded columns cost a lookup time, and FBTT cannot hide them, so columns put up with more uneven factors.
 */
enum { MAX_ROW_SKEW = 2, MAX_COLUMN_SKEW = 8 };

uint64_t qd_tt_product(const uint64_t *factors, size_t n_factors) {
    uint64_t product = 1;
    for (size_t i = 0; i < n_factors; i++)
        if (!qd_multiply(product, factors[i], &product)) return UINT64_MAX;
    return product;
}

uint64_t qd_tt_core_elements(const qd_tt_shape *shape, size_t k) {
    return qd_tt_product((uint64_t[]){shape->p[k], shape->r[k], shape->q[k], shape->r[k + 1]}, 4);
}

unsigned qd_tt_order_bits(const qd_tt_shape *shape) {
    return 64 - (unsigned)__builtin_clzll((qd_tt_product(shape->p, shape->n_cores) - 1) | 1);
}

static qd_tt_part describe_part(const qd_tt_layout *layout, qd_tt_role role) {
    static const char *const core_names[] = {"core0", "core1", "core2", "core3"};
    const qd_tt_shape *shape = &layout->shape;
    size_t k = role - QD_TT_CORE;
    if (role < QD_TT_SCALES && k < shape->n_cores)
        return (qd_tt_part){.name = core_names[k],
                            .index = 0,
                            .dtype = layout->core_dtype,
                            .extent = {shape->p[k], shape->r[k] * shape->q[k] * shape->r[k + 1]}};
    if (role == QD_TT_SCALES && layout->core_dtype == QD_I8) {
        uint64_t n_scales = 0;
        for (k = 1; k < shape->n_cores; k++) n_scales += shape->r[k];
        return (qd_tt_part){.name = "scales", .index = 0, .dtype = QD_F32, .extent = {1, n_scales}};
    }
    if (role == QD_TT_ORDER && layout->is_reordered)
        return (qd_tt_part){.name = "order",
                            .index = 0,
                            .dtype = QD_U8,
                            .extent = {1, qd_ceil_div(layout->view.n_rows * qd_tt_order_bits(shape), 8)}};
    if (role < QD_TT_PATCH_ROWS || layout->n_patch_slots == 0) return (qd_tt_part){0};
    if (role == QD_TT_PATCH_ROWS)
        return (qd_tt_part){
            .name = "patch_rows", .index = 0, .dtype = QD_I64, .extent = {1, layout->n_patch_slots}};
    if (role == QD_TT_PATCH_LINES)
        return (qd_tt_part){
            .name = "patch_lines", .index = 0, .dtype = QD_I32, .extent = {1, layout->n_patch_slots}};
    return (qd_tt_part){.name = "patch_values",
                        .index = 0,
                        .dtype = QD_F32,
                        .extent = {layout->n_patch_lines, layout->view.n_cols}};
}

qd_tt_part qd_tt_part_of(const qd_tt_layout *layout, qd_tt_role role) {
    qd_tt_part part = describe_part(layout, role);
    for (qd_tt_role earlier = 0; earlier < role; earlier++)
        part.index += describe_part(layout, earlier).name != NULL;
    return part;
}

uint64_t qd_tt_stored_bytes(const qd_tt_layout *layout) {
    uint64_t n_bytes = 0;
    for (qd_tt_role role = 0; role < QD_TT_N_ROLES; role++) {
        qd_tt_part part = describe_part(layout, role);
        uint64_t sizes[] = {part.extent.n_rows, part.extent.n_cols, qd_dtype_bytes(part.dtype, 1)};
        if (!qd_add(n_bytes, qd_tt_product(sizes, 3), &n_bytes)) return UINT64_MAX;
    }
    return n_bytes;
}

static uint64_t root_below(uint64_t n, size_t degree) {
    return qd_max(1, (uint64_t)(pow((double)n, 1.0 / (double)degree) + 1e-6));
}

/* Tries the most even first. No factor is below `least` or above `most`. */
static bool factor_exactly(uint64_t n, size_t n_factors, uint64_t least, uint64_t most, uint64_t *factors) {
    if (n_factors == 1) {
        factors[0] = n;
        return least <= n && n <= most;
    }
    for (uint64_t first = qd_min(root_below(n, n_factors), most); first >= least && first > 0; first--) {
        factors[0] = first;
        if (n % first == 0 && factor_exactly(n / first, n_factors - 1, first, most, factors + 1)) return true;
    }
    return false;
}

void qd_tt_suggest_factors(uint64_t n, size_t n_factors, uint64_t max_skew, uint64_t *factors) {
    n = qd_max(n, 1);
    uint64_t root = root_below(n, n_factors);
    for (uint64_t least = root; least > 0 && least * max_skew >= root; least--) {
        factors[0] = least;
        if (n % least == 0 && factor_exactly(n / least, n_factors - 1, least, least * max_skew, factors + 1))
            return;
    }
    for (size_t i = 0; i < n_factors; i++) {
        factors[i] = i + 1 < n_factors ? root_below(n, n_factors - i) : n;
        n = qd_ceil_div(n, factors[i]);
    }
}

void qd_tt_suggest_shape(qd_tt_shape *shape, qd_extent view) {
    if (shape->p[0] == 0) qd_tt_suggest_factors(view.n_rows, shape->n_cores, MAX_ROW_SKEW, shape->p);
    if (shape->q[0] == 0) qd_tt_suggest_factors(view.n_cols, shape->n_cores, MAX_COLUMN_SKEW, shape->q);
}

qd_status qd_tt_check_factors(const qd_tt_shape *shape, qd_extent view) {
    size_t n_cores = shape->n_cores;
    qd_tt_shape usual = {.n_cores = n_cores};
    qd_tt_suggest_shape(&usual, view);
    const struct {
        const char *key, *things;
        const uint64_t *given, *usual;
        uint64_t n, limit;
    } axes[] = {{"p", "rows", shape->p, usual.p, view.n_rows, 2 * QD_TT_MAX_ROWS},
                {"q", "columns", shape->q, usual.q, view.n_cols, 2 * QD_TT_MAX_COLS}};
    for (size_t i = 0; i < QD_COUNT(axes); i++) {
        uint64_t product = qd_tt_product(axes[i].given, n_cores);
        if (product < axes[i].n || product > axes[i].limit)
            return qd_fail("%s=%s multiplies to %s than its %" PRIu64 " %s; %s=%s would do", axes[i].key,
                           qd_tt_list(axes[i].given, n_cores).text, product < axes[i].n ? "less" : "far more",
                           axes[i].n, axes[i].things, axes[i].key, qd_tt_list(axes[i].usual, n_cores).text);
    }
    return QD_OK;
}

bool qd_tt_limit_ranks(qd_tt_shape *shape) {
    uint64_t *r = shape->r, asked[QD_TT_MAX_CORES + 1];
    memcpy(asked, r, sizeof asked);
    for (size_t k = 1; k < shape->n_cores; k++)
        r[k] = qd_min(r[k], qd_tt_product((uint64_t[]){r[k - 1], shape->p[k - 1], shape->q[k - 1]}, 3));
    for (size_t k = shape->n_cores - 1; k > 0; k--)
        r[k] = qd_min(r[k], qd_tt_product((uint64_t[]){r[k + 1], shape->p[k], shape->q[k]}, 3));
    return memcmp(asked, r, sizeof asked) == 0;
}

qd_tt_list_text qd_tt_list(const uint64_t *values, size_t n_values) {
    qd_tt_list_text list = {""};
    for (size_t i = 0, length = 0; i < n_values; i++)
        length += (size_t)snprintf(list.text + length, sizeof list.text - length, "%s%" PRIu64, i ? "x" : "",
                                   values[i]);
    return list;
}
