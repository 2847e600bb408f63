#include "rank_objects.h"

#include "file.h"
#include "torch.h"

#include <inttypes.h>
#include <stdio.h>

enum { MAX_DEPTH = 16, MAX_ENTRIES = QD_MAX_TENSORS };

qd_status qd_rank_pickle(qd_model *model, const qd_rank_file *file, qd_arena *arena, qd_py **root) {
    const char *tree = qd_arena_format(arena, "%s" QD_TORCH_TREE_ENDING, file->form);
    const char *plain = qd_arena_format(arena, "%s" QD_TORCH_PLAIN_ENDING, file->form);
    QD_NEED(tree && plain);
    const qd_side_file *form = qd_model_find_file(model, tree);
    if (!form) form = qd_model_find_file(model, plain);
    *root = NULL;
    if (!form) return QD_OK;
    qd_range range = {form->store, form->offset_bytes, form->size_bytes};
    if (form->bytes) QD_TRY(qd_add_memory_range(model, file->path, form->bytes, form->size_bytes, &range));
    qd_reader reader = {0};
    qd_status status = qd_pickle_parse(&reader, range, arena, root, NULL);
    qd_reader_close(&reader);
    return status;
}

static qd_status add_argument(qd_model_config *config, const char *key, const qd_py *value) {
    char text[32] = "";
    if (qd_py_is(value, QD_PY_BOOL)) snprintf(text, sizeof text, "%s", value->integer ? "true" : "false");
    if (qd_py_is(value, QD_PY_INT)) snprintf(text, sizeof text, "%" PRId64, value->integer);
    if (qd_py_is(value, QD_PY_FLOAT)) snprintf(text, sizeof text, "%g", value->real);
    return key && *text ? qd_config_add(config, key, text) : QD_OK;
}

qd_status qd_config_read_arguments(qd_model_config *config, const qd_py *root) {
    config->label = "the saved `args`";
    const qd_py *arguments = qd_py_state(qd_py_get(root, "args"));
    for (size_t i = 0; i < qd_py_entries(arguments); i++)
        QD_TRY(add_argument(config, qd_py_string(qd_py_key(arguments, i)), qd_py_value(arguments, i)));
    return add_argument(config, "checkpoint_version", qd_py_get(root, "checkpoint_version"));
}

typedef struct {
    qd_entry_visitor visit;
    void *context;
    qd_text name;
    size_t n_entries;
} entry_walk;

static bool has_named_entries(const qd_py *value) {
    for (size_t i = 0; i < qd_py_entries(value); i++)
        if (!qd_py_string(qd_py_key(value, i))) return false;
    return qd_py_entries(value) > 0;
}

static qd_status walk_entries(entry_walk *walk, qd_py *dict, size_t depth) {
    size_t length = walk->name.length;
    for (size_t i = 0; i < qd_py_entries(dict); i++) {
        const char *key = qd_py_string(qd_py_key(dict, i));
        qd_py *value = qd_py_value(dict, i);
        if (!key) continue;
        if (++walk->n_entries > MAX_ENTRIES) return qd_fail("it passes the limit of %d entries", MAX_ENTRIES);
        walk->name.length = length;
        qd_text_format(&walk->name, "%s%s", depth ? "." : "", key);
        QD_TRY(qd_text_status(&walk->name));
        bool descends = depth < MAX_DEPTH && walk->name.length < QD_MAX_NAME_BYTES &&
                        !qd_ends_with(key, "_extra_state") && has_named_entries(value);
        QD_TRY(descends ? walk_entries(walk, value, depth + 1)
                        : walk->visit(walk->context, walk->name.data, value));
    }
    return QD_OK;
}

qd_status qd_each_state_entry(qd_py *root, qd_entry_visitor visit, void *context) {
    entry_walk walk = {visit, context};
    qd_status status = walk_entries(&walk, root, 0);
    qd_text_free(&walk.name);
    return status;
}
