#include "rank_grid.h"

#include "arithmetic.h"
#include "experts.h"
#include "rank_settings.h"
#include "stages.h"

#include <inttypes.h>
#include <string.h>

static const qd_tensor *find_match(const qd_model *model, size_t first, size_t end,
                                   const char *const *globs) {
    for (size_t i = first; i < end; i++)
        if (qd_matches_any(model->tensors.items[i].name, globs)) return &model->tensors.items[i];
    return NULL;
}

/* The second number of mp_rank_TT_NNN is the pipeline rank if there are stages, and else the expert rank. */
static bool counts_expert_ranks(const qd_model *model, const qd_rank_file *first,
                                const qd_model_config *config) {
    static const char *const last_norm[] = {"*.decoder.final_layernorm.weight", NULL};
    static const char *const router[] = {"*.router.weight", NULL};
    uint64_t n_stages = qd_config_count(config, "", QD_PIPELINE_RANKS);
    uint64_t n_expert_ranks = qd_config_count(config, "", QD_EXPERT_RANKS);
    if (n_stages || n_expert_ranks) return n_stages <= 1 && n_expert_ranks > 1;
    return find_match(model, first->first, first->end, last_norm) &&
           find_match(model, first->first, first->end, router);
}

/* By default the experts are cut like the rest. Without the setting, an expert's shape may say otherwise. */
static uint64_t count_expert_tensor_ranks(const qd_model *model, const qd_model_config *config,
                                          uint64_t n_tensor_ranks) {
    static const char *const second_matrix[] = {"*" QD_SEQUENTIAL_EXPERTS "0.linear_fc2.weight",
                                                "*" QD_GROUPED_EXPERTS "2.weight0", NULL};
    uint64_t count = qd_config_count(config, "", QD_EXPERT_TENSOR_RANKS);
    if (count) return count;
    const qd_tensor *matrix = find_match(model, 0, model->tensors.count, second_matrix);
    if (matrix && matrix->n_dims == 2 && matrix->shape[1])
        count = qd_config_count(config, "", "moe_ffn_hidden_size") / matrix->shape[1];
    return count && n_tensor_ranks % count == 0 ? count : n_tensor_ranks;
}

static qd_status check_size(const qd_model_config *config, const char *key, uint64_t n_found) {
    uint64_t n_expected = qd_config_count(config, "", key);
    if (n_expected == 0 || n_expected == n_found) return QD_OK;
    return qd_fail("%s is %" PRIu64 " in %s, but the rank folders show %" PRIu64, key, n_expected,
                   config->label, n_found);
}

static qd_status check_against_config(const qd_model *model, const qd_rank_grid *grid,
                                      const qd_model_config *config) {
    static const char *const before_core[] = {"*.query_key_value.*", "*.key_value.*", NULL};
    QD_TRY(check_size(config, QD_TENSOR_RANKS, grid->n_tensor_ranks));
    QD_TRY(check_size(config, QD_PIPELINE_RANKS, grid->n_pipeline_ranks));
    QD_TRY(check_size(config, QD_EXPERT_RANKS, grid->n_expert_ranks));
    if (grid->n_pipeline_ranks > 1) QD_TRY(check_size(config, QD_VIRTUAL_STAGES, qd_max(grid->n_chunks, 1)));
    if (grid->dense[0]->is_megatron_lm && grid->n_tensor_ranks > 1 &&
        qd_config_count(config, "", "checkpoint_version") < 2 &&
        find_match(model, 0, model->tensors.count, before_core))
        return qd_fail("it has no checkpoint_version of 2 or more, so its QKV rows may be in an older order");
    if (grid->n_expert_ranks > 1 && qd_config_is(config, "", "moe_extended_tp", true))
        return qd_fail(
            "moe_extended_tp cuts each expert among the expert ranks too, which qdist does not join");
    return QD_OK;
}

static void measure(const qd_model *model, const qd_rank_files *ranks, const qd_model_config *config,
                    qd_rank_grid *grid) {
    bool has_no_stages = counts_expert_ranks(model, ranks->files, config);
    for (qd_rank_file *file = ranks->files; file < ranks->files + ranks->count; file++) {
        if (has_no_stages && file->is_ambiguous) {
            file->expert_rank = file->pipeline_rank;
            file->pipeline_rank = 0;
        }
        file->is_ambiguous = false;
        grid->n_tensor_ranks = qd_max(grid->n_tensor_ranks, file->tensor_rank + 1);
        grid->n_pipeline_ranks = qd_max(grid->n_pipeline_ranks, file->pipeline_rank + 1);
        grid->n_expert_ranks = qd_max(grid->n_expert_ranks, file->expert_rank + 1);
        for (size_t i = file->first; i < file->end; i++)
            grid->n_chunks =
                qd_max(grid->n_chunks, qd_chunk_of(model->tensors.items[i].name + strlen(file->prefix)) + 1);
    }
    grid->n_expert_tensor_ranks = count_expert_tensor_ranks(model, config, grid->n_tensor_ranks);
}

/* Of several files with the same part, the first counts. With too few files, a gap turns up within the first
 * count + 1 places. */
static qd_status place(qd_model *model, const qd_rank_files *ranks, uint64_t n_stages, uint64_t n_sets,
                       uint64_t n_parts, const qd_rank_file ***places) {
    const qd_rank_file **files;
    QD_NEW(&model->arena, files, ranks->count + 1);
    for (const qd_rank_file *file = ranks->files; file < ranks->files + ranks->count; file++) {
        uint64_t i = (file->pipeline_rank * n_sets + file->expert_rank % n_sets) * n_parts +
                     file->tensor_rank % n_parts;
        if (i <= ranks->count && !files[i]) files[i] = file;
    }
    *places = files;
    for (uint64_t i = 0; i < n_stages * n_sets * n_parts; i++) {
        if (files[i]) continue;
        if (n_sets == 1)
            return qd_fail("the folder of tensor rank %" PRIu64 " and pipeline rank %" PRIu64 " is missing",
                           i % n_parts, i / n_parts);
        return qd_fail("the folder with part %" PRIu64 " of the experts of expert rank %" PRIu64
                       " in pipeline rank %" PRIu64 " is missing",
                       i % n_parts, i / n_parts % n_sets, i / n_parts / n_sets);
    }
    return QD_OK;
}

static qd_status check_distinct(const qd_rank_files *ranks) {
    for (const qd_rank_file *a = ranks->files; a < ranks->files + ranks->count; a++)
        for (const qd_rank_file *b = ranks->files; b < a; b++)
            if (a->tensor_rank == b->tensor_rank && a->pipeline_rank == b->pipeline_rank &&
                a->expert_rank == b->expert_rank)
                return qd_fail("'%s' and '%s' are the same rank", b->path, a->path);
    return QD_OK;
}

qd_status qd_rank_grid_arrange(qd_model *model, const qd_rank_files *ranks, const qd_model_config *config,
                               qd_rank_grid *grid) {
    *grid = (qd_rank_grid){0};
    measure(model, ranks, config, grid);
    QD_TRY(check_distinct(ranks));
    QD_TRY(place(model, ranks, grid->n_pipeline_ranks, 1, grid->n_tensor_ranks, &grid->dense));
    QD_TRY(check_against_config(model, grid, config));
    if (grid->n_tensor_ranks % grid->n_expert_tensor_ranks)
        return qd_fail(QD_EXPERT_TENSOR_RANKS
                       " is %" PRIu64 ", which does not divide the %" PRIu64
                       " tensor ranks, so processes with different experts' parts saved into one folder",
                       grid->n_expert_tensor_ranks, grid->n_tensor_ranks);
    return place(model, ranks, grid->n_pipeline_ranks, grid->n_expert_ranks, grid->n_expert_tensor_ranks,
                 &grid->experts);
}

qd_holders qd_holders_of(const qd_rank_grid *grid, uint64_t pipeline_rank, uint64_t expert_rank,
                         bool is_expert) {
    if (!is_expert)
        return (qd_holders){grid->dense + pipeline_rank * grid->n_tensor_ranks, grid->n_tensor_ranks};
    uint64_t set = pipeline_rank * grid->n_expert_ranks + expert_rank;
    return (qd_holders){grid->experts + set * grid->n_expert_tensor_ranks, grid->n_expert_tensor_ranks};
}
