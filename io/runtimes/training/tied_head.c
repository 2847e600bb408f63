/* A config that ties the head makes loaders ignore a stored one, and some trainers never tie it. Training
 * moves every row of a head, so a few rows show whether it is still the embedding. */
#include "training.h"

#include "arithmetic.h"
#include "file.h"
#include "hf_config.h"
#include "small_tensor.h"

#include <string.h>

#define TIE_KEY "tie_word_embeddings"

enum { N_SAMPLES = 4, MAX_COLUMNS = 1 << 14 };

static qd_status load_samples(qd_arena *arena, const qd_tensor *tensor, qd_text *bytes) {
    uint64_t n_rows = tensor->shape[0], n_columns = qd_min(tensor->shape[1], MAX_COLUMNS);
    for (uint64_t i = 0; i < N_SAMPLES; i++) {
        qd_array row;
        qd_view view = qd_run_view((n_rows - 1) * i / (N_SAMPLES - 1) * tensor->shape[1], n_columns);
        qd_array form = {.dtype = tensor->parts->dtype, .n_dims = 1, .shape = &n_columns};
        QD_TRY(qd_expr_view(arena, tensor->parts, &view, form, &row));
        QD_TRY(qd_expr_map(arena, &row, (qd_map){.scale = 1}, QD_F32, &row));
        QD_TRY(qd_load_small_tensor(
            &(qd_tensor){.name = tensor->name, .scheme = tensor->scheme, .parts = &row}, bytes));
    }
    return QD_OK;
}

static qd_status compare(qd_arena *arena, const qd_tensor *a, const qd_tensor *b, bool *differ) {
    qd_text first = {0}, second = {0};
    qd_status status = load_samples(arena, a, &first);
    if (status == QD_OK) status = load_samples(arena, b, &second);
    *differ = status == QD_OK && memcmp(first.data, second.data, first.length) != 0;
    qd_text_free(&first);
    qd_text_free(&second);
    return status;
}

static qd_status write_untied(qd_model *model, json_object *config, qd_text *text) {
    json_object *sections[] = {config, qd_json_get(config, "text_config", json_type_object)};
    for (size_t i = 0; i < QD_COUNT(sections) && sections[i]; i++) {
        json_object_object_del(sections[i], TIE_KEY);
        QD_TRY(qd_suggest(&(qd_settings){.config = sections[i]}, TIE_KEY, "false"));
    }
    qd_json_add_file(text, config);
    size_t index = (size_t)(qd_model_find_file(model, QD_HF_CONFIG) - model->files.items);
    QD_TRY(qd_add_side_text(model, QD_HF_CONFIG, text));
    model->files.items[index] = model->files.items[--model->files.count];
    return qd_model_note(model, "its head is not its embedding, so the config's " TIE_KEY " is turned off");
}

static qd_status untie(qd_model *model) {
    json_object *config;
    QD_TRY(qd_load_json_file(model, QD_HF_CONFIG, &config));
    qd_text text = {0};
    qd_status status = write_untied(model, config, &text);
    qd_text_free(&text);
    json_object_put(config);
    return status;
}

static const qd_tensor *find_floats(const qd_model *lifted, qd_role role) {
    for (const qd_tensor *t = lifted->tensors.items; t < lifted->tensors.items + lifted->tensors.count; t++)
        if (t->identity.is_known && qd_is_weight_of(t->identity, role))
            return t->n_dims == 2 && qd_is_none(t->scheme) && qd_dtype_is_wide_float(t->dtype) ? t : NULL;
    return NULL;
}

qd_status qd_untie_own_head(const qd_settings *settings, const qd_model *lifted, qd_model *model) {
    const qd_tensor *embedding = find_floats(lifted, QD_ROLE_EMBEDDING),
                    *head = find_floats(lifted, QD_ROLE_HEAD);
    /* In T5, the setting also scales the logits. */
    if (!qd_has(settings, QD_IS_TIED) || settings->family->repeats_embedding || !embedding || !head ||
        head->shape[1] != embedding->shape[1])
        return QD_OK;
    bool differ;
    QD_TRY(compare(&model->arena, embedding, head, &differ));
    return differ ? untie(model) : QD_OK;
}
