#include "tie.h"

#include "guess.h"
#include "hf_config.h"
#include "json_text.h"
#include "settings.h"

#define TIED "tie_word_embeddings"

qd_status qd_read_tie(const qd_model *model, const qd_family **family, bool *is_tied) {
    json_object *config = NULL;
    qd_settings settings = {0};
    unsigned long n_failures = qd_count_system_failures();
    *family =
        qd_load_json_file(model, QD_HF_CONFIG, &config) == QD_OK && config ? qd_family_of(config) : NULL;
    *is_tied = *family && qd_read_settings(&settings, *family, config) == QD_OK
                   ? qd_has(&settings, QD_IS_TIED)
                   : qd_json_get_flag(
                         config, TIED,
                         qd_json_get_flag(qd_json_get(config, "text_config", json_type_object), TIED, false));
    json_object_put(config);
    return qd_unless_system_failed(n_failures, QD_OK);
}

qd_status qd_ties_head(const qd_model *model, bool *is_tied) {
    const qd_family *family;
    return qd_read_tie(model, &family, is_tied);
}

/* Nearly all names have a layer's number, which is far cheaper to see than their row. */
size_t qd_find_weight(const qd_family *family, const qd_model *model, qd_role role) {
    for (size_t i = model->tensors.count; i-- > 0;) {
        const char *name = model->tensors.items[i].name;
        if (!qd_list_index(name).start && qd_is_weight_of(qd_parse_name(family->hf, name), role)) return i;
    }
    return QD_NO_TENSOR;
}

qd_spelling qd_name_of_weight(const qd_family *family, qd_role role) {
    return qd_spell(family->hf, (qd_identity){.role = role, .parameter = QD_PARAMETER_WEIGHT});
}

qd_status qd_tie_head(const qd_settings *settings, bool needs_head, qd_model *model) {
    const qd_family *family = settings->family;
    size_t embedding = qd_find_weight(family, model, QD_ROLE_EMBEDDING),
           head = qd_find_weight(family, model, QD_ROLE_HEAD);
    if (embedding == head) return QD_OK;
    if (head == QD_NO_TENSOR)
        return needs_head
                   ? qd_model_add_tied_name(model, qd_name_of_weight(family, QD_ROLE_HEAD).text, embedding)
                   : QD_OK;
    if (!qd_has(settings, QD_IS_TIED)) return QD_OK;
    /* safetensors' own save_model keeps the head's name. */
    if (embedding == QD_NO_TENSOR) {
        embedding = model->tensors.count;
        QD_TRY(qd_model_add_tied_name(model, qd_name_of_weight(family, QD_ROLE_EMBEDDING).text, head));
    }
    const qd_tensor *tensors = model->tensors.items;
    if (needs_head || (tensors[head].tied_to != embedding && tensors[embedding].tied_to != head))
        return QD_OK;
    bool *is_replaced;
    QD_NEW(&model->arena, is_replaced, model->tensors.count);
    is_replaced[head] = true;
    return qd_model_drop(model, is_replaced); /* the embedding is checked, and has the same bytes */
}
