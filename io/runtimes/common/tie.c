#include "tie.h"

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
