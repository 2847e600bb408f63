/* --set KEY=VALUE. llama.cpp refuses a file in which a key has another type than it expects, so the type
 * comes from the entry that is replaced, else from the key, and only then from the look of the value. */
#include "architecture.h"
#include "arithmetic.h"
#include "entries.h"
#include "file.h"
#include "llama_cpp.h"

#include <float.h>
#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define UNKNOWN_TYPE UINT32_MAX

/* The first match counts. */
static const struct {
    const char *glob;
    uint32_t type;
} known_types[] = {
    {.glob = "general.sampling.@(top_k|penalty_last_n|mirostat)", .type = QD_GGUF_I32},
    {.glob = "general.sampling.sequence", .type = QD_GGUF_STRING},
    {.glob = "general.sampling.*", .type = QD_GGUF_F32},
    {.glob = "general.@(tags|languages|datasets)", .type = QD_GGUF_ARRAY},
    {.glob = "general.@(*.count|quantization_version)", .type = QD_GGUF_U32},
    {.glob = "@(general.*|tokenizer.chat_template*)", .type = QD_GGUF_STRING},
    {.glob = "*.*@(factor|freq_base|freq_base_swa|epsilon|scale|softcapping|multiplier|beta_fast|beta_slow)",
     .type = QD_GGUF_F32},
    {.glob = "tokenizer.ggml.@(add_*|remove_extra_whitespaces)", .type = QD_GGUF_BOOL},
    {.glob = "*.@(attention.causal|rope.scaling.finetuned|expert_weights_norm)", .type = QD_GGUF_BOOL},
    {.glob = "*.@(*_token_id|*context_length|pooling_type|attention.sliding_window|expert_gating_func)",
     .type = QD_GGUF_U32},
};

static const struct {
    double least, most;
} ranges[] = {
    [QD_GGUF_U8] = {.least = 0, .most = UINT8_MAX},
    [QD_GGUF_I8] = {.least = INT8_MIN, .most = INT8_MAX},
    [QD_GGUF_U16] = {.least = 0, .most = UINT16_MAX},
    [QD_GGUF_I16] = {.least = INT16_MIN, .most = INT16_MAX},
    [QD_GGUF_U32] = {.least = 0, .most = UINT32_MAX},
    [QD_GGUF_I32] = {.least = INT32_MIN, .most = INT32_MAX},
    [QD_GGUF_U64] = {.least = 0, .most = 0x1p53},
    [QD_GGUF_I64] = {.least = -0x1p53, .most = 0x1p53},
    [QD_GGUF_F32] = {.least = -FLT_MAX, .most = FLT_MAX},
    [QD_GGUF_F64] = {.least = -DBL_MAX, .most = DBL_MAX},
};

static uint32_t type_by_look(json_object *value) {
    if (json_object_is_type(value, json_type_array)) return QD_GGUF_ARRAY;
    if (json_object_is_type(value, json_type_boolean)) return QD_GGUF_BOOL;
    if (json_object_is_type(value, json_type_double)) return QD_GGUF_F32;
    if (!json_object_is_type(value, json_type_int)) return QD_GGUF_STRING;
    int64_t number = json_object_get_int64(value);
    return number < INT32_MIN || number > UINT32_MAX ? QD_GGUF_I64 : number < 0 ? QD_GGUF_I32 : QD_GGUF_U32;
}

static qd_status add_element(qd_text *out, uint32_t type, json_object *value) {
    uint32_t look = type_by_look(value);
    if (type == QD_GGUF_STRING) {
        const char *text = qd_json_as_string(value);
        if (!text) return qd_fail_usage("its list holds texts; put each in double quotes");
        qd_gguf_add_string(out, text, strlen(text));
        return QD_OK;
    }
    if (type == QD_GGUF_BOOL && look != QD_GGUF_BOOL)
        return qd_fail_usage("it is a flag; give true or false");
    double number = json_object_get_double(value);
    bool is_real = type == QD_GGUF_F32 || type == QD_GGUF_F64;
    bool is_number = json_object_is_type(value, json_type_int) || look == QD_GGUF_F32;
    if (type != QD_GGUF_BOOL && !(is_number && type != QD_GGUF_ARRAY && number >= ranges[type].least &&
                                  number <= ranges[type].most && (is_real || number == floor(number))))
        return qd_fail_usage("it takes a %snumber from %.10g to %.10g", is_real ? "" : "whole ",
                             ranges[type].least, ranges[type].most);
    qd_gguf_add_number(out, type, number);
    return QD_OK;
}

static qd_status put_list(qd_text *out, const char *key, uint32_t type, json_object *list) {
    if (!json_object_is_type(list, json_type_array))
        return qd_fail_usage("it is a list; write it as in JSON, such as [\"a\", \"b\"] or [1, 2]");
    if (type == UNKNOWN_TYPE) {
        type = type_by_look(json_object_array_get_idx(list, 0));
        for (size_t i = 0; i < qd_json_length(list); i++)
            if (type_by_look(json_object_array_get_idx(list, i)) == QD_GGUF_F32) type = QD_GGUF_F32;
    }
    if (type == QD_GGUF_ARRAY) return qd_fail_usage("llama.cpp takes no list of lists");
    qd_gguf_put_array(out, key, type, qd_json_length(list));
    for (size_t i = 0; i < qd_json_length(list); i++)
        QD_TRY(add_element(out, type, json_object_array_get_idx(list, i)));
    return QD_OK;
}

/* `old` has no key if there is none. `value` is the text as JSON, or NULL. */
static qd_status put_value(qd_text *out, const char *key, qd_gguf_entry old, const char *text,
                           json_object *value) {
    uint32_t type = old.key.length ? old.type : UNKNOWN_TYPE;
    for (size_t i = 0; type == UNKNOWN_TYPE && i < QD_COUNT(known_types); i++)
        if (fnmatch(known_types[i].glob, key, FNM_EXTMATCH) == 0) type = known_types[i].type;
    if (type == UNKNOWN_TYPE) type = type_by_look(value);
    if (type == QD_GGUF_ARRAY)
        return put_list(out, key, old.key.length ? qd_gguf_list_of(old).type : UNKNOWN_TYPE, value);
    if (type == QD_GGUF_STRING) {
        qd_gguf_put_text(out, key, qd_json_as_string(value) ? qd_json_as_string(value) : text);
        return QD_OK;
    }
    qd_gguf_put(out, key, type, NULL);
    return add_element(out, type, value);
}

static qd_status check_key(const char *key, const char *text) {
    static const char *const written[] = {"general.alignment", "general.file_type", "quantize.compensated",
                                          "split.*", NULL};
    if (!*key || key[strspn(key, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-")])
        return qd_fail_usage("a key is words and dots, such as general.name, and no space follows it");
    if (qd_matches_any(key, written)) return qd_fail_usage("qdist writes that key from the tensors; drop it");
    return qd_is_utf8(text) ? QD_OK : qd_fail_usage("the value is not UTF-8");
}

static qd_status set(qd_text *entries, const char *key, const char *text) {
    QD_TRY(check_key(key, text));
    qd_gguf_entry old = qd_gguf_find_entry(entries, key);
    size_t start = old.key.length ? (size_t)(old.whole.data - entries->data) : entries->length;
    qd_text edited = {0}, listed = {0};
    json_object *list = NULL;
    qd_text_format(&listed, "[%s]", text);
    QD_TRY(qd_text_status(&listed));
    bool is_json =
        qd_json_parse_list(listed.data, listed.length, &list) == QD_OK && qd_json_length(list) == 1;
    qd_text_append(&edited, entries->data, start);
    qd_status status =
        put_value(&edited, key, old, text, is_json ? json_object_array_get_idx(list, 0) : NULL);
    qd_text_append(&edited, entries->data + start + old.whole.length,
                   entries->length - start - old.whole.length);
    json_object_put(list);
    qd_text_free(&listed);
    qd_text_free(entries);
    *entries = edited;
    return status == QD_OK ? qd_text_status(entries) : status;
}

static bool starts_with_word(const char *key, const char *word) {
    return qd_starts_with(key, word) && key[strlen(word)] == '.';
}

/* A model's settings start with the name of its architecture, which users leave out or take for "llama". */
static qd_status note_if_unread(qd_model *model, const qd_text *entries, const char *key) {
    qd_gguf_entry entry = qd_gguf_find_entry(entries, "general.architecture");
    if (entry.type != QD_GGUF_STRING) return QD_OK;
    const char *architecture = qd_arena_copy(&model->arena, entry.value.data, entry.value.length);
    QD_NEED(architecture);
    if (starts_with_word(key, architecture)) return QD_OK;
    const char *setting = key;
    for (const qd_family *const *family = qd_families; *family; family++)
        if (starts_with_word(key, (*family)->gguf->name) || starts_with_word(key, (*family)->model_type))
            setting = strchr(key, '.') + 1;
    qd_key meant = qd_key_for(architecture, setting);
    if (setting == key && !qd_starts_with(key, "rope.") &&
        !qd_gguf_find_entry(entries, meant.text).key.length)
        return QD_OK;
    return qd_model_note(model, "llama.cpp does not read %s in this file; you may have meant --set %s", key,
                         meant.text);
}

qd_status qd_override_entries(qd_model *model, const qd_format_options *options, qd_text *entries) {
    for (size_t i = 0; i < options->entries.count; i++) {
        const char *setting = options->entries.items[i], *text = strchr(setting, '=') + 1;
        const char *key = qd_arena_copy(&model->arena, setting, (size_t)(text - 1 - setting));
        QD_NEED(key);
        QD_TRY_IN(set(entries, key, text), "--set %s", key);
        QD_TRY(note_if_unread(model, entries, key));
    }
    return QD_OK;
}
