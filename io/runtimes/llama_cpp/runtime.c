/* From a Hugging Face model to the tensors and entries of a GGUF file.
 *
 * The family's tables lift the tensors and lower them to GGUF's dialect. They keep their names, and GGUF's
 * become their aliases. The side files give way to one of entries: settings, sampling and tokenizer.
 *
 * `verify` lowers the original in the same way, and finds each tensor's counterpart by its alias. */
#include "runtime.h"
#include "architecture.h"
#include "arithmetic.h"
#include "factors.h"
#include "file.h"
#include "hf_config.h"
#include "llama_cpp.h"
#include "names.h"
#include "prequantized.h"
#include "recall.h"
#include "tensors.h"
#include "tie.h"
#include "tokenizer.h"
#include "translate.h"
#include "wrappers.h"

#include <stdlib.h>

#define NO_HEAD "it has no head, so it gives embeddings and no text; choose llama.cpp's --pooling"

/* T5 saves its one embedding under up to three names. */
static qd_status keep_one_embedding(const qd_llm *llm, qd_model *model) {
    if (!llm->settings.family->repeats_embedding) return QD_OK;
    size_t kept = qd_find_weight(llm->settings.family, model, QD_ROLE_EMBEDDING);
    if (kept == QD_NO_TENSOR) return QD_OK;
    bool *is_replaced;
    QD_NEW(&model->arena, is_replaced, model->tensors.count);
    for (size_t i = 0; i < kept; i++)
        is_replaced[i] = qd_is_weight_of(
            qd_parse_name(llm->settings.family->hf, model->tensors.items[i].name), QD_ROLE_EMBEDDING);
    return qd_model_replace(model, is_replaced);
}

/* A tensor that the architecture has no place for is left without an alias. */
static qd_status map_tensors(const qd_llm *llm, qd_model *model) {
    QD_TRY(qd_refuse_packed_tensors(model));
    /* Most architectures take the embedding for a head that is not there. The others get it twice. */
    QD_TRY(qd_tie_head(&llm->settings, llm->architecture->logits_from == QD_HEAD_ONLY, model));
    QD_TRY(keep_one_embedding(llm, model));
    qd_settings settings = llm->settings;
    if (llm->architecture->logits_from == QD_EMBEDDING_ONLY) settings.values[QD_HAS_HEAD] = false;
    QD_TRY(qd_lift(&settings, settings.family->hf, model));
    QD_TRY(qd_llm_leave_out(llm, model));
    QD_TRY(qd_lower(&settings, llm->architecture->dialect, model));
    return qd_llm_add_rope_factors(llm, model);
}

/* The embedding may stand in for the head of a model that ties the two, or that gives only embeddings. */
static qd_status check_head(const qd_llm *llm, qd_model *model, qd_pooling pooling) {
    const qd_settings *settings = &llm->settings;
    if (llm->architecture->logits_from == QD_NO_LOGITS)
        return pooling ? QD_OK : qd_model_note(model, NO_HEAD);
    bool can_do_without = qd_has(settings, QD_IS_TIED) || pooling || qd_is_base_model(settings);
    if (!can_do_without && llm->architecture->logits_from == QD_EMBEDDING_ONLY)
        return qd_fail(QD_HF_CONFIG
                       " does not set tie_word_embeddings, and llama.cpp's %s always takes the embedding "
                       "for the head; " QD_SERVE_AS_HF,
                       llm->architecture->name);
    size_t head = qd_find_weight(llm->settings.family, model, QD_ROLE_HEAD);
    if (head != QD_NO_TENSOR) {
        model->tensors.items[head].is_spare =
            can_do_without && llm->architecture->logits_from != QD_HEAD_ONLY;
        return QD_OK;
    }
    if (!can_do_without)
        return qd_fail("it has no %s, and " QD_HF_CONFIG
                       " does not set tie_word_embeddings; give the whole model, or for embeddings alone "
                       "name %s in its architectures",
                       qd_name_of_weight(settings->family, QD_ROLE_HEAD).text,
                       settings->family->base_class ? settings->family->base_class : "its base class");
    return qd_has(settings, QD_IS_TIED) || pooling ? QD_OK : qd_model_note(model, NO_HEAD);
}

static qd_status translate(qd_llm *llm, qd_model *model, const qd_format_options *options, qd_text *entries) {
    qd_pooling pooling;
    QD_TRY(qd_llm_read(llm, model));
    qd_key betas = qd_key_for(llm->architecture->name, "rope.scaling.yarn_beta_");
    for (size_t i = 0; i < options->entries.count; i++)
        llm->is_run_with_betas |= qd_starts_with(options->entries.items[i], betas.text);
    QD_TRY(qd_llm_check(llm));
    QD_TRY(qd_read_pooling(model, llm->config, &pooling));
    if (!pooling && qd_has(&llm->settings, QD_N_LABELS)) pooling = QD_POOLING_RANK;
    qd_status status = check_head(llm, model, pooling);
    if (status == QD_OK) status = map_tensors(llm, model);
    /* Wrappers matter only if tensors are missing: a whole model may lie beside a wrapped copy. */
    if (status != QD_OK) QD_TRY(qd_refuse_wrappers(model));
    QD_TRY(status);
    QD_TRY(qd_llm_describe(llm, model, entries));
    QD_TRY(qd_add_factor_tensors(model, llm->architecture->name));
    if (pooling)
        qd_gguf_put_count(entries, qd_key_for(llm->architecture->name, "pooling_type").text, pooling);
    QD_TRY(qd_describe_sampling(model, llm->config, qd_count_of(&llm->settings, QD_CONTEXT), entries));
    QD_TRY(qd_describe_tokenizer(model, llm->config, qd_count_of(&llm->settings, QD_VOCABULARY),
                                 options->pre_tokenizer, entries));
    return QD_OK;
}

static qd_status load_entries(qd_model *model, const qd_format_options *options, qd_text *entries) {
    if (options->pre_tokenizer)
        return qd_fail_usage(
            "--pre-tokenizer is for a Hugging Face folder, and a GGUF file has its own; drop it, "
            "or use --set tokenizer.ggml.pre=NAME");
    const qd_side_file *file = qd_model_find_file(model, QD_GGUF_ENTRIES_FILE);
    if (!file) return qd_fail("it has lost its GGUF settings; " QD_DAMAGED);
    QD_TRY(qd_side_file_load(file, entries));
    return qd_add_factor_tensors(model, NULL);
}

static qd_status lower(qd_model *model, const qd_format_options *options) {
    qd_llm llm = {0};
    qd_text entries = {0};
    qd_status status = qd_is_from_gguf(model) ? load_entries(model, options, &entries)
                                              : translate(&llm, model, options, &entries);
    if (status == QD_OK) status = qd_override_entries(model, options, &entries);
    model->files.count = 0;
    if (status == QD_OK) status = qd_add_side_text(model, QD_GGUF_ENTRIES_FILE, &entries);
    json_object_put(llm.config);
    qd_text_free(&entries);
    return status;
}

/* What stands for each of the original's tensors. */
static qd_status find_counterparts(qd_model *model, const qd_names *names, const qd_model *original,
                                   qd_model *found) {
    for (size_t i = 0; i < original->tensors.count; i++) {
        const qd_tensor *wanted = &original->tensors.items[i],
                        *stored = wanted->alias ? qd_names_find(names, wanted->alias) : NULL;
        if (!stored) continue;
        qd_tensor tensor = *stored;
        if (wanted->identity.has_expert)
            QD_TRY_IN(qd_tensor_take_entry(&model->arena, stored, wanted->identity.expert, &tensor),
                      "tensor '%s'", stored->name);
        tensor.name = wanted->name;
        QD_APPEND(found->tensors, tensor);
    }
    return QD_OK;
}

static qd_status align(qd_model *model, qd_model *original) {
    if (qd_is_from_gguf(original) || !qd_model_find_file(original, QD_HF_CONFIG)) return QD_OK;
    qd_llm llm = {0};
    qd_names names = {0};
    qd_model found = {0};
    qd_status status = qd_llm_read(&llm, original);
    if (status == QD_OK) status = qd_remove_wrappers(original, true);
    if (status == QD_OK) status = map_tensors(&llm, original);
    if (status != QD_OK) qd_prefix_message("--against %s", original->path);
    if (status == QD_OK) status = qd_names_index(model, &names);
    if (status == QD_OK) status = find_counterparts(model, &names, original, &found);
    uint64_t n_elements = 0;
    for (size_t i = 0; i < found.tensors.count; i++)
        n_elements += qd_tensor_elements(&found.tensors.items[i]);
    if (status == QD_OK && n_elements != model->n_elements)
        status = qd_fail("it has tensors that %s lacks; give --against the checkpoint that it was made from",
                         original->path);
    json_object_put(llm.config);
    qd_names_free(&names);
    free(model->tensors.items);
    model->tensors = found.tensors;
    return status;
}

const qd_runtime qd_runtime_llama_cpp = {
    .format = &qd_format_gguf,
    .is_in_dialect = qd_is_from_gguf,
    .lift = qd_gguf_lift,
    .lower = lower,
    .amend = qd_gguf_amend,
    .approve = qd_gguf_approve,
    .align = align,
    .presets = qd_gguf_presets,
    .takes_entries = true,
    .takes_families = true,
    .takes_text_only = true,
    .needs_values = true,
    .lowers_new_names = true,
    .only_rounds = true,
};
