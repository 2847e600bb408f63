/* From a Hugging Face model to the tensors and entries of a GGUF file, and back for `verify`. */
#include "architecture.h"
#include "arithmetic.h"
#include "experts.h"
#include "file.h"
#include "hf_config.h"
#include "names.h"
#include "pooling.h"
#include "prequantized.h"
#include "sampling.h"
#include "scale_tensors.h"
#include "settings.h"
#include "tensors.h"
#include "tokenizer.h"
#include "wrappers.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static bool is_for_each_expert(const qd_tensor_kind *kind) {
    return strchr(kind->hf[0], '#') != NULL;
}

static size_t n_kinds(void) {
    size_t n = 0;
    while (qd_tensor_kinds[n].gguf) n++;
    return n;
}

static qd_status check_shape(const qd_llm *llm, const qd_tensor_kind *kind, const qd_tensor *tensor) {
    uint64_t shape[] = {llm->sizes[kind->shape[0]], llm->sizes[kind->shape[1]]};
    size_t n_dims = kind->shape[1] == QD_NO_AXIS ? 1 : 2;
    if (tensor->n_dims == n_dims && memcmp(tensor->shape, shape, n_dims * sizeof *shape) == 0) return QD_OK;
    qd_text shapes = {0};
    qd_text_add_shape(&shapes, tensor->shape, tensor->n_dims);
    qd_text_add(&shapes, ", and " QD_HF_CONFIG " makes it ");
    qd_text_add_shape(&shapes, shape, n_dims);
    qd_set_message("tensor '%s': its shape is %s; use the config that was saved with these weights",
                   tensor->name, shapes.data);
    qd_text_free(&shapes);
    return QD_FAILED;
}

/* In each head, the rows of the two halves come to alternate. */
static qd_status pair_halves(qd_model *model, qd_tensor *tensor, uint64_t head) {
    qd_view rows = {
        .n_axes = 3, .counts = {tensor->shape[0] / head, head / 2, 2}, .strides = {head, 1, head / 2}};
    qd_tensor paired;
    QD_TRY(qd_tensor_pick_rows(&model->arena, tensor, &rows, tensor->shape, tensor->n_dims, &paired));
    return qd_model_substitute(model, tensor, paired);
}

/* Leaves a tensor that the architecture lacks without an alias. `counts` has a number for each layer and
 * kind. */
static qd_status name_tensor(const qd_llm *llm, qd_model *model, qd_tensor *tensor, uint32_t *counts) {
    qd_gguf_name name = qd_gguf_name_for(tensor->name);
    if (!name.kind || !(name.kind->set & llm->sets) || name.layer >= llm->n_layers ||
        name.expert > llm->sizes[QD_EXPERTS])
        return QD_OK;
    QD_TRY(check_shape(llm, name.kind, tensor));
    QD_NEED(tensor->alias = qd_arena_string(&model->arena, name.text));
    tensor->expert = name.expert;
    if (name.kind->is_rotated && llm->architecture->pairs_neighbours)
        QD_TRY_IN(pair_halves(model, tensor, llm->sizes[QD_HEAD]), "tensor '%s'", tensor->name);
    counts[name.layer * n_kinds() + (size_t)(name.kind - qd_tensor_kinds)]++;
    return QD_OK;
}

static qd_status check_complete(const qd_llm *llm, const uint32_t *counts) {
    unsigned needed = llm->family->needed_sets;
    for (uint32_t layer = 0; layer < llm->n_layers; layer++) {
        for (size_t k = layer ? QD_N_OUTER_KINDS : 0; k < n_kinds(); k++) {
            const qd_tensor_kind *kind = &qd_tensor_kinds[k];
            uint64_t count = counts[layer * n_kinds() + k],
                     wanted = is_for_each_expert(kind) ? llm->sizes[QD_EXPERTS] : 1;
            if (count == wanted || (count == 0 && !(kind->set & needed))) continue;
            return qd_fail(
                "it has %" PRIu64 " tensors %s for GGUF's %s, where a %s model of this " QD_HF_CONFIG
                " has %" PRIu64 "; give the whole model, with any adapter merged in",
                count, kind->hf[0], qd_gguf_name_of_kind(kind, layer).text, llm->family->model_type, wanted);
        }
    }
    return QD_OK;
}

/* Most architectures take the embedding for a head that is not there. The others get it twice. */
static qd_status tie_head(const qd_llm *llm, qd_model *model) {
    const qd_tensor *tensors = model->tensors.items;
    size_t embedding = SIZE_MAX, head = SIZE_MAX;
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor_kind *kind = qd_gguf_name_for(tensors[i].name).kind;
        if (kind == qd_tensor_kinds) embedding = i;
        if (kind && kind->set == QD_HAS_HEAD) head = i;
    }
    if (embedding == head) return QD_OK;
    if (head == SIZE_MAX)
        return llm->architecture->needs_head ? qd_model_add_tied_name(model, "lm_head.weight", embedding)
                                             : QD_OK;
    if (!llm->is_tied) return QD_OK;
    /* safetensors' own save_model keeps the head's name. */
    if (embedding == SIZE_MAX) {
        QD_TRY(qd_model_add_tied_name(model, "model.embed_tokens.weight", head));
        return tie_head(llm, model);
    }
    if (llm->architecture->needs_head ||
        (tensors[head].tied_to != embedding && tensors[embedding].tied_to != head))
        return QD_OK;
    bool *is_replaced;
    QD_NEW(&model->arena, is_replaced, model->tensors.count);
    is_replaced[head] = true;
    return qd_model_replace(model, is_replaced);
}

static qd_status map_tensors(qd_llm *llm, qd_model *model) {
    QD_TRY(qd_refuse_packed_tensors(model));
    QD_TRY(qd_split_fused_experts(model));
    QD_TRY(qd_unpack_fp8(model, NULL));
    QD_TRY(tie_head(llm, model));
    if (llm->n_layers > model->tensors.count)
        return qd_fail(QD_HF_CONFIG " gives more layers than there are tensors; give the whole model");
    uint32_t *counts;
    QD_NEW(&model->arena, counts, llm->n_layers * n_kinds());
    for (size_t i = 0; i < model->tensors.count; i++)
        QD_TRY(name_tensor(llm, model, &model->tensors.items[i], counts));
    QD_TRY(check_complete(llm, counts));
    if (!llm->architecture->takes_rope_factors || !qd_rope_reason_for_factors(&llm->rope)) return QD_OK;
    return qd_rope_add_factors(&llm->rope, llm->sizes[QD_HEAD], model);
}

/* The embedding may stand in for the head of a model that ties the two, or that gives only embeddings. */
static qd_status check_head(const qd_llm *llm, qd_model *model, qd_pooling pooling) {
    bool can_do_without = llm->is_tied || pooling || qd_llm_is_base_model(llm);
    for (qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        const qd_tensor_kind *kind = qd_gguf_name_for(t->name).kind;
        if (!kind || kind->set != QD_HAS_HEAD) continue;
        t->is_spare = can_do_without && !llm->architecture->needs_head;
        return QD_OK;
    }
    if (!can_do_without)
        return qd_fail("it has no lm_head.weight, and " QD_HF_CONFIG
                       " does not set tie_word_embeddings; give the whole model, or for embeddings alone "
                       "name %s in its architectures",
                       llm->family->base_class);
    if (llm->is_tied || pooling) return QD_OK;
    return qd_model_note(model,
                         "it has no head, so it gives embeddings and no text; choose llama.cpp's --pooling");
}

static qd_status adapt(qd_llm *llm, qd_model *model, const qd_format_options *options, qd_text *entries) {
    qd_pooling pooling;
    QD_TRY(qd_llm_read(llm, model));
    QD_TRY(qd_llm_check(llm));
    QD_TRY(qd_read_pooling(model, llm->config, &pooling));
    qd_status status = check_head(llm, model, pooling);
    if (status == QD_OK) status = map_tensors(llm, model);
    /* Wrappers matter only if tensors are missing: a whole model may lie beside a wrapped copy. */
    if (status != QD_OK) QD_TRY(qd_refuse_wrappers(model));
    QD_TRY(status);
    QD_TRY(qd_llm_describe(llm, model, entries));
    if (pooling)
        qd_gguf_put_count(entries, qd_key_for(llm->architecture->name, "pooling_type").text, pooling);
    QD_TRY(qd_describe_sampling(model, llm->config, llm->context, entries));
    QD_TRY(qd_describe_tokenizer(model, llm->config, llm->sizes[QD_VOCABULARY], options->pre_tokenizer,
                                 entries));
    model->files.count = 0;
    return qd_add_side_text(model, QD_GGUF_ENTRIES_FILE, entries);
}

qd_status qd_gguf_adapt(qd_model *model, const qd_format_options *options) {
    if (qd_is_from_gguf(model) && options->pre_tokenizer)
        return qd_fail_usage(
            "--pre-tokenizer is for a Hugging Face folder, and a GGUF file has its own; drop it");
    if (qd_is_from_gguf(model))
        return qd_model_find_file(model, QD_GGUF_ENTRIES_FILE)
                   ? QD_OK
                   : qd_fail("it has lost its GGUF settings; " QD_DAMAGED);
    qd_llm llm = {0};
    qd_text entries = {0};
    qd_status status = adapt(&llm, model, options, &entries);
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
        if (wanted->expert)
            QD_TRY_IN(qd_cut_matrix(&model->arena, stored, wanted->expert - 1, 1, &tensor), "tensor '%s'",
                      stored->name);
        tensor.name = wanted->name;
        QD_APPEND(found->tensors, tensor);
    }
    return QD_OK;
}

qd_status qd_gguf_align(qd_model *model, qd_model *original) {
    if (qd_is_from_gguf(original) || !qd_model_find_file(original, QD_HF_CONFIG)) return QD_OK;
    qd_llm llm = {0};
    qd_names names = {0};
    qd_model found = {0};
    qd_status status = qd_llm_read(&llm, original);
    if (status == QD_OK) status = qd_remove_wrappers(original);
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
