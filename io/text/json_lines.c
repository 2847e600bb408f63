/* JSON lines, each an object whose `text` is a document. Source code and prose may start with a brace or a
 * bracket too, so a file counts as JSON only if it goes on as JSON. */
#include "corpus_files.h"

#define TEXT_FIELD "text"

enum { HEAD_BYTES = 1 << 20 };

typedef struct {
    qd_chars rest, line;
    size_t number;
} line_reader;

/* Skips blank lines, and a line's indentation. */
static bool next_line(line_reader *r) {
    while (r->rest.length) {
        const char *newline = memchr(r->rest.data, '\n', r->rest.length);
        size_t end = newline ? (size_t)(newline - r->rest.data) : r->rest.length;
        r->line = qd_chars_between(r->rest, qd_skip_spaces(qd_chars_between(r->rest, 0, end), 0), end);
        r->rest = qd_chars_between(r->rest, end + (newline != NULL), r->rest.length);
        r->number++;
        if (r->line.length) return true;
    }
    return false;
}

typedef enum { NO_LINE, OTHER_LINE, BROKEN_OBJECT, OTHER_OBJECT, DOCUMENT } line_kind;

static line_kind examine_next_line(line_reader *r) {
    if (!next_line(r)) return NO_LINE;
    if (*r->line.data != '{') return OTHER_LINE;
    json_object *object;
    if (qd_json_parse(r->line.data, r->line.length, &object) != QD_OK) return BROKEN_OBJECT;
    bool has_text = json_object_object_get_ex(object, TEXT_FIELD, NULL);
    json_object_put(object);
    return has_text ? DOCUMENT : OTHER_OBJECT;
}

/* Only the head of a long file is parsed. */
static qd_status refuse_other_json(qd_chars text) {
    text = qd_chars_between(text, qd_skip_spaces(text, 0), text.length);
    char opening = *text.data;
    if (opening != '[' && opening != '{') return QD_OK;
    json_tokener *tokener = json_tokener_new();
    QD_NEED(tokener);
    json_object_put(json_tokener_parse_ex(tokener, text.data, (int)qd_min(text.length, HEAD_BYTES)));
    enum json_tokener_error error = json_tokener_get_error(tokener);
    size_t end = json_tokener_get_parse_end(tokener);
    json_tokener_free(tokener);
    bool is_json = error == json_tokener_continue && text.length > HEAD_BYTES;
    if (error == json_tokener_success)
        is_json = end == text.length || (opening == '{' && text.data[end] == '{');
    if (!is_json) return QD_OK;
    if (opening == '{')
        return qd_fail("it is JSON that is spread over lines; put each object with its `" TEXT_FIELD
                       "` on one, as with `jq -c .`");
    return qd_fail("it is one JSON array; put each object with its `" TEXT_FIELD
                   "` on a line, as with `jq -c '.[]'`, or save ids with numpy.save");
}

qd_status qd_recognise_json_lines(qd_chars text, bool *is_json_lines) {
    unsigned long n_failures = qd_count_system_failures();
    line_reader reader = {.rest = text};
    line_kind first = examine_next_line(&reader), second = examine_next_line(&reader);
    *is_json_lines = first == DOCUMENT || (first == BROKEN_OBJECT && second == DOCUMENT) ||
                     (first == OTHER_OBJECT && (second == NO_LINE || second >= OTHER_OBJECT));
    return qd_unless_system_failed(n_failures, *is_json_lines ? QD_OK : refuse_other_json(text));
}

static qd_status refuse_object(const json_object *object) {
    static const char *const chats[] = {"messages", "conversations"};
    if (json_object_object_get_ex(object, TEXT_FIELD, NULL))
        return qd_fail("its `" TEXT_FIELD "` is not a string; make it one, or take the line out");
    for (size_t i = 0; i < QD_COUNT(chats); i++)
        if (json_object_object_get_ex(object, chats[i], NULL))
            return qd_fail("it has `%s` but no `" TEXT_FIELD "`; fill that with transformers' "
                           "tokenizer.apply_chat_template(messages, tokenize=False)",
                           chats[i]);
    qd_mention keys = {0};
    for (struct lh_entry *entry = json_object_get_object(object)->head; entry; entry = entry->next)
        qd_mention_add(&keys, lh_entry_k(entry));
    return qd_fail("it has no `" TEXT_FIELD
                   "`%s%s; give the document that name, as with `jq -c '{text: .FIELD}'`",
                   keys.count ? ", but " : "", keys.text);
}

static qd_status separate(qd_text_encoder *e) {
    if (e->files.eos_id != QD_NO_TOKEN) QD_TRY(qd_emit_id(e, (uint32_t)e->files.eos_id));
    return e->adds_bos ? qd_emit_id(e, (uint32_t)e->files.bos_id) : QD_OK;
}

/* A document that went through a chat template starts with the BOS already, and must not get two. */
static void drop_second_bos(qd_text_encoder *e, size_t first) {
    uint32_t *ids = e->corpus->ids.items;
    if (!e->adds_bos || first == e->corpus->ids.count || ids[first] != e->files.bos_id) return;
    memmove(ids + first, ids + first + 1, (--e->corpus->ids.count - first) * sizeof *ids);
}

static qd_status encode_document(qd_text_encoder *e, const json_object *object) {
    json_object *field = qd_json_get(object, TEXT_FIELD, json_type_string);
    if (!field) return refuse_object(object);
    qd_text text = {.data = (char *)json_object_get_string(field),
                    .length = (size_t)json_object_get_string_len(field)};
    if (!text.length) return QD_OK;
    if (qd_count_valid_bytes(&text) < text.length)
        return qd_fail("its `" TEXT_FIELD "` has half of a surrogate pair; take that out");
    if (e->corpus->ids.count) QD_TRY(separate(e));
    size_t first = e->corpus->ids.count;
    QD_TRY(qd_encode_text(e, qd_chars_of(&text)));
    drop_second_bos(e, first);
    return QD_OK;
}

static qd_status encode_line(qd_text_encoder *e, qd_chars line) {
    unsigned long n_failures = qd_count_system_failures();
    json_object *object;
    if (qd_json_parse(line.data, line.length, &object) != QD_OK)
        return qd_unless_system_failed(
            n_failures,
            qd_fail("%s; in JSON lines each is a whole object, so mend it or take it out", qd_message()));
    qd_status status = encode_document(e, object);
    json_object_put(object);
    return status;
}

qd_status qd_encode_json_lines(qd_text_encoder *e, qd_chars text) {
    for (line_reader reader = {.rest = text}; next_line(&reader);) {
        QD_TRY(qd_count_text_work(e));
        QD_TRY_IN(encode_line(e, reader.line), "line %zu", reader.number);
    }
    return QD_OK;
}
