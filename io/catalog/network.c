/* From any source to the plain weights of its language model, by the steps of a conversion to GGUF. */
#include "catalog.h"

#include "formula.h"
#include "gguf.h"
#include "guess.h"
#include "hf_config.h"
#include "hf_folder.h"
#include "llama_cpp.h"
#include "prequantized.h"
#include "spare.h"
#include "tie.h"
#include "translate.h"
#include "wrappers.h"

static qd_status lift_to_hf_dialect(qd_source_options options, qd_model *model) {
    static const qd_recipe keeps_all = {0};
    options.merges_adapter_beside = true;
    /* For GGUF a trainer's state needs no towers, but a GGUF file would stay as it is. */
    const qd_format *target = qd_is_from_gguf(model) ? &qd_format_hf : &qd_format_gguf;
    return qd_source_lift(model, target, &options, &keeps_all);
}

static qd_status read_settings(json_object *config, qd_settings *settings) {
    const qd_family *family = qd_family_of(config);
    if (!family)
        return qd_fail("its model_type is not among those that `qdist families` lists; if llama.cpp runs it, "
                       "use llama-imatrix and llama-perplexity on a GGUF of it");
    QD_TRY(qd_read_settings(settings, family, config));
    QD_TRY(qd_check_predicts_tokens(settings));
    return qd_read_decoder_settings(settings);
}

static qd_status check_head(const qd_settings *settings, const qd_model *model) {
    if (qd_has(settings, QD_IS_TIED) || qd_find_weight(settings->family, model, QD_ROLE_HEAD) != QD_NO_TENSOR)
        return QD_OK;
    return qd_fail("it has no %s, and " QD_HF_CONFIG " does not set tie_word_embeddings, so it gives no "
                   "logits; give the whole model",
                   qd_name_of_weight(settings->family, QD_ROLE_HEAD).text);
}

static qd_status check_type(const qd_settings *settings, const qd_tensor *tensor) {
    const qd_decoder *decoder = settings->family->decoder;
    bool is_table = decoder && tensor->identity.role == decoder->formula.experts.table;
    if (is_table ? tensor->dtype == QD_I32 || tensor->dtype == QD_I64 : !qd_dtype_is_integer(tensor->dtype))
        return QD_OK;
    return qd_fail("tensor '%s': qdist cannot compute with its type, %s; start from the float model",
                   tensor->name, qd_dtype_name(tensor->dtype));
}

/* A further head, such as a trainer's for values, changes no logit. */
static qd_status check_unused(const qd_settings *settings, const qd_tensor *tensor) {
    qd_identity guess = qd_guess_identity(tensor->name, tensor->n_dims);
    bool may_count = guess.has_layer || guess.role == QD_ROLE_HEAD || guess.role == QD_ROLE_EMBEDDING ||
                     qd_parse_name(settings->family->hf, tensor->name).role;
    if (!may_count || guess.is_recomputed || guess.is_static_scale || qd_spare_kind_of(settings, tensor))
        return QD_OK;
    return qd_fail("tensor '%s': a %s model of this " QD_HF_CONFIG " has no place for it, so qdist would "
                   "compute without it; if that is right, convert the model with --exclude first",
                   tensor->name, settings->family->model_type);
}

static qd_status make_plain(const qd_settings *settings, qd_model *model) {
    QD_TRY(qd_refuse_packed_tensors(model));
    QD_TRY(qd_refuse_unmerged_adapter(model));
    QD_TRY(qd_remove_wrappers(model, true));
    QD_TRY(check_head(settings, model));
    QD_TRY(qd_tie_head(settings, false, model));
    return qd_lift(settings, settings->family->hf, model);
}

static qd_status lift(json_object *config, bool is_plain, qd_model *model) {
    qd_settings settings;
    if (!config)
        return qd_fail("it has no " QD_HF_CONFIG ", so its computation is unknown; give the Hugging Face "
                       "folder, name one with --like, or give a GGUF file");
    QD_TRY_IN(read_settings(config, &settings), QD_HF_CONFIG);
    if (!is_plain) QD_TRY(make_plain(&settings, model));
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++)
        QD_TRY(t->identity.is_known ? check_type(&settings, t) : check_unused(&settings, t));
    return QD_OK;
}

static qd_status open_network(const char *path, const qd_source_options *options, qd_model *model) {
    json_object *config = NULL;
    QD_TRY(qd_source_open(path, model));
    QD_TRY(qd_source_interpret(model, options));
    bool is_plain = qd_is_from_gguf(model) && !options->like && options->adapters.count == 0;
    if (!is_plain) QD_TRY(lift_to_hf_dialect(*options, model));
    QD_TRY(qd_source_unpack(model, (qd_wishes){.all = QD_JOIN}));
    if (is_plain) QD_TRY_IN(qd_gguf_lift_to_plain(model), "%s", path);
    qd_status status = qd_load_json_file(model, QD_HF_CONFIG, &config);
    if (status == QD_OK) status = lift(config, is_plain, model);
    json_object_put(config);
    QD_TRY_IN(status, "%s", path);
    return QD_OK;
}

qd_status qd_open_network(const char *path, const qd_source_options *options, qd_model *model) {
    return qd_unless_stopped(open_network(path, options, model));
}
