/* --parallel: replaces the tensors of a whole model with views of them, named as if they had been read from
 * rank folders, and makes each rank's pickle as a form file. The sink then writes them like any others. */
#include "parallel.h"

#include "arithmetic.h"
#include "experts.h"
#include "file.h"
#include "layer_kinds.h"
#include "names.h"
#include "rank_settings.h"
#include "ranks.h"
#include "shares.h"
#include "stop.h"
#include "torch_rebuild.h"
#include "vocabulary.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MODEL "model."
#define GROUPS_EXPERTS "moe_grouped_gemm"

typedef struct {
    qd_model *model;
    qd_model whole; /* only its tensors */
    qd_parallel parallel;
    qd_py *state; /* NULL for NeMo */
    qd_model_config config;
    qd_padding padding;
    qd_shares shares;
    const char *base; /* the iteration's folder, with its slash */
    qd_text layout, text;
    qd_arena scratch; /* holds one rank's pickle */
} splitter;

typedef struct {
    uint64_t tensor, pipeline, expert;
} rank;

/* Transformer Engine's extra state is the history of one rank's FP8 scales. */
static qd_status drop_extra_state(qd_model *model) {
    bool *is_dropped;
    QD_NEW(&model->arena, is_dropped, model->tensors.count);
    qd_mention dropped = {0};
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        is_dropped[i] = strstr(tensor->name, "._extra_state") != NULL;
        if (is_dropped[i] && qd_tensor_elements(tensor)) qd_mention_add(&dropped, tensor->name);
    }
    QD_TRY(qd_model_drop(model, is_dropped));
    return qd_mention_note(&dropped, model, "left out, as the state of single ranks");
}

static qd_status add_prefix(const splitter *s) {
    static const char *const bare[] = {"embedding.*", "decoder.*", "output_layer.*", "mtp.*", NULL};
    qd_model *model = s->model;
    for (qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        if (qd_matches_any(t->name, bare))
            QD_NEED(t->name = qd_arena_format(&model->arena, MODEL "%s", t->name));
        if (s->state && !qd_starts_with(t->name, MODEL))
            return qd_fail("tensor '%s': it is no part of the model, and Megatron-LM has no place for it",
                           t->name);
    }
    return QD_OK;
}

/* Rank files have the names of their layers already, whereas a distributed checkpoint's suit any. */
static qd_status respell(splitter *s, bool was_in_ranks) {
    qd_parallel *p = &s->parallel;
    qd_layer_kind own = qd_layer_kind_of(s->model, &s->config);
    if (!p->layers) p->layers = p->experts == QD_IN_GROUPS ? QD_ENGINE_LAYERS : own;
    if (!was_in_ranks || p->layers != own) QD_TRY(qd_respell_norms(s->model, p->layers));
    bool is_grouped = qd_config_is(&s->config, "", GROUPS_EXPERTS, true) ||
                      (s->state && !qd_config_text(&s->config, "", GROUPS_EXPERTS));
    if (was_in_ranks) is_grouped = qd_expert_kind_of(s->model) == QD_IN_GROUPS;
    if (!p->experts) p->experts = is_grouped && p->layers == QD_ENGINE_LAYERS ? QD_IN_GROUPS : QD_IN_SEQUENCE;
    return qd_respell_experts(s->model, p->experts);
}

/* The cuts are confirmed by the settings that the whole model came with, so the padding changes afterwards.
 */
static qd_status share_out(splitter *s, bool was_in_ranks) {
    QD_TRY(qd_choose_padding(s->model, &s->config, s->parallel.tp, &s->padding));
    /* A distributed checkpoint may name a module that qdist does not know otherwise than a rank does. */
    qd_share_terms terms = {
        .is_for_nemo = !s->state, .pads = s->padding.n_rows > 0, .confirms_all = !was_in_ranks};
    QD_TRY(qd_share_out(s->model, &s->config, &s->parallel, terms, &s->shares));
    if (s->padding.divisor != qd_config_count(&s->config, "", QD_VOCABULARY_MULTIPLE))
        QD_TRY(qd_model_note(
            s->model, "the vocabulary keeps its padding, so load it with " QD_VOCABULARY_MULTIPLE " %" PRIu64,
            s->padding.divisor));
    return s->padding.n_rows ? qd_resize_vocabulary(s->model, s->padding.n_rows) : QD_OK;
}

static qd_status set_entry(qd_arena *arena, qd_py *dict, const char *key, qd_py *value) {
    QD_NEED(value);
    for (size_t i = 0; qd_py_is(dict, QD_PY_DICT) && i < qd_py_entries(dict); i++) {
        const char *own = qd_py_string(qd_py_key(dict, i));
        if (!own || strcmp(own, key) != 0) continue;
        dict->items[2 * i + 1] = value;
        return QD_OK;
    }
    return qd_py_put(arena, dict, qd_py_new_string(arena, key), value);
}

static qd_py *count_or_none(qd_arena *arena, uint64_t count) {
    return count ? qd_py_new_int(arena, (int64_t)count) : qd_py_new(arena, QD_PY_NONE);
}

static qd_status note_storage(void *found, qd_py *persistent) {
    (void)persistent;
    *(bool *)found = true;
    return QD_OK;
}

/* A tensor among the arguments has lost its data. */
static qd_status clear_tensors(qd_arena *arena, qd_py *arguments) {
    for (size_t i = 0; i < qd_py_entries(arguments); i++) {
        bool has_storage = false;
        QD_TRY(qd_py_each_persistent(qd_py_value(arguments, i), note_storage, &has_storage));
        if (has_storage) QD_NEED(arguments->items[2 * i + 1] = qd_py_new(arena, QD_PY_NONE));
    }
    return QD_OK;
}

static qd_status edit_arguments(const splitter *s) {
    qd_arena *arena = &s->model->arena;
    const qd_parallel *p = &s->parallel;
    qd_py *arguments = qd_py_state(qd_py_get(s->state, "args"));
    if (!qd_py_is(arguments, QD_PY_DICT)) return qd_fail("its `args` are no Namespace");
    QD_TRY(clear_tensors(arena, arguments));
    qd_py *none = qd_py_new(arena, QD_PY_NONE), *no = qd_py_new_bool(arena, false);
    qd_py *vp = count_or_none(arena, p->vp > 1 ? p->vp : 0);
    const char *layers = p->layers == QD_LOCAL_LAYERS ? "local" : "transformer_engine";
    const struct {
        const char *key;
        qd_py *value;
        bool applies;
    } edits[] = {
        {QD_TENSOR_RANKS, count_or_none(arena, p->tp), true},
        {QD_PIPELINE_RANKS, count_or_none(arena, p->pp), true},
        {"transformer_" QD_PIPELINE_RANKS, count_or_none(arena, p->pp), true},
        {QD_EXPERT_RANKS, count_or_none(arena, p->ep), true},
        {QD_EXPERT_TENSOR_RANKS, count_or_none(arena, p->etp), true},
        {QD_VIRTUAL_STAGES, vp, true},
        {"num_virtual_stages_per_pipeline_rank", vp, true},
        {"num_layers_per_virtual_pipeline_stage", none, true},
        {QD_FIRST_STAGE_LAYERS, count_or_none(arena, p->first_layers), true},
        {QD_LAST_STAGE_LAYERS, count_or_none(arena, p->last_layers), true},
        {"pipeline_model_parallel_layout", none, true},
        {"account_for_embedding_in_pipeline_split", no, true},
        {"account_for_loss_in_pipeline_split", no, true},
        {"sequence_parallel", no, p->tp == 1},
        {"transformer_impl", qd_py_new_string(arena, layers), true},
        {GROUPS_EXPERTS, qd_py_new_bool(arena, p->experts == QD_IN_GROUPS),
         qd_config_experts(&s->config) > 0},
        {"moe_use_legacy_grouped_gemm", no, qd_config_experts(&s->config) > 0},
        {"ckpt_format", qd_py_new_string(arena, "torch"), true},
        {"use_dist_ckpt", no, true},
        {"padded_vocab_size", count_or_none(arena, s->padding.n_rows), s->padding.n_rows > 0},
        {QD_VOCABULARY_MULTIPLE, count_or_none(arena, s->padding.divisor), s->padding.divisor > 0},
    };
    for (size_t i = 0; i < QD_COUNT(edits); i++)
        if (edits[i].applies) QD_TRY(set_entry(arena, arguments, edits[i].key, edits[i].value));
    return QD_OK;
}

static qd_status edit_yaml(splitter *s) {
    qd_arena *arena = &s->model->arena;
    const qd_config_edit edits[] = {
        {QD_TENSOR_RANKS, qd_arena_format(arena, "%" PRIu64, s->parallel.tp)},
        {QD_PIPELINE_RANKS, qd_arena_format(arena, "%" PRIu64, s->parallel.pp)},
        {QD_EXPERT_TENSOR_RANKS, qd_arena_format(arena, "%" PRIu64, s->parallel.etp)},
        {QD_VOCABULARY_MULTIPLE, qd_arena_format(arena, "%" PRIu64, s->padding.divisor)},
        {QD_EXPERT_RANKS, "1"},
        {QD_VIRTUAL_STAGES, "null"},
        {GROUPS_EXPERTS, s->parallel.experts == QD_IN_GROUPS ? "true" : "false"},
        {"sequence_parallel", "false"}};
    for (size_t i = 0; i < QD_COUNT(edits); i++) QD_NEED(edits[i].value);
    for (const qd_config_edit *size = edits; size < edits + 2; size++)
        if (!qd_config_text(&s->config, "", size->key) && strcmp(size->value, "1") != 0)
            return qd_fail(QD_NEMO_CONFIG " gives no %s for qdist to change; add it with the value 1",
                           size->key);
    if (qd_expert_kind_of(s->model) == QD_IN_GROUPS && !qd_config_text(&s->config, "", GROUPS_EXPERTS))
        return qd_fail(QD_NEMO_CONFIG " gives no " GROUPS_EXPERTS
                                      " for qdist to change; use experts=sequential");
    return qd_edit_nemo_config(s->model, &s->config, edits, QD_COUNT(edits) - (s->parallel.tp > 1));
}

/* Whatever else lay in the old ranks' folders, such as the optimizer's shards, fits the new ones no more. */
static qd_status drop_stale_files(qd_model *model) {
    static const char *const stale[] = {"*[mt]p_rank_[0-9]*/*", "*run_config.yaml", "*train_state.pt", NULL};
    qd_drop_form_files(model);
    qd_mention dropped = {0};
    size_t n_kept = 0;
    for (size_t i = 0; i < model->files.count; i++) {
        qd_side_file file = model->files.items[i];
        if (qd_matches_any(file.name, stale))
            qd_mention_add(&dropped, file.name);
        else if (strcmp(file.name, QD_MEGATRON_TRACKER) != 0)
            model->files.items[n_kept++] = file;
    }
    model->files.count = n_kept;
    return qd_mention_note(&dropped, model, "left out, since they belong to the old parallel sizes");
}

static qd_status add_tracker(splitter *s) {
    qd_arena *arena = &s->model->arena;
    uint64_t iteration = 0;
    if (!qd_py_count(qd_py_get(s->state, "iteration"), &iteration))
        QD_TRY(set_entry(arena, s->state, "iteration", qd_py_new_int(arena, 0)));
    s->text.length = 0;
    if (iteration) qd_text_format(&s->text, "%" PRIu64, iteration);
    if (!iteration) qd_text_add(&s->text, "release");
    QD_TRY(qd_text_status(&s->text));
    QD_NEED(s->base = iteration ? qd_arena_format(arena, "iter_%07" PRIu64 "/", iteration) : "release/");
    return qd_add_side_text(s->model, QD_MEGATRON_TRACKER, &s->text);
}

static qd_status name_file(splitter *s, rank r, qd_rank_file *file) {
    const qd_parallel *p = &s->parallel;
    if (!s->state && p->tp == 1 && p->pp == 1) {
        *file = (qd_rank_file){.path = QD_NEMO_WEIGHTS, .prefix = "", .form = QD_TORCH_FORM};
        return QD_OK;
    }
    qd_text *path = &s->text;
    path->length = 0;
    bool is_spelled_out = !s->state && p->pp > 1;
    qd_text_format(path, "%s%s_rank_%02" PRIu64, s->base, is_spelled_out ? "tp" : "mp", r.tensor);
    if (p->pp > 1) qd_text_format(path, "%s_%03" PRIu64, is_spelled_out ? "_pp_rank" : "", r.pipeline);
    if (p->ep > 1) qd_text_format(path, "_%03" PRIu64, r.expert);
    qd_text_add(path, s->state ? "/model_optim_rng.pt" : "/" QD_NEMO_WEIGHTS);
    QD_TRY(qd_text_status(path));
    const char *kept = qd_arena_string(&s->model->arena, path->data);
    QD_NEED(kept);
    return qd_rank_file_describe(&s->model->arena, kept, file);
}

typedef struct {
    qd_rank_file file;
    qd_torch_builder builder;
    qd_py *no_storage;
    qd_py *dict;      /* the state dict that is being filled */
    const char *lead; /* of its names, with a dot; or empty */
} rank_writer;

/* Before Megatron Core, Megatron-LM saved a tree of state dicts. Moves *key past the dicts that lead to it.
 */
static qd_status descend(qd_arena *arena, qd_py **dict, const char **key) {
    static const char *const nests[] = {"language_model.*", "word_embeddings_for_head.*", "lm_head.*",
                                        "binary_head.*", NULL};
    size_t depth = qd_matches_any(*key, nests) + qd_starts_with(*key, "language_model.") +
                   qd_starts_with(*key, "language_model.embedding.");
    for (const char *dot; depth-- > 0 && (dot = strchr(*key, '.')); *key = dot + 1) {
        const char *name = qd_arena_format(arena, "%.*s", (int)(dot - *key), *key);
        QD_NEED(name);
        if (!qd_py_get(*dict, name)) QD_TRY(set_entry(arena, *dict, name, qd_py_new(arena, QD_PY_DICT)));
        *dict = qd_py_get(*dict, name);
    }
    return QD_OK;
}

/* Transformer Engine's matrices want an entry for their FP8 state, and take None for it. */
static qd_status add_extra_state(qd_arena *arena, qd_py *dict, const char *key) {
    static const char *const matrices[] = {"*.linear_*.weight", "*.linear_fc?.weight0", "*.eh_proj.weight",
                                           "*output_layer.weight", NULL};
    if (!qd_matches_any(key, matrices) || strstr(key, "layernorm.") || strstr(key, "language_model."))
        return QD_OK;
    const char *name = qd_arena_format(arena, "%.*s._extra_state", (int)(strrchr(key, '.') - key), key);
    QD_NEED(name);
    return qd_py_put(arena, dict, qd_py_new_string(arena, name), qd_py_new(arena, QD_PY_NONE));
}

static qd_status add_share(splitter *s, rank_writer *w, const qd_share *share, rank r) {
    qd_model *model = s->model;
    const char *key = share->name + (s->state ? strlen(MODEL) : 0), *inner_key = key;
    const char *name = qd_arena_format(&s->scratch, "%s%s%s", w->file.prefix, w->lead, key);
    QD_NEED(name);
    uint64_t n_parts = share->is_expert ? s->parallel.etp : s->parallel.tp;
    QD_TRY(qd_add_part(model, name, share->whole, share->cut.split, r.tensor % n_parts, n_parts));
    qd_py *tensor, *dict = w->dict;
    QD_TRY(qd_torch_new_tensor(&w->builder, model->tensors.items[model->tensors.count - 1].parts,
                               w->no_storage, &tensor));
    if (s->state) QD_TRY(descend(&s->scratch, &dict, &inner_key));
    QD_TRY(qd_py_put(&s->scratch, dict, qd_py_new_string(&s->scratch, inner_key), tensor));
    return add_extra_state(&s->scratch, dict, key);
}

static qd_status add_stage(splitter *s, rank_writer *w, rank r, uint64_t stage) {
    QD_NEED(w->dict = qd_torch_new_ordered_dict(&w->builder));
    for (const qd_share *share = s->shares.items; share < s->shares.items + s->shares.count; share++)
        if ((share->stage == stage || share->stage == QD_EVERY_STAGE) &&
            (!share->is_expert || share->expert_rank == r.expert))
            QD_TRY_IN(add_share(s, w, share, r), "tensor '%s'", share->whole->name);
    return QD_OK;
}

static qd_status add_chunks(splitter *s, rank_writer *w, rank r, qd_py **root) {
    qd_arena *arena = &s->scratch;
    QD_NEED(*root = qd_py_new_items(arena, QD_PY_DICT, s->state->items, s->state->count));
    for (uint64_t chunk = 0; chunk < s->parallel.vp; chunk++) {
        QD_NEED(w->lead = s->parallel.vp > 1 ? qd_arena_format(arena, "model%" PRIu64 ".", chunk) : MODEL);
        QD_TRY(add_stage(s, w, r, chunk * s->parallel.pp + r.pipeline));
        QD_TRY(qd_py_put(arena, *root, qd_py_new_text(arena, QD_PY_STRING, w->lead, strlen(w->lead) - 1),
                         w->dict));
    }
    return QD_OK;
}

static qd_status add_rank(splitter *s, rank r) {
    QD_TRY(qd_check_stop());
    qd_arena_free(&s->scratch);
    rank_writer w = {.builder = {.arena = &s->scratch}, .lead = ""};
    QD_NEED(w.no_storage = QD_PY_OF(&s->scratch, QD_PY_PERSISTENT, qd_py_new(&s->scratch, QD_PY_NONE)));
    QD_TRY(name_file(s, r, &w.file));
    qd_text_format(&s->layout, "%s\n", w.file.path);
    qd_py *root = NULL;
    QD_TRY(s->state ? add_chunks(s, &w, r, &root) : add_stage(s, &w, r, r.pipeline));
    const char *form = qd_arena_format(&s->scratch, "%s" QD_TORCH_TREE_ENDING, w.file.form);
    QD_NEED(form);
    return qd_add_pickle_file(s->model, form, root ? root : w.dict);
}

/* The ranks of rank_grid.h, until both grids start over. */
static qd_status add_ranks(splitter *s) {
    const qd_parallel *p = &s->parallel;
    uint64_t n_in_stage = p->tp;
    while (n_in_stage % (p->etp * p->ep)) n_in_stage += p->tp;
    if (n_in_stage * p->pp > QD_MAX_RANK_FILES)
        return qd_fail("it passes the limit of %d rank folders; leave --parallel out for a checkpoint that "
                       "loads at any size",
                       QD_MAX_RANK_FILES);
    for (uint64_t stage = 0; stage < p->pp; stage++)
        for (uint64_t i = 0; i < n_in_stage; i++)
            QD_TRY(add_rank(s, (rank){.tensor = i % p->tp, .pipeline = stage, .expert = i / p->etp % p->ep}));
    QD_TRY(qd_text_status(&s->layout));
    return qd_add_side_text(s->model, QD_NEMO_LAYOUT_FILE, &s->layout);
}

static qd_status move_tensors_aside(splitter *s) {
    qd_model *model = s->model;
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++)
        if (t->checksums && t->tied_to == QD_UNTIED) QD_APPEND(model->replaced, *t);
    s->whole.tensors = model->tensors;
    memset(&model->tensors, 0, sizeof model->tensors);
    model->n_elements = 0;
    return QD_OK;
}

static qd_status read_config(splitter *s) {
    const qd_parallel *p = &s->parallel;
    if (qd_py_get(s->state, "args")) return qd_config_read_arguments(&s->config, s->state);
    if (s->state) return qd_config_read_json(&s->config, s->model);
    if (p->ep > 1 || p->vp > 1 || p->first_layers || p->last_layers || (p->etp && p->etp != p->tp))
        return qd_fail(
            "NeMo's rank folders are written only with tp and pp; use --to megatron, or leave --parallel "
            "out for a checkpoint that loads at any size");
    const qd_side_file *yaml = qd_model_find_file(s->model, QD_NEMO_CONFIG);
    return yaml ? qd_config_read_yaml(&s->config, yaml) : qd_fail("it has no " QD_NEMO_CONFIG);
}

static qd_status split(splitter *s) {
    qd_model *model = s->model;
    QD_TRY(read_config(s));
    bool was_in_ranks = qd_has_rank_files(model);
    if (was_in_ranks) QD_TRY(qd_nemo_merge_like(model, NULL));
    QD_TRY(drop_extra_state(model));
    QD_TRY(add_prefix(s));
    QD_TRY(respell(s, was_in_ranks));
    QD_TRY(share_out(s, was_in_ranks));
    if (qd_py_get(s->state, "args")) QD_TRY(edit_arguments(s));
    if (!s->state) QD_TRY(edit_yaml(s));
    QD_TRY(drop_stale_files(model));
    if (s->state) QD_TRY(add_tracker(s));
    QD_TRY(move_tensors_aside(s));
    QD_TRY(add_ranks(s));
    return qd_names_check_unique(model);
}

qd_status qd_split_ranks(qd_model *model, qd_parallel parallel, qd_py *state) {
    splitter s = {.model = model, .parallel = parallel, .state = state, .base = ""};
    qd_status status = split(&s);
    qd_model_free(&s.whole);
    qd_config_free(&s.config);
    free(s.shares.items);
    qd_text_free(&s.layout);
    qd_text_free(&s.text);
    qd_arena_free(&s.scratch);
    return status;
}
