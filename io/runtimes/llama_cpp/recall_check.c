/* A recalled config is right if it gives the file's entries again. The two may differ only in an entry that
 * says nothing, or that says what the tensors' shapes do. */
#include "recall.h"

#include "entries.h"

#include <math.h>
#include <string.h>

static const char *const sizes[] = {"vocab_size",
                                    "*feed_forward_length",
                                    "attention.head_count_kv",
                                    "attention.key_length",
                                    "attention.value_length",
                                    "expert_shared_count",
                                    NULL};

/* llama.cpp's defaults for these are those that the config was recalled with. */
static const char *const may_be_absent[] = {"expert_gating_func",
                                            "attention.indexer.types",
                                            "attention.recurrent_layers",
                                            "attention.rope_pattern",
                                            "attention.temperature_length",
                                            "attention.sliding_window_pattern",
                                            "rope.freq_base_swa",
                                            "use_qk_norm",
                                            "rope.freq_base",
                                            "rope.dimension_count",
                                            "rope.scaling.type",
                                            "rope.scaling.mscale*",
                                            "rope.scaling_beta",
                                            "rope.scaling.original_context_length",
                                            NULL};

static const char *const may_be_extra[] = {"classifier.output_labels", "pooling_type",
                                           "rope.scaling.finetuned",   "n_deepstack_layers",
                                           "rope.dimension_sections",  "rope.scaling.original_context_length",
                                           "context_length",           NULL};

static json_object *new_number(qd_gguf_cursor *cursor, uint32_t type) {
    double number = qd_gguf_take_value(cursor, type);
    return type == QD_GGUF_BOOL ? json_object_new_boolean(number != 0) : json_object_new_double(number);
}

static json_object *new_value(qd_gguf_entry entry) {
    qd_gguf_cursor cursor = {.at = entry.value.data, .end = entry.value.data + entry.value.length};
    if (entry.type == QD_GGUF_STRING)
        return json_object_new_string_len(entry.value.data, (int)entry.value.length);
    if (entry.type != QD_GGUF_ARRAY) return new_number(&cursor, entry.type);
    qd_gguf_list list = qd_gguf_list_of(entry);
    json_object *array = json_object_new_array();
    for (uint64_t i = 0; array && list.type != QD_GGUF_STRING && i < list.count && i < QD_MAX_LAYERS; i++)
        json_object_array_add(array, new_number(&list.cursor, list.type));
    return array;
}

qd_status qd_read_own_entries(const qd_text *entries, const char *architecture, json_object **object) {
    QD_NEED(*object = json_object_new_object());
    qd_key prefix = qd_key_for(architecture, "");
    size_t n_prefix = strlen(prefix.text);
    for (qd_gguf_cursor cursor = {.at = entries->data, .end = entries->data + entries->length};;) {
        qd_gguf_entry entry = qd_gguf_take_entry(&cursor);
        if (!qd_gguf_is_sound(&cursor)) return QD_OK;
        qd_key key = {0};
        if (entry.key.length < n_prefix || memcmp(entry.key.data, prefix.text, n_prefix) != 0) continue;
        if (entry.key.length >= sizeof key.text || json_object_object_length(*object) > 1000)
            return qd_fail("it has more or longer settings than any architecture");
        memcpy(key.text, entry.key.data + n_prefix, entry.key.length - n_prefix);
        json_object *value = new_value(entry);
        QD_NEED(value && json_object_object_add(*object, key.text, value) == 0);
    }
}

/* A number stands for a list of equal ones, and a list may go on for prediction layers. */
static bool agree(json_object *given, json_object *made) {
    size_t n_given = qd_json_length(given), n_made = qd_json_length(made), count = n_made ? n_made : n_given;
    if (n_given && n_given < n_made) return false;
    for (size_t i = 0; i < count; i++)
        if (!agree(n_given ? json_object_array_get_idx(given, i) : given,
                   n_made ? json_object_array_get_idx(made, i) : made))
            return false;
    if (count) return true;
    if (qd_json_as_string(given) || qd_json_as_string(made)) return json_object_equal(given, made);
    return fabs(json_object_get_double(given) - json_object_get_double(made)) <=
           1e-5 * fabs(json_object_get_double(given));
}

static bool says_nothing(const qd_llm *llm, const char *key, json_object *value) {
    double number = json_object_get_double(value);
    if (qd_matches_any(key, sizes)) return true;
    if (qd_has(&llm->settings, QD_HAS_NO_ROPE) && qd_starts_with(key, "rope.")) return true;
    if (qd_json_as_string(value)) return strcmp(qd_json_as_string(value), "none") == 0;
    if (json_object_is_type(value, json_type_array)) return false;
    if (strcmp(key, "attention.causal") == 0) return number != 0;
    if (strcmp(key, "rope.dimension_count") == 0) return number == llm->settings.values[QD_ROTARY];
    if (strcmp(key, "rope.scaling.yarn_beta_fast") == 0) return number == llm->settings.rope.high_turns;
    if (strcmp(key, "rope.scaling.yarn_beta_slow") == 0) return number == llm->settings.rope.low_turns;
    /* The converter copies attention_factor there, where llama.cpp does not look. */
    if (strcmp(key, "rope.scaling.yarn_attn_factor") == 0)
        return fabs(number - llm->settings.rope.attention_factor) <= 1e-5 * number;
    bool is_factor = qd_matches_any(key, QD_WORDS("expert_weights_scale", "expert_group_*", "*factor"));
    return number == 0 || (is_factor && number == 1);
}

/* The converter writes the epsilon under either key, or both, by what the config calls it. */
static json_object *find_counterpart(const json_object *entries, const char *key) {
    static const char plain[] = "attention.layer_norm_epsilon", rms[] = "attention.layer_norm_rms_epsilon";
    json_object *value = json_object_object_get(entries, key);
    if (value || (strcmp(key, plain) != 0 && strcmp(key, rms) != 0)) return value;
    return json_object_object_get(entries, strcmp(key, plain) == 0 ? rms : plain);
}

static qd_status compare(const qd_llm *llm, const json_object *given, const json_object *made) {
    for (int is_made = 0; is_made < 2; is_made++) {
        for (struct lh_entry *e = json_object_get_object(is_made ? made : given)->head; e; e = e->next) {
            const char *key = lh_entry_k(e);
            json_object *value = lh_entry_v(e), *other = find_counterpart(is_made ? given : made, key);
            /* Most files with longrope have the whole context, which qdist would cut. */
            if (llm->settings.rope.type == QD_ROPE_LONGROPE && strcmp(key, "context_length") == 0) continue;
            if (other ? is_made || agree(value, other)
                      : says_nothing(llm, key, value) ||
                            qd_matches_any(key, is_made ? may_be_absent : may_be_extra))
                continue;
            return qd_fail("qdist finds no %s config %s %s.%s%s%.60s", llm->settings.family->model_type,
                           is_made ? "without" : "with", llm->architecture->name, key, is_made ? "" : " = ",
                           is_made ? "" : json_object_to_json_string(value));
        }
    }
    return QD_OK;
}

qd_status qd_check_recalled(const qd_llm *llm, const json_object *entries) {
    qd_model scratch = {0};
    qd_text text = {0};
    json_object *made = NULL;
    qd_status status = qd_llm_describe(llm, &scratch, &text);
    if (status == QD_OK) status = qd_text_status(&text);
    if (status == QD_OK) status = qd_read_own_entries(&text, llm->architecture->name, &made);
    if (status == QD_OK) status = compare(llm, entries, made);
    json_object_put(made);
    qd_text_free(&text);
    qd_model_free(&scratch);
    return status;
}
