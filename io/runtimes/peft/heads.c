/* The two ends of a model, and what config.json says of them: the vocabulary's size, whether the head is the
 * embedding, and a classifier's class and labels.
 *
 * PEFT wraps a tied embedding and head apart, so the adapted model computes with two matrices as soon as one
 * of them has factors or a copy of its own. A tied head is therefore a tensor of its own while the adapter is
 * merged, and is left out again if nothing set it apart. */
#include "merger.h"

#include "guess.h"
#include "hf_config.h"
#include "tie.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define TEXT_CONFIG "text_config"
#define TIED "tie_word_embeddings"

enum { MAX_LABELS = 1 << 20 };

static const char *class_of(const qd_merger *m) {
    json_object *classes = qd_json_get(m->config, "architectures", json_type_array);
    return qd_json_length(classes) ? qd_json_as_string(json_object_array_get_idx(classes, 0)) : NULL;
}

/* In an encoder and decoder, or a masked model, untying changes more than the head. */
static bool is_causal(const qd_merger *m) {
    const char *class = class_of(m);
    return !qd_json_get_flag(m->config, "is_encoder_decoder", false) &&
           (!class || qd_matches_any(class, QD_WORDS("*CausalLM", "*LMHeadModel", "*ConditionalGeneration")));
}

static bool predicts_tokens(const qd_merger *m) {
    const char *class = class_of(m), *task = qd_json_get_string(m->lora.json, "task_type");
    if (m->lora.task_class) return false;
    return !class || (task && qd_ends_with(task, "_LM")) ||
           qd_matches_any(class, QD_WORDS("*LM", "*LMHeadModel", "*ConditionalGeneration"));
}

static size_t find_end(const qd_merger *m, qd_role role, const char *const *globs) {
    size_t found = QD_NOWHERE;
    for (size_t i = 0; i < m->edited.tensors.count; i++) {
        const qd_tensor *t = &m->edited.tensors.items[i];
        if (t->n_dims != 2 || t->identity.has_layer || t->identity.is_in_side_network) continue;
        if (t->identity.is_known && qd_is_weight_of(t->identity, role)) return i;
        if (found == QD_NOWHERE && qd_matches_any(t->name, globs)) found = i;
    }
    return found;
}

qd_status qd_find_heads(qd_merger *m) {
    m->classifier = QD_NOWHERE;
    m->embedding = find_end(m, QD_ROLE_EMBEDDING,
                            QD_WORDS("*embed_tokens.weight", "*wte.weight", "*word_embeddings.weight",
                                     "*embed_in.weight", "*tok_embeddings.weight", "*shared.weight"));
    m->head = find_end(m, QD_ROLE_HEAD, QD_WORDS("*lm_head.weight", "*embed_out.weight"));
    if (m->embedding == QD_NOWHERE || !predicts_tokens(m)) return QD_OK;
    qd_tensor head = m->edited.tensors.items[m->embedding];
    size_t owner = head.tied_to == QD_UNTIED ? m->embedding : head.tied_to;
    if (m->head != QD_NOWHERE) {
        QD_TRY(qd_ties_head(m->model, &m->is_tied));
        m->is_tied |= m->edited.tensors.items[m->head].tied_to == owner;
        return QD_OK;
    }
    m->is_tied = m->lacks_head = true;
    m->head = m->edited.tensors.count;
    head.name = qd_starts_with(head.name, "language_model.model.") ? "language_model.lm_head.weight"
                                                                   : "lm_head.weight";
    head.former_name = NULL;
    head.identity = (qd_identity){0};
    head.tied_to = owner;
    QD_APPEND(m->edited.tensors, head);
    return QD_OK;
}

void qd_mark_own_edit(qd_merger *m, size_t index) {
    m->unties |= m->is_tied && (index == m->embedding || index == m->head);
}

bool qd_is_classifier(const qd_merger *m, const char *name) {
    return m->lora.task_class &&
           qd_is_listed_word(name, strcspn(name, "."), "score|*classifier|qa_outputs|classification_head");
}

/* In the language model's section, and at the top unless only that section should have it. */
static qd_status set_in_both(qd_merger *m, const char *key, const char *value, bool is_always_at_top) {
    bool has_section = qd_json_get(m->config, TEXT_CONFIG, json_type_object) != NULL;
    if (has_section) QD_TRY(qd_set_config_member(m->model, TEXT_CONFIG, key, value));
    if (has_section && !is_always_at_top && !json_object_object_get(m->config, key)) return QD_OK;
    return qd_set_config_member(m->model, NULL, key, value);
}

static qd_status settle_vocabulary(qd_merger *m, bool has_head) {
    const qd_tensor *edited = m->edited.tensors.items, *before = m->model->tensors.items;
    if (m->embedding == QD_NOWHERE) return QD_OK;
    uint64_t n_tokens = edited[m->embedding].shape[0];
    bool is_resized = n_tokens != before[m->embedding].shape[0];
    bool is_head_resized = has_head && !m->lacks_head && edited[m->head].shape[0] != before[m->head].shape[0];
    if (has_head && (is_resized || is_head_resized || m->lacks_head) && edited[m->head].shape[0] != n_tokens)
        return qd_fail("it would leave %" PRIu64 " tokens in the embedding and %" PRIu64
                       " in the head; save it with save_embedding_layers=True",
                       n_tokens, edited[m->head].shape[0]);
    if (!is_resized) return QD_OK;
    uint64_t n_before = before[m->embedding].shape[0];
    for (size_t i = 0; i < m->model->tensors.count; i++)
        if (edited[i].n_dims == 1 && edited[i].shape[0] == n_before &&
            qd_matches_any(edited[i].name, QD_WORDS("*lm_head.bias", "*predictions*.bias")))
            return qd_fail("it resizes the vocabulary, but lacks '%s'; merge it with PEFT", edited[i].name);
    char count[24];
    snprintf(count, sizeof count, "%" PRIu64, n_tokens);
    if (m->config) QD_TRY(set_in_both(m, "vocab_size", count, false));
    return qd_model_note(m->model, "the adapter changes the vocabulary from %" PRIu64 " to %s tokens",
                         n_before, count);
}

static qd_status untie(qd_merger *m) {
    if (!is_causal(m))
        return qd_fail("it changes the tied embedding and head apart, which qdist can describe only for a "
                       "causal language model; serve the adapter beside its base");
    if (m->config) QD_TRY(set_in_both(m, TIED, "false", true));
    return qd_model_note(m->model,
                         "the adapter changes the embedding and the head apart, so they are untied");
}

static qd_status set_text(qd_merger *m, const char *key, qd_text *text) {
    qd_status status = qd_text_status(text);
    if (status == QD_OK) status = qd_set_config_member(m->model, NULL, key, text->data);
    qd_text_free(text);
    return status;
}

/* An adapter does not record its labels' names, so they get transformers' defaults. */
static qd_status set_labels(qd_merger *m, uint64_t n_labels) {
    json_object *named = qd_json_get(m->config, "id2label", json_type_object);
    if (named && (uint64_t)json_object_object_length(named) == n_labels) return QD_OK;
    if (n_labels == 0 || n_labels > MAX_LABELS)
        return qd_fail("its classifier has %" PRIu64 " labels; the adapter is probably damaged", n_labels);
    bool was_there;
    QD_TRY(qd_cut_config_member(m->model, "num_labels", &was_there));
    for (int is_by_name = 0; is_by_name <= 1; is_by_name++) {
        qd_text text = {0};
        for (uint64_t i = 0; i < n_labels; i++)
            qd_text_format(&text,
                           is_by_name ? "%s\"LABEL_%" PRIu64 "\": %" PRIu64
                                      : "%s\"%" PRIu64 "\": \"LABEL_%" PRIu64 "\"",
                           i ? ", " : "{", i, i);
        qd_text_add(&text, "}");
        QD_TRY(set_text(m, is_by_name ? "label2id" : "id2label", &text));
    }
    return QD_OK;
}

static qd_status set_class(qd_merger *m) {
    const char *class = class_of(m), *end = NULL;
    if (!class || qd_ends_with(class, m->lora.task_class)) return QD_OK;
    for (const char *const *mark = QD_WORDS("For", "LMHead", "Model"); *mark && !end; mark++)
        end = *class ? strstr(class + 1, *mark) : NULL;
    QD_NEED(class = qd_arena_format(&m->edited.arena, "%.*s%s",
                                    (int)(end ? (size_t)(end - class) : strlen(class)), class,
                                    m->lora.task_class));
    qd_text text = {0};
    qd_text_add(&text, "[");
    qd_json_add_string(&text, class);
    qd_text_add(&text, "]");
    QD_TRY(set_text(m, "architectures", &text));
    return qd_model_note(m->model, "the adapter adds a classifier, so the model is now a %s", class);
}

static qd_status check_classifier(const qd_merger *m) {
    const qd_tensor *classifier = &m->edited.tensors.items[m->classifier];
    if (m->embedding == QD_NOWHERE || !qd_starts_with(classifier->name, "score.")) return QD_OK;
    const qd_tensor *embedding = &m->edited.tensors.items[m->embedding];
    return classifier->shape[1] == embedding->shape[1] ? QD_OK : qd_refuse_shape(classifier, embedding);
}

qd_status qd_settle_heads(qd_merger *m, bool *is_dropped) {
    if (m->head != QD_NOWHERE) is_dropped[m->head] = m->adds_classifier || (m->lacks_head && !m->unties);
    QD_TRY(settle_vocabulary(m, m->head != QD_NOWHERE && !is_dropped[m->head]));
    if (m->unties) QD_TRY(untie(m));
    if (m->classifier == QD_NOWHERE) return QD_OK;
    QD_TRY(check_classifier(m));
    if (!m->config) return QD_OK;
    QD_TRY(set_class(m));
    return set_labels(m, m->edited.tensors.items[m->classifier].shape[0]);
}
