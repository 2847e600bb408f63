#include "rank_grid.h"

#include "arithmetic.h"
#include "stages.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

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
    qd_side_file spliced = {original->name, text.length};
    if (status == QD_OK) spliced.bytes = qd_arena_copy(&model->arena, text.data, text.length);
    qd_text_free(&text);
    QD_TRY(status);
    QD_NEED(spliced.bytes);
    model->files.items[original - model->files.items] = spliced;
    return QD_OK;
}
