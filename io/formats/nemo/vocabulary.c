/* Megatron pads the vocabulary to a multiple of make_vocab_size_divisible_by times the tensor ranks, and
 * works that out again from its tokenizer when it loads. */
#include "vocabulary.h"

#include "arithmetic.h"
#include "hf_config.h"
#include "json_text.h"
#include "parallel.h"
#include "rank_settings.h"
#include "settings.h"
#include "tensor_parallel.h"
#include "tensors.h"

static bool is_table(const qd_tensor *tensor) {
    return (tensor->n_dims == 1 || tensor->n_dims == 2) && qd_has_vocabulary_rows(tensor->name);
}

static qd_status resize(qd_arena *arena, const qd_tensor *table, uint64_t n_rows, qd_tensor *resized) {
    qd_extent extent = table->n_dims == 2 ? (qd_extent){n_rows, table->shape[1]} : (qd_extent){1, n_rows};
    if (n_rows > table->shape[0]) return qd_tensor_pad(arena, table, extent, 0, resized);
    qd_view rows = qd_run_view(0, n_rows);
    return qd_tensor_pick_rows(arena, table, &rows, (uint64_t[]){n_rows, extent.n_cols}, table->n_dims,
                               resized);
}

qd_status qd_resize_vocabulary(qd_model *model, uint64_t n_rows) {
    for (qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        if (!is_table(t) || t->shape[0] == n_rows) continue;
        qd_tensor resized;
        QD_TRY_IN(resize(&model->arena, t, n_rows, &resized), "tensor '%s'", t->name);
        QD_TRY(qd_model_substitute(model, t, resized));
    }
    return QD_OK;
}

/* Megatron's own vocab_size may be short of its tokenizer's, so rows are cut only if config.json agrees. */
static qd_status find_token_count(const qd_model *model, const qd_model_config *config, uint64_t *n_tokens) {
    json_object *json;
    QD_TRY(qd_load_json_file(model, QD_HF_CONFIG, &json));
    *n_tokens = qd_config_count(config, "", "vocab_size");
    if (qd_setting(json, "vocab_size", 0) != (double)*n_tokens) *n_tokens = 0;
    json_object_put(json);
    return QD_OK;
}

qd_status qd_choose_padding(const qd_model *model, const qd_model_config *config, uint64_t n_tensor_ranks,
                            qd_padding *padding) {
    *padding = (qd_padding){.divisor = qd_config_count(config, "", QD_VOCABULARY_MULTIPLE)};
    uint64_t n_rows = 0, n_tokens;
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        if (is_table(t) && n_rows && t->shape[0] != n_rows) return QD_OK;
        if (is_table(t)) n_rows = t->shape[0];
    }
    uint64_t old_multiple = padding->divisor * qd_max(1, qd_config_count(config, "", QD_TENSOR_RANKS));
    uint64_t multiple = padding->divisor * n_tensor_ranks;
    if (old_multiple == 0 || n_rows % old_multiple || qd_config_count(config, "", "override_vocab_size"))
        return QD_OK;
    QD_TRY(find_token_count(model, config, &n_tokens));
    if (n_tokens && qd_round_up(n_tokens, old_multiple) == n_rows) {
        padding->n_rows = qd_round_up(n_tokens, multiple);
        return QD_OK;
    }
    /* A multiple of the old multiple gives the same rows from any tokenizer that gave the old ones. */
    uint64_t common = old_multiple;
    while (common % multiple) common += old_multiple;
    *padding = (qd_padding){.n_rows = qd_round_up(n_rows, common), .divisor = common / n_tensor_ranks};
    return QD_OK;
}
