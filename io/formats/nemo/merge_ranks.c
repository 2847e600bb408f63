/* --merge-ranks: replaces the tensors of the rank files with those of the unsplit model, a stage at a time.
 */
#include "nemo.h"

#include "arithmetic.h"
#include "experts.h"
#include "file.h"
#include "names.h"
#include "rank_grid.h"
#include "rank_settings.h"
#include "ranks.h"
#include "stages.h"
#include "stop.h"
#include "tensor_parallel.h"
#include "torch.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    qd_model *model;
    qd_model split; /* only its tensors */
    qd_names names;
    qd_model_config config;
    qd_rank_grid grid;
    qd_stages stages;
    size_t stage;             /* counts the chunks of all pipeline ranks */
    size_t chunk;             /* of the stage, within its rank */
    uint64_t expert_rank;     /* that is being merged; the first has the stage's other tensors too */
    const qd_rank_file *lead; /* its first tensor rank */
    uint64_t n_local_experts;
    const qd_tensor **parts, *embedding;
    size_t *merged;               /* for each split tensor, its index in the model plus one */
    qd_py **pickles, *state_dict; /* by the grid's sets of experts */
    bool has_objects, had_legacy_buffers;
    qd_text name, key;
    qd_mention training_state, repeated;
    qd_arena arena;
} merger;

static qd_holders holders_of(const merger *m, const qd_rank_file *file, const char *name) {
    return qd_holders_of(&m->grid, file->pipeline_rank, file->expert_rank, qd_expert_of(name).start != NULL);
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
    static const char *const modules[] = {"model.*",        "embedding.*", "decoder.*",
                                          "output_layer.*", "mtp.*",       NULL};
    return file->is_megatron_lm && !qd_matches_any(name, modules) && qd_chunk_of(name) < 0;
}

static bool is_in_stage(const merger *m, const char *name) {
    int chunk = qd_chunk_of(name);
    return !is_training_state(m->lead, name) && (chunk < 0 ? 0 : (size_t)chunk) == m->chunk &&
           (m->expert_rank == 0 || qd_expert_of(name).start);
}

static qd_status collect_parts(merger *m, qd_holders holders, const char *name) {
    for (size_t i = 0; i < holders.count; i++) {
        m->parts[i] = find_in(m, holders.files[i], name);
        if (!m->parts[i]) return qd_fail("it is missing from %s", holders.files[i]->path);
        if (!qd_have_one_shape(m->parts[0], m->parts[i]))
            return qd_fail("it has another shape or dtype in %s", holders.files[i]->path);
    }
    return QD_OK;
}

static qd_status name_unsplit(merger *m, const char *name) {
    QD_TRY(qd_stages_rename(&m->stages, name, &m->name));
    if (m->expert_rank == 0) return QD_OK;
    return qd_renumber_expert(&m->name, m->expert_rank * m->n_local_experts + qd_expert_of(name).value);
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
        const qd_rank_file *lead =
            qd_holders_of(&m->grid, stage % m->grid.n_pipeline_ranks, 0, false).files[0];
        const qd_tensor *earlier = other ? find_in(m, lead, other) : NULL;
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
    qd_holders holders = holders_of(m, m->lead, name);
    m->parts[0] = part;
    if (!is_extra_state) {
        QD_TRY(collect_parts(m, holders, name));
        QD_TRY(qd_choose_split(&m->config, part, holders.count, &split));
    }
    for (size_t i = 1; !is_extra_state && split == QD_SPLIT_COPIES && i < holders.count; i++)
        if (qd_compare_copies(part, m->parts[i]) == QD_COPIES_DIFFERENT)
            return qd_fail(
                "tensor ranks 0 and %zu hold different copies of it, so no unsplit model computes what "
                "they do; check that the folders are of one save",
                i);
    return qd_join_parts(m->model, m->name.data, m->parts, holders.count, split);
}

static qd_status merge_tensor(merger *m, const qd_tensor *part, const char *name) {
    QD_TRY(name_unsplit(m, name));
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
    const qd_tensor *tensor = find_in(m, m->lead, name);
    if (tensor && !m->merged[tensor - m->split.tensors.items]) return QD_OK;
    m->has_objects |= !tensor;
    QD_TRY(name_unsplit(m, name));
    return qd_py_put(&m->arena, m->state_dict, qd_py_new_string(&m->arena, m->name.data), value);
}

static qd_status merge_lead(merger *m, qd_py **pickle) {
    QD_TRY(qd_check_stop());
    const qd_rank_file *file = m->lead;
    const qd_tensor *first = m->split.tensors.items + file->first, *end = m->split.tensors.items + file->end;
    for (const qd_tensor *part = first; part < end; part++)
        if (is_in_stage(m, local_name(file, part))) QD_TRY(qd_stages_see(&m->stages, local_name(file, part)));
    for (const qd_tensor *part = first; part < end; part++)
        if (is_in_stage(m, local_name(file, part)))
            QD_TRY_IN(merge_tensor(m, part, local_name(file, part)), "tensor '%s'", part->name);
    if (!*pickle) QD_TRY(qd_rank_pickle(m->model, file, &m->arena, pickle));
    return qd_each_state_entry(*pickle, keep_entry, m);
}

static qd_status merge_stage(merger *m) {
    uint64_t pipeline_rank = m->stage % m->grid.n_pipeline_ranks;
    m->chunk = m->stage / m->grid.n_pipeline_ranks;
    for (m->expert_rank = 0; m->expert_rank < m->grid.n_expert_ranks; m->expert_rank++) {
        m->lead = qd_holders_of(&m->grid, pipeline_rank, m->expert_rank, true).files[0];
        QD_TRY(merge_lead(m, &m->pickles[pipeline_rank * m->grid.n_expert_ranks + m->expert_rank]));
    }
    QD_TRY_IN(qd_stages_end_stage(&m->stages), "%s", m->lead->path);
    return QD_OK;
}

/* The stages are merged by the names of the first ranks, which must therefore have them all. A part that
 * several ranks hold is taken from one, which the others must agree with. */
static qd_status account_for(merger *m, const qd_rank_file *file, const qd_tensor *tensor) {
    const char *name = local_name(file, tensor);
    if (is_training_state(file, name)) {
        qd_mention_add(&m->training_state, tensor->name);
        return QD_OK;
    }
    if (strstr(name, "._extra_state")) return QD_OK;
    qd_expert_digits expert = qd_expert_of(name);
    qd_holders holders = holders_of(m, file, name);
    uint64_t next_rank = (file->expert_rank + 1) % m->grid.n_expert_ranks;
    const qd_rank_file *needed[] = {
        qd_holders_of(&m->grid, file->pipeline_rank, 0, true).files[0],
        qd_holders_of(&m->grid, file->pipeline_rank, next_rank, expert.start != NULL).files[0],
        holders.files[0], holders.files[file->tensor_rank % holders.count]};
    const qd_tensor *taken = NULL;
    for (size_t i = 0; i < QD_COUNT(needed); i++)
        if (!(taken = find_in(m, needed[i], name))) return qd_fail("it is missing from %s", needed[i]->path);
    if (expert.start) m->n_local_experts = qd_max(m->n_local_experts, expert.value + 1);
    if (taken == tensor || qd_compare_copies(taken, tensor) != QD_COPIES_DIFFERENT) return QD_OK;
    return qd_fail("it should be a copy of '%s', and is not; check that the folders are of one save",
                   taken->name);
}

static qd_status account_for_all(merger *m, const qd_rank_files *ranks) {
    for (const qd_rank_file *file = ranks->files; file < ranks->files + ranks->count; file++) {
        QD_TRY(qd_check_stop());
        for (size_t i = file->first; i < file->end; i++)
            QD_TRY_IN(account_for(m, file, &m->split.tensors.items[i]), "tensor '%s'",
                      m->split.tensors.items[i].name);
    }
    uint64_t n_experts = qd_config_experts(&m->config), n_found = m->n_local_experts * m->grid.n_expert_ranks;
    if (m->grid.n_expert_ranks == 1 || n_found == n_experts || (n_experts == 0 && n_found > 0)) return QD_OK;
    return qd_fail("the expert ranks hold %" PRIu64 " experts, but %s gives %" PRIu64, n_found,
                   m->config.label, n_experts);
}

/* Moves the model's tensors aside. Legacy buffers become single experts on the way. */
static qd_status take_tensors(merger *m, const qd_rank_files *ranks) {
    qd_model *model = m->model;
    uint64_t n_experts = qd_config_experts(&m->config) / m->grid.n_expert_ranks;
    m->split.tensors = model->tensors;
    memset(&model->tensors, 0, sizeof model->tensors);
    size_t *moved_to;
    QD_NEW(&m->arena, moved_to, m->split.tensors.count);
    for (qd_rank_file *file = ranks->files; file < ranks->files + ranks->count; file++) {
        size_t first = model->tensors.count;
        for (size_t i = file->first; i < file->end; i++) {
            qd_tensor tensor = m->split.tensors.items[i];
            tensor.tied_to = tensor.tied_to == QD_UNTIED ? QD_UNTIED : moved_to[tensor.tied_to];
            bool is_buffer =
                qd_is_legacy_buffer(tensor.name) && !is_training_state(file, local_name(file, &tensor));
            moved_to[i] = is_buffer ? QD_UNTIED : model->tensors.count;
            if (!is_buffer) {
                QD_APPEND(model->tensors, tensor);
                continue;
            }
            m->had_legacy_buffers = true;
            if (tensor.checksums) QD_APPEND(model->replaced, tensor);
            QD_TRY_IN(qd_add_legacy_experts(model, &tensor, n_experts,
                                            qd_config_count(&m->config, "", "hidden_size")),
                      "tensor '%s'", tensor.name);
        }
        file->first = first;
        file->end = model->tensors.count;
    }
    qd_model_free(&m->split);
    m->split = (qd_model){.tensors = model->tensors};
    memset(&model->tensors, 0, sizeof model->tensors);
    model->n_elements = 0;
    return qd_names_index(&m->split, &m->names);
}

static qd_status write_unsplit_config(const merger *m) {
    /* NeMo pads the vocabulary to a multiple of this times the tensor ranks, and the rows are all kept. */
    char multiple[32];
    snprintf(multiple, sizeof multiple, "%" PRIu64,
             qd_config_count(&m->config, "", QD_VOCABULARY_MULTIPLE) * m->grid.n_tensor_ranks);
    const qd_config_edit edits[] = {
        {QD_TENSOR_RANKS, "1"},         {QD_PIPELINE_RANKS, "1"},
        {QD_EXPERT_RANKS, "1"},         {QD_EXPERT_TENSOR_RANKS, "1"},
        {QD_VIRTUAL_STAGES, "null"},    {"pipeline_model_parallel_split_rank", "0"},
        {"sequence_parallel", "false"}, {QD_VOCABULARY_MULTIPLE, multiple}};
    return qd_edit_nemo_config(m->model, &m->config, edits, QD_COUNT(edits));
}

/* Leaves the form of one weights file. Objects that refer to storages of their own cannot move into it. */
static qd_status replace_form(merger *m) {
    qd_model *model = m->model;
    qd_py *saved;
    QD_TRY(qd_nemo_saved_state(model, &m->arena, &saved));
    bool has_storages = false;
    for (size_t i = 0; i < model->files.count; i++) {
        const qd_side_file *file = &model->files.items[i];
        has_storages |= qd_is_form_file(file) && strstr(file->name, QD_TORCH_STORAGE_ENDING);
    }
    qd_drop_form_files(model);
    if (saved) QD_TRY(qd_add_pickle_file(model, QD_NEMO_ARGUMENTS_FILE, saved));
    if (!m->has_objects) return QD_OK;
    if (m->had_legacy_buffers || (has_storages && !m->lead->is_megatron_lm))
        return qd_model_note(model, "merging left out _extra_state and other entries that are not tensors");
    return qd_add_pickle_file(model, QD_TORCH_FORM QD_TORCH_TREE_ENDING, m->state_dict);
}

static qd_status note_losses(merger *m) {
    QD_TRY(qd_mention_note(&m->training_state, m->model, "left out, as the training state of single ranks"));
    return qd_mention_note(&m->repeated, m->model, "left out, as repeats of an earlier stage's tensors");
}

static qd_status merge(merger *m, const qd_model *like) {
    qd_model *model = m->model;
    qd_rank_files ranks;
    QD_TRY(qd_list_rank_files(model, &ranks));
    if (ranks.count == 0) return qd_fail("%s is missing; " QD_DAMAGED, QD_NEMO_LAYOUT_FILE);
    QD_TRY(qd_read_rank_settings(model, like, &m->config));
    QD_TRY(qd_rank_grid_arrange(model, &ranks, &m->config, &m->grid));
    QD_TRY(take_tensors(m, &ranks));
    QD_NEW(&m->arena, m->merged, m->split.tensors.count);
    QD_NEW(&m->arena, m->parts, m->grid.n_tensor_ranks);
    QD_NEW(&m->arena, m->pickles, m->grid.n_pipeline_ranks * m->grid.n_expert_ranks);
    QD_NEED(m->state_dict = qd_py_new(&m->arena, QD_PY_DICT));
    QD_TRY(account_for_all(m, &ranks));
    for (; m->stage < m->grid.n_pipeline_ranks * qd_max(m->grid.n_chunks, 1); m->stage++)
        QD_TRY(merge_stage(m));
    QD_TRY(qd_text_status(&m->key));
    QD_TRY(qd_stages_check(&m->stages, &m->config));
    QD_TRY(qd_names_check_unique(model));
    QD_TRY(write_unsplit_config(m));
    QD_TRY(replace_form(m));
    return note_losses(m);
}

qd_status qd_nemo_merge_like(qd_model *model, const qd_model *like) {
    merger m = {.model = model};
    qd_status status = merge(&m, like);
    qd_model_free(&m.split);
    qd_names_free(&m.names);
    qd_config_free(&m.config);
    qd_text_free(&m.name);
    qd_text_free(&m.key);
    qd_arena_free(&m.arena);
    return status == QD_OK || status == QD_STOPPED ? status
                                                   : qd_fail("cannot merge its ranks: %s", qd_message());
}

qd_status qd_nemo_merge_ranks(qd_model *model) {
    if (!qd_has_rank_files(model))
        return qd_model_note(model, "--merge-ranks changes nothing, since the input has no rank folders");
    qd_status status = qd_nemo_merge_like(model, NULL);
    if (status == QD_STOPPED) return status;
    if (status != QD_OK)
        return qd_fail("%s: %s; without --merge-ranks the parts are kept as they are", model->path,
                       qd_message());
    if (!qd_model_find_file(model, QD_NEMO_ARGUMENTS_FILE)) return QD_OK;
    return qd_model_note(model, "--merge-ranks keeps the model alone, without args or training state");
}
