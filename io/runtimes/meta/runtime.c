/* Lifting a model that has Meta's names, in any format: Meta's and Mistral's releases, and what torchtitan
 * saves. The names do not tell whether a head's rows are paired, so the config's family decides. */
#include "runtime.h"

#include "file.h"
#include "hf_config.h"
#include "meta.h"
#include "meta_dialects.h"
#include "params.h"
#include "tensors.h"
#include "training.h"
#include "translate.h"

#include <string.h>

typedef struct {
    qd_model *model;
    json_object *params, *config;
    qd_settings settings;
} lifter;

static bool has_name(const qd_model *model, const char *const *globs) {
    for (size_t i = 0; i < model->tensors.count; i++)
        if (qd_matches_any(model->tensors.items[i].name, globs)) return true;
    return false;
}

/* A Hugging Face model with code of its own may have these names too. */
static bool is_in_dialect(const qd_model *model) {
    if (qd_model_find_file(model, QD_HF_CONFIG) && !qd_model_find_file(model, QD_META_PARAMS) &&
        qd_starts_with(model->source_format, "hf"))
        return false;
    return has_name(model, QD_WORDS("*tok_embeddings.weight")) &&
           has_name(model,
                    QD_WORDS("*layers.*attention.*wq.weight", "*layers.*attention.qkv_linear.wqkv.weight",
                             "*layers.*attention.wq_a.weight"));
}

static qd_status drop_unused(qd_model *model) {
    const char *const *recomputed =
        QD_WORDS("*rope.freqs", "freqs_cis", "rope_cache", "*.tokens_per_expert*");
    bool *is_dropped;
    QD_NEW(&model->arena, is_dropped, model->tensors.count);
    qd_mention predictors = {0};
    for (size_t i = 0; i < model->tensors.count; i++) {
        const char *name = model->tensors.items[i].name;
        bool predicts = qd_starts_with(name, "mtp_layers.");
        if (predicts) qd_mention_add(&predictors, name);
        is_dropped[i] = predicts || qd_matches_any(name, recomputed);
    }
    QD_TRY(qd_model_drop(model, is_dropped));
    return qd_mention_note(&predictors, model, "left out, since only speculative decoding uses them");
}

/* vLLM would take it for a sign of Mistral's names. */
static void drop_params(qd_model *model) {
    size_t n_kept = 0;
    for (size_t i = 0; i < model->files.count; i++)
        if (strcmp(model->files.items[i].name, QD_META_PARAMS) != 0)
            model->files.items[n_kept++] = model->files.items[i];
    model->files.count = n_kept;
}

static qd_status read_settings(lifter *l, const qd_model *like) {
    QD_TRY(qd_load_json_file(l->model, QD_META_PARAMS, &l->params));
    const json_object *params = qd_meta_settings(l->params);
    if (!like && !qd_model_find_file(l->model, QD_HF_CONFIG)) {
        if (!params)
            return qd_fail("it has Meta's or torchtitan's names, and no config; give the folder that has "
                           "its " QD_META_PARAMS ", or " QD_NAME_LIKE);
        QD_TRY(qd_add_meta_config(l->model, params));
    }
    QD_TRY(qd_load_json_file(like ? like : l->model, QD_HF_CONFIG, &l->config));
    const qd_family *family = qd_family_of(l->config);
    if (!qd_meta_dialect_of(family))
        return qd_fail(
            "qdist translates Meta's and torchtitan's names only for Llama, Mistral, Qwen3, DeepSeek "
            "and gpt-oss, and config.json is of another model; write a .safetensors file, which "
            "keeps the names");
    QD_TRY_IN(qd_read_settings(&l->settings, family, l->config), QD_HF_CONFIG);
    if (!qd_json_get_flag(l->config, "rope_interleave", true))
        return qd_fail("its rope turns adjacent rows, and config.json turns rope_interleave off; mend that");
    return params ? qd_check_meta_params(params, &l->settings) : QD_OK;
}

/* What is left would pass for a tower under Hugging Face's names. */
static qd_status refuse_towers(const lifter *l) {
    for (size_t i = 0; qd_is_wrapper(l->config) && i < l->model->tensors.count; i++) {
        const qd_tensor *tensor = &l->model->tensors.items[i];
        if (!tensor->identity.is_known && !qd_is_trainers_tensor(tensor))
            return qd_fail("tensor '%s': qdist translates only the language model from these names; use the "
                           "model's Hugging Face folder",
                           tensor->name);
    }
    return QD_OK;
}

/* torchtitan gives the gate and the up projection an axis of 2. Without it, nothing tells their order. */
static qd_status join_halves(qd_model *model, qd_tensor *tensor) {
    if (!qd_matches_any(tensor->name, QD_WORDS("layers.*.w13.weight", "layers.*.w13.bias"))) return QD_OK;
    size_t axis = strstr(tensor->name, ".routed_experts.") != NULL;
    size_t n_dims = axis + 1 + qd_ends_with(tensor->name, ".weight");
    if (tensor->n_dims != n_dims + 1 || tensor->shape[axis] != 2)
        return qd_fail(
            "tensor '%s': it does not have the shape that torchtitan 0.4 gives it; have torchtitan save "
            "it in Hugging Face's format",
            tensor->name);
    uint64_t shape[QD_MAX_AXES] = {tensor->shape[0]};
    memcpy(shape + axis, tensor->shape + axis + 1, (n_dims - axis) * sizeof *shape);
    shape[axis] *= 2;
    qd_tensor joined;
    QD_TRY(qd_tensor_reshape(&model->arena, tensor, shape, n_dims, &joined));
    return qd_model_substitute(model, tensor, joined);
}

static qd_status translate(lifter *l, const qd_model *like) {
    qd_model *model = l->model;
    QD_TRY(read_settings(l, like));
    drop_params(model);
    QD_TRY(drop_unused(model));
    for (size_t i = 0; i < model->tensors.count; i++) {
        QD_TRY(qd_respell_meta_name(&model->arena, &model->tensors.items[i].name));
        QD_TRY(join_halves(model, &model->tensors.items[i]));
    }
    const qd_family *family = l->settings.family;
    QD_TRY(qd_lift(&l->settings, qd_meta_dialect_of(family), model));
    QD_TRY(refuse_towers(l));
    QD_TRY(qd_lower(&l->settings, family->hf, model));
    QD_TRY(qd_take_aliases(family->hf, model));
    return qd_names_check_unique(model);
}

static qd_status lift(qd_model *model, const qd_model *like) {
    lifter l = {.model = model};
    qd_status status = translate(&l, like);
    json_object_put(l.params);
    json_object_put(l.config);
    return status;
}

const qd_runtime qd_runtime_meta = {
    .format = &qd_format_meta,
    .is_in_dialect = is_in_dialect,
    .nested_names = &qd_meta_names,
    .lift = lift,
    .is_trainer = true,
};
