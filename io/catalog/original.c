#include "original.h"

#include "format.h"
#include "hf_config.h"
#include "json_text.h"
#include "prequantized.h"
#include "rename.h"
#include "safetensors.h"

#include <string.h>

static qd_status read_texts(const json_object *object, const char *key, qd_arena *arena, qd_globs *texts) {
    json_object *list = qd_json_get(object, key, json_type_array);
    for (size_t i = 0; i < qd_json_length(list); i++) {
        const char *text = qd_json_as_string(json_object_array_get_idx(list, i));
        if (!text) continue;
        QD_NEED(text = qd_arena_string(arena, text));
        QD_APPEND(*texts, text);
    }
    return QD_OK;
}

qd_status qd_read_recorded_filter(const qd_model *copy, qd_recipe *recipe) {
    if (!copy->recipe_json) return QD_OK;
    json_object *object;
    QD_TRY_IN(qd_json_parse(copy->recipe_json, strlen(copy->recipe_json), &object), "%s", copy->path);
    qd_status status = read_texts(object, "include", &recipe->arena, &recipe->includes);
    if (status == QD_OK) status = read_texts(object, "exclude", &recipe->arena, &recipe->excludes);
    if (status == QD_OK) status = read_texts(object, "rename", &recipe->arena, &recipe->renames);
    json_object_put(object);
    return status;
}

/* A config that cannot be read ties nothing. */
static qd_status ties_head(const qd_model *model, bool *is_tied) {
    json_object *config = NULL;
    unsigned long n_failures = qd_count_system_failures();
    *is_tied = qd_load_json_file(model, QD_HF_CONFIG, &config) == QD_OK &&
               qd_json_get_flag(config, "tie_word_embeddings", false);
    json_object_put(config);
    return qd_unless_system_failed(n_failures, QD_OK);
}

static qd_status mark_spares(qd_model *original) {
    /* Every runtime computes these itself. */
    static const char *const buffers[] = {"*rotary_emb.*", "*inv_freq", "*position_ids", "*.masked_bias",
                                          NULL};
    bool is_tied;
    QD_TRY(ties_head(original, &is_tied));
    for (qd_tensor *t = original->tensors.items; t < original->tensors.items + original->tensors.count; t++) {
        bool is_causal_mask = t->n_dims == 4 && qd_ends_with(t->name, ".bias");
        t->is_spare |= is_causal_mask || qd_matches_any(t->name, buffers) ||
                       qd_matches_any(t->name, qd_static_scales) ||
                       (is_tied && qd_ends_with(t->name, "lm_head.weight"));
    }
    return QD_OK;
}

qd_status qd_pair_with_original(qd_model *copy, qd_model *original, const qd_recipe *recipe) {
    /* An archive of packed tensors as they were is compared with those. */
    if (!copy->format_version) QD_TRY(qd_source_join_parts(copy));
    if (!qd_has_bare_codes(copy)) QD_TRY(qd_source_join_parts(original));
    const qd_format *format = qd_format_named(copy->format);
    if (format->adapts_new_names && strcmp(original->source_format, format->name) != 0)
        QD_TRY(qd_rename_source(recipe, original));
    if (format->align) QD_TRY_IN(format->align(copy, original), "%s", copy->path);
    return mark_spares(original);
}

qd_status qd_was_only_rounded(const qd_model *copy, bool *was_rounded) {
    *was_rounded = qd_format_named(copy->format)->only_rounds;
    return *was_rounded ? QD_OK : qd_safetensors_is_marked_rounded(copy, was_rounded);
}
