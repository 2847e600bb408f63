/* From a GGUF file to a Hugging Face model. Several families may share an architecture, so each is tried
 * until one has a config that gives the file's entries. Its tables then lift the tensors and lower them to
 * Hugging Face's dialect, and the entries give way to a folder's side files. */
#include "recall.h"

#include "arithmetic.h"
#include "file.h"
#include "hf_config.h"
#include "llama_cpp.h"
#include "names.h"
#include "tokenizer.h"
#include "translate.h"

#include <string.h>

#define WAY_OUT "for its tensors under GGUF's names, write a .safetensors file"

typedef struct {
    qd_model *model;
    qd_text entries, config;
    json_object *own; /* the entries of the architecture */
    qd_llm llm;
    bool keeps_plain;
    int closeness; /* how far the last family came: the best one explains a refusal */
} restorer;

static qd_status try_family(restorer *r, const qd_family *family, const qd_architecture *architecture) {
    if (family->text_family) {
        family = family->text_family;
        architecture = family->gguf;
    }
    json_object_put(r->llm.config);
    r->llm =
        (qd_llm){.settings = {.family = family}, .architecture = architecture, .is_run_with_betas = true};
    r->closeness = 0;
    QD_TRY(qd_recall_config(&r->llm, r->model, r->own));
    QD_TRY(qd_recall_token_ids(&r->entries, &(qd_settings){.config = r->llm.config}));
    /* Reading adds the family's defaults, which the file does without. */
    r->config.length = 0;
    qd_json_add_file(&r->config, r->llm.config);
    QD_TRY(qd_read_settings(&r->llm.settings, family, r->llm.config));
    QD_TRY(qd_llm_check(&r->llm));
    r->closeness++;
    return qd_check_recalled(&r->llm, r->own);
}

/* transformers has no use for prediction layers, and llama.cpp counts them among the others. */
static qd_status open_entries(restorer *r, const char *architecture) {
    QD_TRY(qd_read_own_entries(&r->entries, architecture, &r->own));
    double n_layers =
        qd_json_get_number(r->own, "block_count", 0) - qd_json_get_number(r->own, "nextn_predict_layers", 0);
    json_object_set_double(json_object_object_get(r->own, "block_count"), n_layers);
    json_object_object_del(r->own, "nextn_predict_layers");
    return QD_OK;
}

static const qd_architecture *architecture_of(const qd_family *family, qd_gguf_bytes name) {
    if (qd_gguf_equals(name, family->gguf->name)) return family->gguf;
    return family->gguf_fallback && qd_gguf_equals(name, family->gguf_fallback->name) ? family->gguf_fallback
                                                                                      : NULL;
}

/* qdist starts general.name with the family, so that one is tried first. */
static qd_status find_family(restorer *r) {
    qd_gguf_bytes architecture = qd_gguf_find_entry(&r->entries, "general.architecture").value;
    qd_gguf_bytes name = qd_gguf_find_entry(&r->entries, "general.name").value;
    const char *dash = name.length ? memrchr(name.data, '-', name.length) : NULL, *cause = NULL;
    name.length = dash ? (uint64_t)(dash - name.data) : 0;
    int closest = -1;
    unsigned long n_failures = qd_count_system_failures();
    for (int is_named = 1; is_named >= 0; is_named--) {
        for (const qd_family *const *family = qd_families; *family; family++) {
            const qd_architecture *own = architecture_of(*family, architecture);
            if (!own || qd_gguf_equals(name, (*family)->model_type) != is_named) continue;
            if (!r->own) QD_TRY(open_entries(r, own->name));
            if (try_family(r, *family, own) == QD_OK) return QD_OK;
            QD_TRY(qd_unless_system_failed(n_failures, QD_OK));
            if (r->closeness <= closest) continue;
            closest = r->closeness;
            /* Its way out is for a folder. */
            QD_NEED(cause = qd_arena_copy(&r->model->arena, qd_message(), strcspn(qd_message(), ";")));
        }
    }
    if (cause) return qd_fail("it cannot become a folder, since %s; " WAY_OUT, cause);
    return qd_fail(
        "its architecture is '%.*s', which is not among those that `qdist families` lists; " WAY_OUT,
        (int)qd_min(architecture.length, 64), architecture.length ? architecture.data : "");
}

/* The config stands for the rope's factors. */
static qd_status drop_unlifted(restorer *r) {
    qd_model *model = r->model;
    bool *is_dropped;
    QD_NEW(&model->arena, is_dropped, model->tensors.count);
    qd_mention predictors = {0};
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        if (tensor->identity.is_known) continue;
        bool predicts = qd_standard_identity(tensor).layer >= qd_count_of(&r->llm.settings, QD_N_LAYERS);
        if (!predicts && !qd_starts_with(tensor->name, "rope_"))
            return qd_fail("tensor '%s': a %s model of transformers has no place for it; " WAY_OUT,
                           tensor->name, r->llm.settings.family->model_type);
        if (predicts) qd_mention_add(&predictors, tensor->name);
        is_dropped[i] = true;
    }
    QD_TRY(qd_mention_note(&predictors, model, "left out, since only speculative decoding uses them"));
    return qd_model_replace(model, is_dropped);
}

/* That of the largest tensor, where it is not quantized. */
static qd_dtype find_dtype(const qd_model *model) {
    const qd_tensor *largest = model->tensors.items;
    for (const qd_tensor *t = largest; t < model->tensors.items + model->tensors.count; t++)
        if (qd_tensor_elements(t) > qd_tensor_elements(largest)) largest = t;
    return qd_is_none(largest->scheme) && qd_dtype_is_wide_float(largest->dtype) ? largest->dtype : QD_F32;
}

static qd_status lower(const qd_settings *settings, qd_model *model) {
    QD_TRY(qd_add_zero_biases(settings, model));
    QD_TRY(qd_lower(settings, settings->family->hf, model));
    return qd_take_aliases(settings->family->hf, model);
}

static qd_status restore(restorer *r) {
    qd_model *model = r->model;
    const qd_side_file *file = qd_model_find_file(model, QD_GGUF_ENTRIES_FILE);
    if (!file) return qd_fail("it has lost its GGUF settings; " QD_DAMAGED);
    QD_TRY(qd_side_file_load(file, &r->entries));
    QD_TRY(find_family(r));
    const qd_settings *settings = &r->llm.settings;
    QD_TRY(qd_lift(settings, r->llm.architecture->dialect, model));
    QD_TRY(drop_unlifted(r));
    qd_dtype dtype = find_dtype(model);
    if (!r->keeps_plain) QD_TRY(lower(settings, model));
    model->files.count = 0;
    QD_TRY(qd_add_side_text(model, QD_HF_CONFIG, &r->config));
    QD_TRY(qd_set_config_dtype(model, dtype));
    QD_TRY(qd_restore_sampling(model, &r->entries));
    QD_TRY(qd_restore_pooling(model, (qd_pooling)qd_json_get_number(r->own, "pooling_type", 0),
                              qd_count_of(settings, QD_HIDDEN)));
    return qd_restore_tokenizer(model, &r->entries);
}

static qd_status lift(qd_model *model, bool keeps_plain) {
    restorer r = {.model = model, .keeps_plain = keeps_plain};
    qd_status status = restore(&r);
    qd_text_free(&r.entries);
    qd_text_free(&r.config);
    json_object_put(r.own);
    json_object_put(r.llm.config);
    return status;
}

qd_status qd_gguf_lift(qd_model *model, const qd_model *like) {
    (void)like;
    return lift(model, false);
}

qd_status qd_gguf_lift_to_plain(qd_model *model) {
    return lift(model, true);
}
