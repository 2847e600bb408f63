#include "fbtt_module.h"

#include "arithmetic.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { MAX_TABLES = 1 << 12 };

#define INCOMPLETE "the state dict is incomplete or not FBTT's"
#define CHECK_SIZES "give the sizes that the module was made with"

static const qd_tensor *find_key(const qd_names *names, const char *module, const char *key) {
    char name[QD_MAX_NAME_BYTES + 64];
    snprintf(name, sizeof name, "%s%s%s", module, *module ? "." : "", key);
    return qd_names_find(names, name);
}

static void find_keys(const qd_names *names, const char *name, qd_fbtt_module *module) {
    *module = (qd_fbtt_module){.strides = find_key(names, name, "L"),
                               .frequencies = find_key(names, name, "cache_freq")};
    for (size_t k = 0; k < QD_TT_MAX_CORES; k++) {
        module->parts[QD_TT_CORE + k] = find_key(names, name, qd_fbtt_core_keys[k]);
        module->optimizer_states[k] = find_key(names, name, qd_fbtt_optimizer_keys[k]);
        if (module->parts[QD_TT_CORE + k]) module->layout.shape.n_cores = k + 1;
    }
    module->optimizer_states[QD_TT_MAX_CORES] = find_key(names, name, "cache_optimizer_state");
    module->parts[QD_TT_PATCH_ROWS] = find_key(names, name, "hashtbl");
    module->parts[QD_TT_PATCH_LINES] = find_key(names, name, "cache_state");
    module->parts[QD_TT_PATCH_VALUES] = find_key(names, name, "cache_weight");
}

static qd_status refuse_dtype(const qd_tensor *tensor) {
    return qd_fail("tensor '%s': it is %s, where FBTT has F32; first convert the checkpoint with "
                   "--rule '%s=f32'",
                   tensor->name, qd_dtype_name(tensor->dtype),
                   qd_ends_with(tensor->name, "cache_weight") ? "*cache_weight" : "*tt_cores.*");
}

static qd_status check_cores(qd_fbtt_module *module) {
    size_t n_cores = module->layout.shape.n_cores;
    const qd_tensor *const *cores = module->parts + QD_TT_CORE;
    uint64_t n_expected = qd_max(n_cores, QD_TT_MIN_CORES);
    if (module->strides) n_expected = qd_max(n_expected, qd_tensor_elements(module->strides));
    if (n_expected > QD_TT_MAX_CORES) return qd_fail("its L is for more than 4 cores; " INCOMPLETE);
    for (size_t k = 0; k < n_expected; k++) {
        if (!cores[k]) return qd_fail("it has no %s; " INCOMPLETE, qd_fbtt_core_keys[k]);
        if (cores[k]->n_dims != 3 || qd_tensor_elements(cores[k]) == 0 ||
            cores[k]->shape[0] != cores[0]->shape[0])
            return qd_fail("tensor '%s': its shape is not [tables, p, r*q*r]; " INCOMPLETE, cores[k]->name);
        bool is_half = cores[k]->dtype == QD_F16 && cores[0]->dtype == QD_F16;
        if (cores[k]->dtype != QD_F32 && !is_half) return refuse_dtype(cores[k]);
        if (cores[k]->dtype != cores[0]->dtype) return refuse_dtype(cores[0]);
    }
    module->layout.core_dtype = cores[0]->dtype;
    module->n_tables = cores[0]->shape[0];
    if (module->n_tables <= MAX_TABLES) return QD_OK;
    return qd_fail("it passes the limit of %d tables; split it into several modules", MAX_TABLES);
}

/* Each rank follows from the one before it, and the last must come out as 1. */
static qd_status derive_shape(qd_fbtt_module *module, const qd_tt_shape *given) {
    qd_tt_shape *shape = &module->layout.shape;
    size_t n_cores = shape->n_cores;
    qd_tt_list_text q = qd_tt_list(given->q, given->n_cores);
    if (given->n_cores != n_cores)
        return qd_fail("it has %zu cores, but q=%s has %zu factors; " CHECK_SIZES, n_cores, q.text,
                       given->n_cores);
    uint64_t widths[QD_TT_MAX_CORES];
    bool fits = true;
    for (size_t k = 0; k <= QD_TT_MAX_CORES; k++) shape->r[k] = 1;
    for (size_t k = 0; k < n_cores; k++) {
        shape->p[k] = module->parts[QD_TT_CORE + k]->shape[1];
        widths[k] = module->parts[QD_TT_CORE + k]->shape[2];
        shape->q[k] = given->q[k];
        uint64_t known = qd_tt_product((uint64_t[]){shape->r[k], shape->q[k]}, 2);
        fits &= widths[k] % known == 0;
        if (fits) shape->r[k + 1] = widths[k] / known;
    }
    if (!fits || shape->r[n_cores] != 1)
        return qd_fail("q=%s does not fit its cores, whose last axes are %s; " CHECK_SIZES, q.text,
                       qd_tt_list(widths, n_cores).text);
    if (given->r[1] && memcmp(given->r + 1, shape->r + 1, (n_cores - 1) * sizeof *shape->r) != 0)
        return qd_fail("with q=%s its cores have rank=%s, not %s; " CHECK_SIZES, q.text,
                       qd_tt_list(shape->r + 1, n_cores - 1).text,
                       qd_tt_list(given->r + 1, n_cores - 1).text);
    if (given->p[0] && memcmp(given->p, shape->p, n_cores * sizeof *shape->p) != 0)
        return qd_fail("its cores have p=%s, not %s; " CHECK_SIZES, qd_tt_list(shape->p, n_cores).text,
                       qd_tt_list(given->p, n_cores).text);
    return QD_OK;
}

static qd_status derive_view(qd_tt_layout *layout, uint64_t n_rows) {
    const qd_tt_shape *shape = &layout->shape;
    qd_extent full = {qd_tt_product(shape->p, shape->n_cores), qd_tt_product(shape->q, shape->n_cores)};
    bool is_too_large = full.n_rows > QD_TT_MAX_ROWS || full.n_cols > QD_TT_MAX_COLS;
    for (size_t k = 1; k < shape->n_cores; k++) is_too_large |= shape->r[k] > QD_TT_MAX_RANK;
    if (is_too_large)
        return qd_fail("it passes the limits of 2^40 rows, 2^20 columns and rank %d; " CHECK_SIZES,
                       QD_TT_MAX_RANK);
    if (n_rows > full.n_rows)
        return qd_fail("its cores give only %" PRIu64 " rows, not %" PRIu64 "; " CHECK_SIZES, full.n_rows,
                       n_rows);
    layout->view = (qd_extent){n_rows ? n_rows : full.n_rows, full.n_cols};
    return QD_OK;
}

static bool is_vector(const qd_tensor *tensor, qd_dtype dtype) {
    return tensor && tensor->dtype == dtype && tensor->n_dims == 1;
}

static qd_status check_cache(qd_fbtt_module *module) {
    const qd_tensor *rows = module->parts[QD_TT_PATCH_ROWS], *lines = module->parts[QD_TT_PATCH_LINES],
                    *values = module->parts[QD_TT_PATCH_VALUES];
    qd_tt_layout *layout = &module->layout;
    if (!values && lines && qd_tensor_elements(lines) > 0)
        return qd_fail("it has a cache_state but no cache_weight; " INCOMPLETE);
    if (!values || qd_tensor_elements(values) == 0) return QD_OK;
    if (!is_vector(rows, QD_I64) || !is_vector(lines, QD_I32) || rows->shape[0] != lines->shape[0] ||
        rows->shape[0] == 0 || module->n_tables != 1)
        return qd_fail("its cache_weight needs one table, and an I64 hashtbl and an I32 cache_state of one "
                       "length; " INCOMPLETE);
    if (values->n_dims != 2 || values->shape[1] != layout->view.n_cols)
        return qd_fail("the rows of its cache_weight are not %" PRIu64 " long, as q makes them; " CHECK_SIZES,
                       layout->view.n_cols);
    if (layout->core_dtype != QD_F32) return refuse_dtype(module->parts[QD_TT_CORE]);
    if (values->dtype != QD_F32) return refuse_dtype(values);
    if (qd_max(rows->shape[0], values->shape[0]) > INT32_MAX)
        return qd_fail("its cache passes the limit of 2^31 - 1 slots; save it with a smaller hashtbl_size");
    layout->n_patch_slots = rows->shape[0];
    layout->n_patch_lines = values->shape[0];
    return QD_OK;
}

qd_status qd_fbtt_find_module(const qd_names *names, const char *name, const qd_fbtt_sizes *sizes,
                              qd_fbtt_module *module) {
    find_keys(names, name, module);
    QD_TRY(check_cores(module));
    QD_TRY(derive_shape(module, &sizes->shape));
    QD_TRY(derive_view(&module->layout, sizes->n_rows));
    return check_cache(module);
}
