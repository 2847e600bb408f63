/* --merge-ranks: replaces the tensors of the rank files with those of the unsplit model, a stage at a time.
 */
#include "nemo.h"

#include "arithmetic.h"
#include "file.h"
#include "names.h"
#include "ranks.h"
#include "stages.h"
#include "tensor_parallel.h"
#include "torch.h"

#include <string.h>

typedef struct {
    qd_model *model;
    qd_model split; /* only its tensors */
    qd_names names;
    qd_model_config config;
    qd_rank_grid grid;
    qd_stages stages;
    size_t stage;                     /* counts the chunks of all pipeline ranks */
    size_t chunk;                     /* of the stage, within its rank */
    const qd_rank_file *const *files; /* of the stage's tensor ranks */
    const qd_tensor **parts, *embedding;
    size_t *merged; /* for each split tensor, its index in the model plus one */
    qd_py **pickles, *state_dict;
    bool has_objects;
    qd_text name, key;
    qd_mention training_state, repeated;
    qd_arena arena;
} merger;

static const qd_rank_file *const *files_of(const merger *m, size_t stage) {
    return m->grid.files + stage % m->grid.n_pipeline_ranks * m->grid.n_tensor_ranks;
}

static const char *local_name(const qd_rank_file *file, const qd_tensor *tensor) {
    return tensor->name + strlen(file->prefix);
}

static const qd_tensor *find_in(merger *m, const qd_rank_file *file, const char *name) {
    m->key.length = 0;
    qd_text_format(&m->key, "%s%s", file->prefix, name);
    return m->key.failed ? NULL : qd_names_find(&m->names, m->key.data);
}

/* Megatron-LM saves the optimizer and the random generators beside the model. */
static bool is_training_state(const qd_rank_file *file, const char *name) {
    return file->is_megatron_lm && !qd_starts_with(name, "model.") && qd_chunk_of(name) < 0;
}

static bool is_in_stage(const merger *m, const char *name) {
    int chunk = qd_chunk_of(name);
    return !is_training_state(m->files[0], name) && (chunk < 0 ? 0 : (size_t)chunk) == m->chunk;
}

static qd_status collect_parts(merger *m, const char *name) {
    for (size_t i = 0; i < m->grid.n_tensor_ranks; i++) {
        m->parts[i] = find_in(m, m->files[i], name);
        if (!m->parts[i]) return qd_fail("it is missing from %s", m->files[i]->path);
        if (!qd_have_one_shape(m->parts[0], m->parts[i]))
            return qd_fail("it has another shape or dtype in %s", m->files[i]->path);
    }
    return QD_OK;
}

/* The last stage holds a copy of a tied embedding, for which the unsplit model has no key. */
static bool repeats_embedding(const merger *m, const qd_tensor *part) {
    static const char *const always_tied[] = {"*model.word_embeddings.weight",
                                              "*.word_embeddings_for_head.weight", NULL};
    if (!m->embedding || m->stage == 0) return false;
    qd_likeness likeness = qd_compare_copies(m->embedding, part);
    if (likeness == QD_COPIES_DIFFERENT) return false;
    if (qd_matches_any(part->name, always_tied)) return true;
    const char *shares = "share_embeddings_and_output_weights",
               *unties = "untie_embeddings_and_output_weights";
    if (!qd_ends_with(part->name, ".output_layer.weight") || qd_config_is(&m->config, "", shares, false) ||
        qd_config_is(&m->config, "", unties, true))
        return false;
    return likeness == QD_COPIES_EQUAL || qd_config_is(&m->config, "", shares, true) ||
           qd_config_is(&m->config, "", unties, false);
}

/* The same tensor outside the layers in an earlier stage, or NULL. */
static const qd_tensor *find_earlier(merger *m, const char *name) {
    if (strstr(name, ".layers.")) return NULL;
    for (size_t stage = 0; stage < m->stage; stage++) {
        const char *other =
            qd_chunk_of(name) < 0
                ? name
                : qd_arena_format(&m->arena, "model%zu%s", (size_t)(stage / m->grid.n_pipeline_ranks),
                                  strchr(name, '.'));
        const qd_tensor *earlier = other ? find_in(m, files_of(m, stage)[0], other) : NULL;
        if (earlier) return earlier;
    }
    return NULL;
}

static qd_status add_unsplit(merger *m, const qd_tensor *part, const char *name) {
    size_t owner = part->tied_to == QD_UNTIED ? 0 : m->merged[part->tied_to];
    if (owner) return qd_model_add_tied_name(m->model, m->name.data, owner - 1);
    /* Transformer Engine's extra state has another size on each rank. */
    bool is_extra_state = strstr(name, "._extra_state") != NULL;
    qd_split split = QD_SPLIT_COPIES;
    m->parts[0] = part;
    if (!is_extra_state) {
        QD_TRY(collect_parts(m, name));
        QD_TRY(qd_choose_split(&m->config, part, m->grid.n_tensor_ranks, &split));
    }
    for (size_t i = 1; !is_extra_state && split == QD_SPLIT_COPIES && i < m->grid.n_tensor_ranks; i++)
        if (qd_compare_copies(part, m->parts[i]) == QD_COPIES_DIFFERENT)
            return qd_fail(
                "tensor ranks 0 and %zu hold different copies of it, so no unsplit model computes what "
                "they do; check that the folders are of one save, or convert without --merge-ranks",
                i);
    return qd_join_parts(m->model, m->name.data, m->parts, m->grid.n_tensor_ranks, split);
}

static qd_status merge_tensor(merger *m, const qd_tensor *part, const char *name) {
    QD_TRY(qd_stages_rename(&m->stages, name, &m->name));
    const qd_tensor *earlier = find_earlier(m, name);
    if (earlier && qd_compare_copies(earlier, part) == QD_COPIES_DIFFERENT)
        return qd_fail("'%s' would get the same name, and is not a copy of it", earlier->name);
    if (earlier || repeats_embedding(m, part)) {
        qd_mention_add(&m->repeated, part->name);
        return QD_OK;
    }
    if (!m->embedding && qd_ends_with(name, "embedding.word_embeddings.weight")) m->embedding = part;
    QD_TRY(add_unsplit(m, part, name));
    m->merged[part - m->split.tensors.items] = m->model->tensors.count;
    return QD_OK;
}

static qd_status keep_entry(void *context, const char *name, qd_py *value) {
    merger *m = context;
    if (!is_in_stage(m, name)) return QD_OK;
    const qd_tensor *tensor = find_in(m, m->files[0], name);
    if (tensor && !m->merged[tensor - m->split.tensors.items]) return QD_OK;
    m->has_objects |= !tensor;
    QD_TRY(qd_stages_rename(&m->stages, name, &m->name));
    return qd_py_put(&m->arena, m->state_dict, qd_py_new_string(&m->arena, m->name.data), value);
}

static qd_status merge_stage(merger *m) {
    m->chunk = m->stage / m->grid.n_pipeline_ranks;
    m->files = files_of(m, m->stage);
    const qd_rank_file *file = m->files[0];
    const qd_tensor *first = m->split.tensors.items + file->first, *end = m->split.tensors.items + file->end;
    for (const qd_tensor *part = first; part < end; part++)
        if (is_in_stage(m, local_name(file, part))) QD_TRY(qd_stages_see(&m->stages, local_name(file, part)));
    for (const qd_tensor *part = first; part < end; part++)
        if (is_in_stage(m, local_name(file, part)))
            QD_TRY_IN(merge_tensor(m, part, local_name(file, part)), "tensor '%s'", part->name);
    QD_TRY(qd_each_state_entry(m->pickles[m->stage % m->grid.n_pipeline_ranks], keep_entry, m));
    QD_TRY_IN(qd_stages_end_stage(&m->stages), "%s", file->path);
    return QD_OK;
}

/* The stages are merged by the names of tensor rank 0, which must therefore have them all. */
static qd_status account_for_other_tensors(merger *m) {
    for (size_t i = 0; i < m->grid.n_tensor_ranks * m->grid.n_pipeline_ranks; i++) {
        const qd_rank_file *file = m->grid.files[i], *lead = m->grid.files[i - file->tensor_rank];
        for (size_t j = file->first; j < file->end; j++) {
            const qd_tensor *tensor = &m->split.tensors.items[j];
            const char *name = local_name(file, tensor);
            if (is_training_state(file, name))
                qd_mention_add(&m->training_state, tensor->name);
            else if (!find_in(m, lead, name) && !strstr(name, "._extra_state"))
                return qd_fail("tensor '%s': it is missing from %s", tensor->name, lead->path);
        }
    }
    return QD_OK;
}

static qd_status read_config(merger *m, const qd_rank_file *first) {
    const qd_side_file *yaml = qd_model_find_file(m->model, QD_NEMO_CONFIG);
    if (!first->is_megatron_lm)
        return yaml ? qd_config_read_yaml(&m->config, yaml)
                    : qd_fail("it has no " QD_NEMO_CONFIG " to tell how the tensors are split");
    qd_py *root;
    QD_TRY(qd_rank_pickle(m->model, first, &m->arena, &root));
    return qd_config_read_arguments(&m->config, root);
}

/* Leaves the form of one weights file. Objects that refer to storages of their own cannot move into it. */
static qd_status replace_form(merger *m) {
    qd_model *model = m->model;
    size_t n_kept = 0;
    bool has_storages = false;
    for (size_t i = 0; i < model->files.count; i++) {
        const qd_side_file *file = &model->files.items[i];
        has_storages |= qd_is_form_file(file) && strstr(file->name, QD_TORCH_STORAGE_ENDING);
        if (!qd_is_form_file(file)) model->files.items[n_kept++] = *file;
    }
    model->files.count = n_kept;
    if (!m->has_objects) return QD_OK;
    if (has_storages && !m->grid.files[0]->is_megatron_lm)
        return qd_model_note(model,
                             "--merge-ranks left out _extra_state and other entries that are not tensors");
    m->key.length = 0;
    QD_TRY(qd_pickle_write(m->state_dict, 2, &m->key));
    return qd_add_side_text(model, QD_TORCH_FORM QD_TORCH_TREE_ENDING, &m->key);
}

static qd_status note_losses(merger *m) {
    if (m->grid.files[0]->is_megatron_lm)
        QD_TRY(
            qd_model_note(m->model, "--merge-ranks keeps the model alone, without args or training state"));
    QD_TRY(qd_mention_note(&m->training_state, m->model, "left out, as the training state of single ranks"));
    return qd_mention_note(&m->repeated, m->model, "left out, as repeats of an earlier stage's tensors");
}

static qd_status merge(merger *m, const qd_rank_files *ranks) {
    qd_model *model = m->model;
    QD_TRY(read_config(m, ranks->files));
    QD_TRY(qd_rank_grid_arrange(model, ranks, &m->config, &m->grid));
    m->split.tensors = model->tensors;
    memset(&model->tensors, 0, sizeof model->tensors);
    model->n_elements = 0;
    QD_TRY(qd_names_index(&m->split, &m->names));
    QD_NEW(&m->arena, m->merged, m->split.tensors.count);
    QD_NEW(&m->arena, m->parts, m->grid.n_tensor_ranks);
    QD_NEW(&m->arena, m->pickles, m->grid.n_pipeline_ranks);
    QD_NEED(m->state_dict = qd_py_new(&m->arena, QD_PY_DICT));
    for (size_t i = 0; i < m->grid.n_pipeline_ranks; i++)
        QD_TRY(qd_rank_pickle(model, files_of(m, i)[0], &m->arena, &m->pickles[i]));
    QD_TRY(account_for_other_tensors(m));
    for (; m->stage < m->grid.n_pipeline_ranks * qd_max(m->grid.n_chunks, 1); m->stage++)
        QD_TRY(merge_stage(m));
    QD_TRY(qd_text_status(&m->key));
    QD_TRY(qd_stages_check(&m->stages, &m->config));
    QD_TRY(qd_names_check_unique(model));
    QD_TRY(qd_write_unsplit_config(model, &m->config, &m->grid));
    QD_TRY(replace_form(m));
    return note_losses(m);
}

qd_status qd_nemo_merge_ranks(qd_model *model) {
    if (!model->format_state)
        return qd_model_note(model, "--merge-ranks changes nothing, since the input has no rank folders");
    merger m = {.model = model};
    qd_status status = merge(&m, model->format_state);
    qd_model_free(&m.split);
    qd_names_free(&m.names);
    qd_config_free(&m.config);
    qd_text_free(&m.name);
    qd_text_free(&m.key);
    qd_arena_free(&m.arena);
    if (status == QD_OK) return QD_OK;
    return qd_fail("%s: cannot merge its ranks: %s; without --merge-ranks the parts are kept as they are",
                   model->path, qd_message());
}
