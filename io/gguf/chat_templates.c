#include "tokenizer.h"

#include "entries.h"
#include "file.h"
#include "hf_config.h"

#include <stdlib.h>
#include <string.h>

#define KEY "tokenizer.chat_template"
#define MORE_TEMPLATES "additional_chat_templates/"
#define JINJA ".jinja"

typedef struct {
    qd_text *entries;
    qd_arena arena;
    qd_text file;
    QD_LIST(const char *) keys;
} template_writer;

/* The first of each name wins. */
static qd_status add_template(template_writer *w, const char *name, size_t name_length, const char *text) {
    if (!text) return QD_OK;
    char *key = qd_arena_format(&w->arena, KEY ".%.*s", (int)name_length, name);
    QD_NEED(key);
    if (strcmp(key, KEY ".default") == 0) key[strlen(KEY)] = '\0';
    for (size_t i = 0; i < w->keys.count; i++)
        if (strcmp(w->keys.items[i], key) == 0) return QD_OK;
    QD_APPEND(w->keys, key);
    qd_gguf_put_text(w->entries, key, text);
    return QD_OK;
}

/* As Python reads text: without a byte-order mark, and with CRLF as LF. */
static qd_status add_file(template_writer *w, const qd_side_file *file) {
    bool is_default = strcmp(file->name, "chat_template" JINJA) == 0;
    if (!is_default && !(qd_starts_with(file->name, MORE_TEMPLATES) && qd_ends_with(file->name, JINJA)))
        return QD_OK;
    w->file.length = 0;
    QD_TRY(qd_side_file_load(file, &w->file));
    char *to = w->file.data;
    for (const char *from = to + (qd_starts_with(to, "\xEF\xBB\xBF") ? 3 : 0); *from; from++)
        if (from[0] != '\r' || from[1] != '\n') *to++ = *from;
    *to = '\0';
    if (!qd_is_utf8(w->file.data)) return qd_fail("%s: it is not UTF-8; save it so", file->name);
    const char *name = is_default ? "default" JINJA : file->name + strlen(MORE_TEMPLATES);
    return add_template(w, name, strlen(name) - strlen(JINJA), w->file.data);
}

static qd_status add_templates(template_writer *w, const qd_model *model, const json_object *settings) {
    for (size_t i = 0; i < model->files.count; i++) QD_TRY(add_file(w, &model->files.items[i]));
    QD_TRY(add_template(w, "default", strlen("default"), qd_json_get_string(settings, "chat_template")));
    json_object *list = qd_json_get(settings, "chat_template", json_type_array);
    for (size_t i = 0; i < qd_json_length(list); i++) {
        json_object *item = json_object_array_get_idx(list, i);
        const char *name = qd_json_get_string(item, "name");
        if (name) QD_TRY(add_template(w, name, strlen(name), qd_json_get_string(item, "template")));
    }
    size_t n_named = 0;
    for (size_t i = 0; i < w->keys.count; i++)
        if (strcmp(w->keys.items[i], KEY) != 0) w->keys.items[n_named++] = w->keys.items[i] + strlen(KEY ".");
    if (n_named) qd_gguf_put_array(w->entries, KEY "s", QD_GGUF_STRING, n_named);
    for (size_t i = 0; i < n_named; i++)
        qd_gguf_add_string(w->entries, w->keys.items[i], strlen(w->keys.items[i]));
    return QD_OK;
}

qd_status qd_describe_chat_templates(const qd_model *model, const json_object *settings, qd_text *entries) {
    template_writer w = {entries};
    qd_status status = add_templates(&w, model, settings);
    qd_arena_free(&w.arena);
    qd_text_free(&w.file);
    free(w.keys.items);
    return status;
}
