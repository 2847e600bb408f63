#include "marian_settings.h"

#include "marian.h"
#include "model_config.h"
#include "small_tensor.h"

#include <string.h>

static qd_status read_settings(const qd_model *model, qd_model_config *config) {
    const qd_tensor *tensor = model->tensors.items, *end = tensor + model->tensors.count;
    while (tensor < end && strcmp(tensor->name, QD_MARIAN_CONFIG) != 0) tensor++;
    if (tensor == end || qd_dtype_bits(tensor->dtype) != 8 || qd_tensor_elements(tensor) == 0) return QD_OK;
    qd_text text = {0};
    qd_status status = qd_load_small_tensor(tensor, &text);
    if (status == QD_OK)
        status = qd_config_read_yaml(
            config,
            &(qd_side_file){.name = QD_MARIAN_CONFIG, .size_bytes = strlen(text.data), .bytes = text.data});
    qd_text_free(&text);
    return status;
}

static qd_status compare(const qd_model_config *first, const qd_model_config *other) {
    for (const qd_config_entry *s = first->settings.items; s < first->settings.items + first->settings.count;
         s++) {
        const char *value = qd_config_text(other, s->section, s->key);
        if (value && strcmp(s->key, "version") != 0 && strcmp(value, s->value) != 0)
            return qd_fail("its %s is %.200s, not %.200s", *s->section ? s->section : s->key, value,
                           s->value);
    }
    return QD_OK;
}

qd_status qd_compare_marian_settings(const qd_model *first, const qd_model *other, bool *do_differ) {
    qd_model_config ours = {0}, theirs = {0};
    qd_status status = read_settings(first, &ours);
    if (status == QD_OK) status = read_settings(other, &theirs);
    if (status != QD_OK) qd_prefix_message("%s", (ours.settings.count ? other : first)->path);
    *do_differ = status == QD_OK && compare(&ours, &theirs) != QD_OK;
    qd_config_free(&ours);
    qd_config_free(&theirs);
    return status;
}
