/* As in transformers' tokenizers, any .jinja files replace all the templates of tokenizer_config.json.
 * chat_template.json, which only its processors read, counts if there is neither. */
#include "entries.h"
#include "file.h"
#include "tokenizer_parts.h"

#include <fnmatch.h>
#include <limits.h>
#include <string.h>

#define KEY "tokenizer.chat_template"
#define DEFAULT "default"
#define MORE_TEMPLATES "additional_chat_templates/"
#define JINJA ".jinja"

typedef struct {
    qd_tokenizer *tokenizer;
    json_object *by_name;
    qd_text text;
} template_set;

/* The last of each name wins. */
static qd_status add_template(template_set *s, const char *name, const char *text) {
    if (!name || !text)
        return qd_fail(
            "its chat_template is not a text, a list of names and templates, or an object of texts; mend it");
    return qd_set_text(s->by_name, name, text);
}

/* Without a byte-order mark, and with the newlines that Python reads. */
static qd_status add_file(template_set *s, const qd_side_file *file, const char *name) {
    s->text.length = 0;
    QD_TRY(qd_side_file_load(file, &s->text));
    char *to = s->text.data;
    if (!qd_is_utf8(to)) return qd_fail("%s: it is not UTF-8; save it so", file->name);
    if (strlen(to) != s->text.length)
        return qd_fail("%s: it " QD_NUL_CAUSE "; remove the one at byte %zu", file->name, strlen(to));
    for (const char *from = to + (qd_starts_with(to, "\xEF\xBB\xBF") ? 3 : 0); *from; from++)
        if (from[0] != '\r' || from[1] != '\n') *to++ = (char)(*from == '\r' ? '\n' : *from);
    *to = '\0';
    return add_template(s, name, s->text.data);
}

static qd_status add_files(template_set *s) {
    const qd_model *model = s->tokenizer->model;
    const qd_side_file *file = qd_model_find_file(model, "chat_template" JINJA);
    if (file) QD_TRY(add_file(s, file, DEFAULT));
    for (size_t i = 0; i < model->files.count; i++) {
        file = &model->files.items[i];
        if (!qd_starts_with(file->name, MORE_TEMPLATES) || !qd_ends_with(file->name, JINJA)) continue;
        const char *base = file->name + strlen(MORE_TEMPLATES);
        if (strchr(base, '/')) continue;
        const char *name = qd_arena_copy(&s->tokenizer->arena, base, strlen(base) - strlen(JINJA));
        QD_NEED(name);
        QD_TRY(add_file(s, file, name));
    }
    return QD_OK;
}

static qd_status add_configured(template_set *s, const json_object *file) {
    json_object *value = json_object_object_get(file, "chat_template");
    if (!value || json_object_object_length(s->by_name) > 0) return QD_OK;
    if (json_object_is_type(value, json_type_object)) {
        json_object_object_foreach(value, name, text) QD_TRY(add_template(s, name, qd_json_as_string(text)));
        return QD_OK;
    }
    if (!json_object_is_type(value, json_type_array))
        return add_template(s, DEFAULT, qd_json_as_string(value));
    for (size_t i = 0; i < qd_json_length(value); i++) {
        json_object *item = json_object_array_get_idx(value, i);
        QD_TRY(add_template(s, qd_json_get_string(item, "name"), qd_json_get_string(item, "template")));
    }
    return QD_OK;
}

/* What a template's variable must be set to, or NULL if llama.cpp gives it that value. llama.cpp knows only
 * bos_token and eos_token, and takes them from the ids. */
static const char *value_to_set(const qd_tokenizer *t, const char *variable, const char *text) {
    bool is_bos = strcmp(variable, "bos_token") == 0;
    if (!is_bos && strcmp(variable, "eos_token") != 0) return text && *text ? text : NULL;
    uint64_t id = is_bos ? t->bos_id : t->eos_id;
    if (id == QD_NO_TOKEN) return text ? text : "";
    return qd_find_token(t, text) == id ? NULL : text;
}

static bool is_identifier(const char *text) {
    return fnmatch("[A-Za-z_]*", text, 0) == 0 && fnmatch("*[!A-Za-z0-9_]*", text, 0) != 0;
}

static qd_status describe_template(template_set *s, const char *name, const char *text, qd_text *entries) {
    const char *key =
        strcmp(name, DEFAULT) == 0 ? KEY : qd_arena_format(&s->tokenizer->arena, KEY ".%s", name);
    QD_NEED(key);
    s->text.length = 0;
    json_object_object_foreach(s->tokenizer->named, variable, given) {
        const char *value = is_identifier(variable) && strstr(text, variable)
                                ? value_to_set(s->tokenizer, variable, json_object_get_string(given))
                                : NULL;
        if (!value) continue;
        qd_text_format(&s->text, "{%% set %s = ", variable);
        qd_json_add_string(&s->text, value);
        qd_text_add(&s->text, " %}\n"); /* chat templates drop the first newline after a block */
    }
    qd_text_add(&s->text, text);
    QD_TRY(qd_text_status(&s->text));
    qd_gguf_put_text(entries, key, s->text.data);
    return QD_OK;
}

static qd_status describe(template_set *s, qd_text *entries) {
    QD_NEED(s->by_name = json_object_new_object());
    QD_TRY(add_files(s));
    QD_TRY_IN(add_configured(s, s->tokenizer->settings), QD_TOKENIZER_CONFIG);
    QD_TRY_IN(add_configured(s, s->tokenizer->legacy_template), "chat_template.json");
    json_object_object_foreach(s->by_name, name, text)
        QD_TRY(describe_template(s, name, json_object_get_string(text), entries));
    bool has_default = json_object_object_get_ex(s->by_name, DEFAULT, NULL);
    json_object_object_del(s->by_name, DEFAULT);
    int n_named = json_object_object_length(s->by_name);
    if (n_named == 0) return QD_OK;
    qd_gguf_put_array(entries, KEY "s", QD_GGUF_STRING, (uint64_t)n_named);
    for (struct lh_entry *named = json_object_get_object(s->by_name)->head; named; named = named->next)
        qd_gguf_add_string(entries, lh_entry_k(named), strlen(lh_entry_k(named)));
    if (has_default) return QD_OK;
    return qd_model_note(s->tokenizer->model, "none of its chat templates is named " DEFAULT
                                              ", so give llama.cpp one with --chat-template-file");
}

qd_status qd_describe_chat_templates(qd_tokenizer *t, qd_text *entries) {
    template_set s = {.tokenizer = t};
    qd_status status = describe(&s, entries);
    json_object_put(s.by_name);
    qd_text_free(&s.text);
    return status;
}

static qd_status restore_template(qd_model *model, qd_gguf_entry entry) {
    if (entry.type != QD_GGUF_STRING || entry.key.length > NAME_MAX - strlen(JINJA)) return QD_OK;
    char key[NAME_MAX + 1] = {0};
    memcpy(key, entry.key.data, entry.key.length);
    bool is_named = fnmatch(KEY ".?*", key, FNM_PATHNAME) == 0 && !strchr(key, '\\') && qd_is_utf8(key);
    if (!is_named && strcmp(key, KEY) != 0) return QD_OK;
    const char *name = is_named
                           ? qd_arena_format(&model->arena, MORE_TEMPLATES "%s" JINJA, key + strlen(KEY "."))
                           : "chat_template" JINJA;
    QD_NEED(name);
    if (qd_model_find_file(model, name)) return QD_OK;
    qd_text text = {0};
    qd_text_append(&text, entry.value.data, entry.value.length);
    qd_status status = qd_text_status(&text);
    if (status == QD_OK) status = qd_add_side_text(model, name, &text);
    qd_text_free(&text);
    return status;
}

qd_status qd_restore_chat_templates(qd_model *model, const qd_text *entries) {
    qd_gguf_cursor cursor = {.at = entries->data, .end = entries->data + entries->length};
    while (cursor.at < cursor.end && qd_gguf_is_sound(&cursor))
        QD_TRY(restore_template(model, qd_gguf_take_entry(&cursor)));
    return QD_OK;
}
