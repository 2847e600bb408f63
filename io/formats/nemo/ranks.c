/* Rank files: the names of their folders, their tensors, and the objects in their pickles. */
#include "ranks.h"

#include "arithmetic.h"
#include "file.h"
#include "torch.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_RANK_DIGITS = 6, MAX_LAYOUT_BYTES = 1 << 20, MAX_DEPTH = 16, MAX_ENTRIES = QD_MAX_TENSORS };

const char *const qd_rank_file_names[] = {QD_NEMO_WEIGHTS, "model_optim_rng.pt", "model_rng.pt", NULL};

static bool skip(const char **text, const char *word) {
    if (!qd_starts_with(*text, word)) return false;
    *text += strlen(word);
    return true;
}

static bool read_rank(const char **text, const char *lead, uint64_t *rank) {
    const char *digits = *text;
    size_t n_digits = skip(&digits, lead) ? strspn(digits, "0123456789") : 0;
    if (n_digits == 0 || n_digits > MAX_RANK_DIGITS) return false;
    *rank = strtoull(digits, NULL, 10);
    *text = digits + n_digits;
    return true;
}

static bool parse(const char *path, qd_rank_file *file) {
    if (read_rank(&path, "mp_rank_", &file->tensor_rank)) {
        file->is_ambiguous =
            read_rank(&path, "_", &file->pipeline_rank) && !read_rank(&path, "_", &file->expert_rank);
    } else if (!read_rank(&path, "tp_rank_", &file->tensor_rank) ||
               !read_rank(&path, "_pp_rank_", &file->pipeline_rank)) {
        return false;
    }
    if (!skip(&path, "/")) return false;
    file->is_megatron_lm = strcmp(path, QD_NEMO_WEIGHTS) != 0;
    return qd_matches_any(path, qd_rank_file_names);
}

bool qd_is_rank_file(const char *path) {
    return parse(path, &(qd_rank_file){0});
}

qd_status qd_rank_file_describe(qd_arena *arena, const char *path, qd_rank_file *file) {
    *file = (qd_rank_file){.path = path};
    const char *end = strrchr(path, '/'), *folder = end;
    while (folder && folder > path && folder[-1] != '/') folder--;
    if (!folder || !parse(folder, file)) return qd_fail("'%s' is not the file of a rank", path);
    QD_NEED(file->prefix = qd_arena_format(arena, "%.*s.", (int)(end - folder), folder));
    QD_NEED(file->form = qd_arena_format(arena, QD_NEMO_RANK_FORM "%.*s", (int)(end - folder), folder));
    return QD_OK;
}

qd_status qd_nemo_load_layout(qd_model *model, char **lines) {
    const qd_side_file *file = qd_model_find_file(model, QD_NEMO_LAYOUT_FILE);
    *lines = NULL;
    if (!file) return QD_OK;
    if (file->size_bytes == 0 || file->size_bytes > MAX_LAYOUT_BYTES)
        return qd_fail("%s: its size is impossible; " QD_DAMAGED, file->name);
    qd_text text = {0};
    qd_status status = qd_side_file_load(file, &text);
    *lines = status == QD_OK ? qd_arena_copy(&model->arena, text.data, text.length - 1) : NULL;
    qd_text_free(&text);
    QD_TRY(status);
    QD_NEED(*lines);
    return QD_OK;
}

size_t qd_count_rank_files(const qd_model *model) {
    size_t count = 0;
    for (size_t i = 0; i < model->files.count; i++)
        count += qd_starts_with(model->files.items[i].name, QD_NEMO_RANK_FORM);
    return count;
}

bool qd_has_rank_files(const qd_model *model) {
    return qd_count_rank_files(model) > 0;
}

qd_status qd_list_rank_files(qd_model *model, qd_rank_files *ranks) {
    char *lines = NULL;
    *ranks = (qd_rank_files){0};
    if (qd_has_rank_files(model)) QD_TRY(qd_nemo_load_layout(model, &lines));
    if (!lines) return QD_OK;
    size_t n_lines = 1, next = 0;
    for (const char *c = lines; *c; c++) n_lines += *c == '\n';
    if (n_lines > QD_MAX_RANK_FILES)
        return qd_fail("%s: it has too many lines; " QD_DAMAGED, QD_NEMO_LAYOUT_FILE);
    QD_NEW(&model->arena, ranks->files, n_lines);
    for (const char *line; (line = strsep(&lines, "\n"));) {
        qd_rank_file *file = &ranks->files[ranks->count++];
        QD_TRY_IN(qd_rank_file_describe(&model->arena, line, file), "%s", QD_NEMO_LAYOUT_FILE);
        file->first = next;
        while (next < model->tensors.count && qd_starts_with(model->tensors.items[next].name, file->prefix))
            next++;
        file->end = next;
    }
    if (next == model->tensors.count) return QD_OK;
    return qd_fail("tensor '%s' has been renamed, and no longer tells its rank folder",
                   model->tensors.items[next].name);
}

static qd_status parse_form(qd_model *model, const qd_side_file *form, qd_arena *arena, qd_py **root) {
    *root = NULL;
    if (!form) return QD_OK;
    qd_range range = {
        .store = form->store, .offset_bytes = form->offset_bytes, .size_bytes = form->size_bytes};
    if (form->bytes) QD_TRY(qd_add_memory_range(model, form->name, form->bytes, form->size_bytes, &range));
    qd_reader reader = {0};
    qd_status status = qd_pickle_parse(&reader, range, arena, root, NULL);
    qd_reader_close(&reader);
    return status;
}

qd_status qd_rank_pickle(qd_model *model, const qd_rank_file *file, qd_arena *arena, qd_py **root) {
    const char *tree = qd_arena_format(arena, "%s" QD_TORCH_TREE_ENDING, file->form);
    const char *plain = qd_arena_format(arena, "%s" QD_TORCH_PLAIN_ENDING, file->form);
    QD_NEED(tree && plain);
    const qd_side_file *form = qd_model_find_file(model, tree);
    return parse_form(model, form ? form : qd_model_find_file(model, plain), arena, root);
}

qd_status qd_nemo_saved_state(qd_model *model, qd_arena *arena, qd_py **root) {
    static const char *const first_rank[] = {QD_NEMO_RANK_FORM "*" QD_TORCH_TREE_ENDING, NULL};
    static const char *const keys[] = {"args", "checkpoint_version", "iteration"};
    const qd_side_file *form = qd_model_find_file(model, QD_NEMO_ARGUMENTS_FILE);
    for (size_t i = 0; !form && i < model->files.count; i++)
        if (qd_matches_any(model->files.items[i].name, first_rank)) form = &model->files.items[i];
    qd_py *saved;
    *root = NULL;
    QD_TRY(parse_form(model, form, arena, &saved));
    if (qd_py_entries(qd_py_state(qd_py_get(saved, "args"))) == 0) return QD_OK;
    QD_NEED(*root = qd_py_new(arena, QD_PY_DICT));
    for (size_t i = 0; i < QD_COUNT(keys); i++)
        if (qd_py_get(saved, keys[i]))
            QD_TRY(qd_py_put(arena, *root, qd_py_new_string(arena, keys[i]), qd_py_get(saved, keys[i])));
    return QD_OK;
}

void qd_drop_form_files(qd_model *model) {
    size_t n_kept = 0;
    for (size_t i = 0; i < model->files.count; i++)
        if (!qd_is_form_file(&model->files.items[i])) model->files.items[n_kept++] = model->files.items[i];
    model->files.count = n_kept;
}

qd_status qd_add_pickle_file(qd_model *model, const char *name, qd_py *root) {
    qd_text text = {0};
    qd_status status = qd_pickle_write(root, 2, &text);
    if (status == QD_OK) status = qd_add_side_text(model, name, &text);
    qd_text_free(&text);
    return status;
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
    entry_walk walk = {.visit = visit, .context = context};
    qd_status status = walk_entries(&walk, root, 0);
    qd_text_free(&walk.name);
    return status;
}
