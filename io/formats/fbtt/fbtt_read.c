/* Turning FBTT's modules into tensors of the scheme `tt`, whose parts stay where the keys lie. */
#include "fbtt_module.h"

#include "arithmetic.h"
#include "expr.h"
#include "reader.h"
#include "stored.h"
#include "tt.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* What becomes of one of the original tensors. */
typedef struct {
    const char *module_name; /* if it is a first core */
    const qd_fbtt_sizes *sizes;
    qd_fbtt_module *module;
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
    const qd_fbtt_module *module = own->module;
    QD_TRY(qd_fbtt_find_module(&j->names, own->module_name, own->sizes, own->module));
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
    const qd_fbtt_module *module = own->module;
    const qd_tt_layout *layout = &module->layout;
    const char *name = table_name(j, own, table);
    QD_NEED(name);
    qd_spec spec;
    qd_codec codec;
    qd_tensor *tensor;
    QD_TRY(qd_tt_spec(&(qd_tt_request){.layout = *layout}, &spec));
    QD_TRY(qd_codec_open(&codec, &spec, (qd_matrix){QD_F32, layout->view}));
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
        for (uint64_t table = 0; own->module && table < own->module->n_tables; table++)
            QD_TRY_IN(add_table(j, own, table), "FBTT module '%s'", own->module_name);
    }
    QD_TRY_IN(qd_names_check_unique(j->model), "with FBTT's modules as tables");
    QD_TRY(qd_mention_note(&j->optimized, j->model,
                           "left out, as a table has no place for it: the optimizer state of"));
    return qd_mention_note(&j->padded, j->model,
                           "any rows of padding are kept, since --fbtt gave no rows=N for");
}

qd_status qd_fbtt_join_keys(qd_model *model, const qd_fbtt_size_list *list) {
    joiner j = {model, model->tensors.items, model->tensors.count};
    qd_status status = qd_names_index(model, &j.names);
    memset(&model->tensors, 0, sizeof model->tensors);
    model->n_elements = 0;
    if (status == QD_OK) status = join(&j, list);
    free(j.originals);
    qd_names_free(&j.names);
    qd_arena_free(&j.arena);
    return status;
}

static qd_status apply_values(qd_model *model, const char *const *values, size_t n_values,
                              qd_fbtt_size_list *list) {
    for (size_t i = 0; i < n_values; i++) QD_TRY(qd_fbtt_parse_option(model, values[i], list));
    if (qd_format_named(model->format)->holds_checksums)
        return qd_fail_usage("%s: --fbtt does not apply to an archive; use it when the archive is made",
                             model->path);
    QD_TRY_IN(qd_fbtt_join_keys(model, list), "%s", model->path);
    model->source_format = QD_FBTT_FORMAT;
    return QD_OK;
}

qd_status qd_fbtt_import(qd_model *model, const char *const *values, size_t n_values) {
    qd_fbtt_size_list list = {0};
    qd_status status = n_values ? apply_values(model, values, n_values, &list) : QD_OK;
    free(list.items);
    QD_TRY(status);
    qd_mention left = {0};
    for (size_t i = 0; i < model->tensors.count && !qd_format_named(model->format)->holds_checksums; i++)
        if (qd_fbtt_module_length(model->tensors.items[i].name, qd_fbtt_core_keys[0]) != SIZE_MAX)
            qd_mention_add(&left, model->tensors.items[i].name);
    return qd_mention_note(
        &left, model,
        "FBTT's cores are read as plain tensors; for their tables, add --fbtt rows=N:q=AxBxC "
        "or give the folder that has " QD_FBTT_ARGUMENTS_FILE);
}
