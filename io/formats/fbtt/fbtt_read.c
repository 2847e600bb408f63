/* Turning FBTT's modules into tensors of the scheme `tt`, whose parts stay where the keys lie. */
#include "fbtt.h"

#include "arithmetic.h"
#include "expr.h"
#include "names.h"
#include "reader.h"
#include "stored.h"
#include "tt.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* One module's keys among a model's tensors. Those that it lacks are NULL. */
typedef struct {
    const qd_tensor *parts[QD_TT_N_ROLES];
    const qd_tensor *strides, *frequencies;
    const qd_tensor *optimizer_states[QD_TT_MAX_CORES + 1]; /* the last is the cache's */
    uint64_t n_tables;
    qd_tt_layout layout;
} module_keys;

enum { MAX_TABLES = 1 << 12 };

#define INCOMPLETE "the state dict is incomplete or not FBTT's"
#define CHECK_SIZES "give the sizes that the module was made with"

static const qd_tensor *find_key(const qd_names *names, const char *module, const char *key) {
    char name[QD_MAX_NAME_BYTES + 64];
    snprintf(name, sizeof name, "%s%s%s", module, *module ? "." : "", key);
    return qd_names_find(names, name);
}

static void find_keys(const qd_names *names, const char *name, module_keys *module) {
    *module = (module_keys){.strides = find_key(names, name, "L"),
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

static qd_status check_cores(module_keys *module) {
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
static qd_status derive_shape(module_keys *module, const qd_tt_shape *given) {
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
    qd_extent full = {.n_rows = qd_tt_product(shape->p, shape->n_cores),
                      .n_cols = qd_tt_product(shape->q, shape->n_cores)};
    bool is_too_large = full.n_rows > QD_TT_MAX_ROWS || full.n_cols > QD_TT_MAX_COLS;
    for (size_t k = 1; k < shape->n_cores; k++) is_too_large |= shape->r[k] > QD_TT_MAX_RANK;
    if (is_too_large)
        return qd_fail("it passes the limits of 2^40 rows, 2^20 columns and rank %d; " CHECK_SIZES,
                       QD_TT_MAX_RANK);
    if (n_rows > full.n_rows)
        return qd_fail("its cores give only %" PRIu64 " rows, not %" PRIu64 "; " CHECK_SIZES, full.n_rows,
                       n_rows);
    layout->view = (qd_extent){.n_rows = n_rows ? n_rows : full.n_rows, .n_cols = full.n_cols};
    return QD_OK;
}

static bool is_vector(const qd_tensor *tensor, qd_dtype dtype) {
    return tensor && tensor->dtype == dtype && tensor->n_dims == 1;
}

static qd_status check_cache(module_keys *module) {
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

/* Finds the keys of a module, and checks them against each other and the sizes. */
static qd_status find_module(const qd_names *names, const char *name, const qd_fbtt_sizes *sizes,
                             module_keys *module) {
    find_keys(names, name, module);
    QD_TRY(check_cores(module));
    QD_TRY(derive_shape(module, &sizes->shape));
    QD_TRY(derive_view(&module->layout, sizes->n_rows));
    return check_cache(module);
}

/* What becomes of one of the original tensors. */
typedef struct {
    const char *module_name; /* if it is a first core */
    const qd_fbtt_sizes *sizes;
    module_keys *module;
    bool is_taken;
    size_t heir; /* the new tensor that holds its data, plus one */
} fate;

typedef struct {
    qd_model *model;
    qd_tensor *originals;
    size_t n_originals;
    fate *fates;
    qd_names names;
    qd_mention optimized, padded;
    qd_arena arena;
} joiner;

static qd_status name_modules(joiner *j) {
    for (size_t i = 0; i < j->n_originals; i++) {
        size_t length = qd_fbtt_module_length(j->originals[i].name, qd_fbtt_core_keys[0]);
        if (length != SIZE_MAX)
            QD_NEED(j->fates[i].module_name = qd_arena_copy(&j->arena, j->originals[i].name, length));
    }
    return QD_OK;
}

static qd_status assign_sizes(joiner *j, const qd_fbtt_sizes *sizes) {
    const char *key = qd_fbtt_key(&j->arena, sizes->module, qd_fbtt_core_keys[0]);
    QD_NEED(key);
    const qd_tensor *named = qd_names_find(&j->names, key);
    bool has_matched = named;
    if (named && !j->fates[named - j->originals].sizes) j->fates[named - j->originals].sizes = sizes;
    for (fate *f = j->fates; sizes->is_glob && f < j->fates + j->n_originals; f++) {
        if (!f->module_name || fnmatch(sizes->module, f->module_name, 0) != 0) continue;
        has_matched = true;
        if (!f->sizes) f->sizes = sizes;
    }
    if (has_matched) return QD_OK;
    if (!sizes->is_glob)
        return qd_fail("the arguments name the module '%s', but there is no tensor '%s'; correct the name in "
                       "the .json file",
                       sizes->module, key);
    return qd_fail_usage("--fbtt '%s' matches no module; a module's name is what stands before .tt_cores.0 "
                         "in the list of `qdist inspect`",
                         sizes->module);
}

/* Returns whether it held anything. */
static bool take(joiner *j, const qd_tensor *key) {
    if (key) j->fates[key - j->originals].is_taken = true;
    return key && qd_tensor_elements(key) > 0;
}

static qd_status take_module(joiner *j, fate *own) {
    QD_NEW(&j->arena, own->module, 1);
    const module_keys *module = own->module;
    QD_TRY(find_module(&j->names, own->module_name, own->sizes, own->module));
    for (size_t i = 0; i < QD_COUNT(module->parts); i++) take(j, module->parts[i]);
    take(j, module->strides);
    take(j, module->frequencies);
    bool has_optimizer = false;
    for (size_t i = 0; i < QD_COUNT(module->optimizer_states); i++)
        has_optimizer |= take(j, module->optimizer_states[i]);
    const char *shown = *own->module_name ? own->module_name : "the module";
    if (has_optimizer) qd_mention_add(&j->optimized, shown);
    if (own->sizes->n_rows == 0) qd_mention_add(&j->padded, shown);
    return QD_OK;
}

static const char *table_name(joiner *j, const fate *own, uint64_t table) {
    bool is_alone = own->module->n_tables == 1;
    if (is_alone && own->sizes->tensor) return own->sizes->tensor;
    const char *key = is_alone ? "weight" : qd_arena_format(&j->arena, "%" PRIu64 ".weight", table);
    return key ? qd_fbtt_key(&j->arena, own->module_name, key) : NULL;
}

static qd_status add_table(joiner *j, const fate *own, uint64_t table) {
    const module_keys *module = own->module;
    const qd_tt_layout *layout = &module->layout;
    const char *name = table_name(j, own, table);
    QD_NEED(name);
    qd_spec spec;
    qd_codec codec;
    qd_tensor *tensor;
    QD_TRY(qd_tt_spec(&(qd_tt_request){.layout = *layout}, &spec));
    QD_TRY(qd_codec_open(&codec, &spec, (qd_matrix){.dtype = QD_F32, .view = layout->view}));
    QD_TRY(qd_model_add_tensor(j->model, name, QD_F32, (uint64_t[]){layout->view.n_rows, layout->view.n_cols},
                               2, &tensor));
    QD_TRY(qd_tensor_set_codec(tensor, &codec, &j->model->arena));
    tensor->shard = module->parts[QD_TT_CORE]->shard;
    for (qd_tt_role role = 0; role < QD_TT_N_ROLES; role++) {
        qd_tt_part part = qd_tt_part_of(layout, role);
        if (!part.name) continue;
        tensor->parts[part.index] = module->parts[role]->parts[0];
        qd_array *core = &tensor->parts[part.index];
        if (module->n_tables > 1) QD_TRY(qd_expr_slice(&j->model->arena, core, 0, table, 1, core));
    }
    return QD_OK;
}

/* Of tied names whose owner was taken, the first becomes the owner. */
static qd_status keep_tensor(joiner *j, size_t index) {
    qd_tensor tensor = j->originals[index];
    fate *owner = &j->fates[tensor.tied_to == QD_UNTIED ? index : tensor.tied_to];
    tensor.tied_to = owner->heir ? owner->heir - 1 : QD_UNTIED;
    QD_APPEND(j->model->tensors, tensor);
    if (owner->heir) return QD_OK;
    owner->heir = j->model->tensors.count;
    j->model->n_elements += qd_tensor_elements(&tensor);
    return QD_OK;
}

static qd_status join(joiner *j, const qd_fbtt_size_list *list) {
    QD_NEW(&j->arena, j->fates, j->n_originals);
    QD_TRY(name_modules(j));
    for (size_t i = 0; i < list->count; i++) QD_TRY(assign_sizes(j, &list->items[i]));
    for (fate *f = j->fates; f < j->fates + j->n_originals; f++)
        if (f->sizes) QD_TRY_IN(take_module(j, f), "FBTT module '%s'", f->module_name);
    for (size_t i = 0; i < j->n_originals; i++) {
        const fate *own = &j->fates[i];
        if (!own->is_taken) QD_TRY(keep_tensor(j, i));
        for (uint64_t table = 0; own->sizes && table < own->module->n_tables; table++)
            QD_TRY_IN(add_table(j, own, table), "FBTT module '%s'", own->module_name);
    }
    QD_TRY_IN(qd_names_check_unique(j->model), "with FBTT's modules as tables");
    QD_TRY(qd_mention_note(&j->optimized, j->model,
                           "left out, as a table has no place for it: the optimizer state of"));
    return qd_mention_note(&j->padded, j->model,
                           "any rows of padding are kept, since --fbtt gave no rows=N for");
}

qd_status qd_fbtt_join_keys(qd_model *model, const qd_fbtt_size_list *list) {
    joiner j = {.model = model, .originals = model->tensors.items, .n_originals = model->tensors.count};
    qd_status status = qd_names_index(model, &j.names);
    memset(&model->tensors, 0, sizeof model->tensors);
    model->n_elements = 0;
    if (status == QD_OK) status = join(&j, list);
    free(j.originals);
    qd_names_free(&j.names);
    qd_arena_free(&j.arena);
    return status;
}
