/* Rank files: the names of their folders, the grid that they fill, and the objects in their pickles. */
#include "ranks.h"

#include "arithmetic.h"
#include "file.h"
#include "stages.h"
#include "torch.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_RANK_DIGITS = 6, MAX_DEPTH = 16, MAX_ENTRIES = QD_MAX_TENSORS };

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
    uint64_t expert_rank;
    if (read_rank(&path, "mp_rank_", &file->tensor_rank)) {
        file->has_expert_rank =
            read_rank(&path, "_", &file->pipeline_rank) && read_rank(&path, "_", &expert_rank);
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

static qd_status check_size(const qd_model_config *config, const char *key, uint64_t n_found) {
    uint64_t n_expected = qd_config_count(config, "", key);
    if (n_expected == 0 || n_expected == n_found) return QD_OK;
    return qd_fail("%s is %" PRIu64 " in %s, but the rank folders show %" PRIu64, key, n_expected,
                   config->label, n_found);
}

static qd_status check_against_config(const qd_rank_grid *grid, const qd_model_config *config) {
    QD_TRY(check_size(config, "tensor_model_parallel_size", grid->n_tensor_ranks));
    QD_TRY(check_size(config, "pipeline_model_parallel_size", grid->n_pipeline_ranks));
    if (grid->n_pipeline_ranks > 1)
        QD_TRY(check_size(config, "virtual_pipeline_model_parallel_size", qd_max(grid->n_chunks, 1)));
    if (grid->files[0]->is_megatron_lm && grid->n_tensor_ranks > 1 &&
        qd_config_count(config, "", "checkpoint_version") < 2)
        return qd_fail("it has no checkpoint_version of 2 or more, so its QKV rows may be in an older order");
    return QD_OK;
}

qd_status qd_rank_grid_arrange(qd_model *model, const qd_rank_files *ranks, const qd_model_config *config,
                               qd_rank_grid *grid) {
    *grid = (qd_rank_grid){0};
    const qd_rank_file *end = ranks->files + ranks->count;
    for (const qd_rank_file *file = ranks->files; file < end; file++) {
        if (file->has_expert_rank || qd_config_count(config, "", "expert_model_parallel_size") > 1)
            return qd_fail("its experts are spread over expert-parallel ranks, which qdist does not join");
        grid->n_tensor_ranks = qd_max(grid->n_tensor_ranks, file->tensor_rank + 1);
        grid->n_pipeline_ranks = qd_max(grid->n_pipeline_ranks, file->pipeline_rank + 1);
        for (size_t i = file->first; i < file->end; i++)
            grid->n_chunks =
                qd_max(grid->n_chunks, qd_chunk_of(model->tensors.items[i].name + strlen(file->prefix)) + 1);
    }
    QD_NEW(&model->arena, grid->files, ranks->count + 1);
    for (const qd_rank_file *file = ranks->files; file < end; file++) {
        uint64_t i = file->pipeline_rank * grid->n_tensor_ranks + file->tensor_rank;
        if (i > ranks->count) continue;
        if (grid->files[i])
            return qd_fail("'%s' and '%s' are the same rank", grid->files[i]->path, file->path);
        grid->files[i] = file;
    }
    /* With too few files, a gap turns up within the first count + 1 places. */
    for (uint64_t i = 0; i < grid->n_tensor_ranks * grid->n_pipeline_ranks; i++)
        if (!grid->files[i])
            return qd_fail("the folder of tensor rank %" PRIu64 " and pipeline rank %" PRIu64 " is missing",
                           i % grid->n_tensor_ranks, i / grid->n_tensor_ranks);
    return check_against_config(grid, config);
}

qd_status qd_write_unsplit_config(qd_model *model, const qd_model_config *config, const qd_rank_grid *grid) {
    const qd_side_file *original = qd_model_find_file(model, QD_NEMO_CONFIG);
    if (!original || config->yaml.length == 0) return QD_OK;
    /* NeMo pads the vocabulary to a multiple of this times the tensor ranks, and the rows are all kept. */
    char multiple[32];
    snprintf(multiple, sizeof multiple, "%" PRIu64,
             qd_config_count(config, "", "make_vocab_size_divisible_by") * grid->n_tensor_ranks);
    const qd_config_edit edits[] = {{"tensor_model_parallel_size", "1"},
                                    {"pipeline_model_parallel_size", "1"},
                                    {"virtual_pipeline_model_parallel_size", "null"},
                                    {"pipeline_model_parallel_split_rank", "0"},
                                    {"sequence_parallel", "false"},
                                    {"make_vocab_size_divisible_by", multiple}};
    qd_text text = {0};
    qd_status status = qd_config_splice(config, edits, QD_COUNT(edits), &text);
    qd_side_file spliced = {.name = original->name, .size_bytes = text.length};
    if (status == QD_OK) spliced.bytes = qd_arena_copy(&model->arena, text.data, text.length);
    qd_text_free(&text);
    QD_TRY(status);
    QD_NEED(spliced.bytes);
    model->files.items[original - model->files.items] = spliced;
    return QD_OK;
}

qd_status qd_rank_pickle(qd_model *model, const qd_rank_file *file, qd_arena *arena, qd_py **root) {
    const char *tree = qd_arena_format(arena, "%s" QD_TORCH_TREE_ENDING, file->form);
    const char *plain = qd_arena_format(arena, "%s" QD_TORCH_PLAIN_ENDING, file->form);
    QD_NEED(tree && plain);
    const qd_side_file *form = qd_model_find_file(model, tree);
    if (!form) form = qd_model_find_file(model, plain);
    *root = NULL;
    if (!form) return QD_OK;
    qd_range range = {
        .store = form->store, .offset_bytes = form->offset_bytes, .size_bytes = form->size_bytes};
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
    entry_walk walk = {.visit = visit, .context = context};
    qd_status status = walk_entries(&walk, root, 0);
    qd_text_free(&walk.name);
    return status;
}
