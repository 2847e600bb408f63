#include "json_text.h"

#include "arena.h"

#include <limits.h>
#include <string.h>

typedef struct {
    json_tokener *tokener;
    const char *text;
    size_t length, at;
} scanner;

static void skip_space(scanner *s) {
    while (s->at < s->length && s->text[s->at] && strchr(" \t\r\n", s->text[s->at])) s->at++;
}

static bool accept(scanner *s, char c) {
    skip_space(s);
    if (s->at == s->length || s->text[s->at] != c) return false;
    s->at++;
    return true;
}

static qd_status invalid(const scanner *s, const char *cause) {
    return qd_fail("invalid JSON near byte %zu (%s)", s->at, cause);
}

static qd_status open_scanner(scanner *s, const char *text, size_t length) {
    *s = (scanner){.text = text, .length = length};
    if (length > INT_MAX) return qd_fail("its JSON passes the limit of 2 GiB");
    if (length >= 2 && (memcmp(text, "\xFF\xFE", 2) == 0 || memcmp(text, "\xFE\xFF", 2) == 0))
        return qd_fail("it is in UTF-16, and JSON must be in UTF-8");
    if (length >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0) s->at = 3;
    QD_NEED(s->tokener = json_tokener_new());
    json_tokener_set_flags(s->tokener, JSON_TOKENER_VALIDATE_UTF8);
    return QD_OK;
}

static qd_status close_scanner(scanner *s, qd_status status) {
    json_tokener_free(s->tokener);
    skip_space(s);
    return status == QD_OK && s->at != s->length ? invalid(s, "text after its end") : status;
}

static qd_status next_value(scanner *s, json_object **value) {
    json_tokener_reset(s->tokener);
    *value = json_tokener_parse_ex(s->tokener, s->text + s->at, (int)(s->length - s->at));
    enum json_tokener_error error = json_tokener_get_error(s->tokener);
    s->at += json_tokener_get_parse_end(s->tokener);
    if (error == json_tokener_success) return QD_OK;
    return invalid(s, error == json_tokener_continue ? "it ends too soon" : json_tokener_error_desc(error));
}

static qd_status parse(const char *text, size_t length, json_type type, json_object **object) {
    scanner s;
    *object = NULL;
    QD_TRY(open_scanner(&s, text, length));
    qd_status status = next_value(&s, object);
    if (status == QD_OK && !json_object_is_type(*object, type))
        status = invalid(&s, type == json_type_array ? "not a list" : "not an object");
    status = close_scanner(&s, status);
    if (status != QD_OK) {
        json_object_put(*object);
        *object = NULL;
    }
    return status;
}

qd_status qd_json_parse(const char *text, size_t length, json_object **object) {
    return parse(text, length, json_type_object, object);
}

qd_status qd_json_parse_list(const char *text, size_t length, json_object **list) {
    return parse(text, length, json_type_array, list);
}

static qd_status next_member(scanner *s, json_object **key, qd_json_member *member) {
    QD_TRY(next_value(s, key));
    if (!json_object_is_type(*key, json_type_string) || !accept(s, ':')) return invalid(s, "expected a key");
    member->key = qd_json_as_string(*key);
    if (!member->key)
        return qd_fail("the name that starts '%s' contains a NUL", json_object_get_string(*key));
    skip_space(s);
    member->text = s->text + s->at;
    QD_TRY(next_value(s, &member->value));
    member->length = (size_t)(s->text + s->at - member->text);
    return QD_OK;
}

static qd_status visit_members(scanner *s, qd_status (*visit)(void *, const qd_json_member *),
                               void *context) {
    if (!accept(s, '{')) return invalid(s, "not an object");
    if (accept(s, '}')) return QD_OK;
    do {
        json_object *key = NULL;
        qd_json_member member = {0};
        qd_status status = next_member(s, &key, &member);
        if (status == QD_OK) status = visit(context, &member);
        json_object_put(key);
        json_object_put(member.value);
        QD_TRY(status);
    } while (accept(s, ','));
    return accept(s, '}') ? QD_OK : invalid(s, "expected ',' or '}'");
}

qd_status qd_json_each_member(const char *text, size_t length,
                              qd_status (*visit)(void *context, const qd_json_member *member),
                              void *context) {
    scanner s;
    QD_TRY(open_scanner(&s, text, length));
    return close_scanner(&s, visit_members(&s, visit, context));
}

json_object *qd_json_get(const json_object *object, const char *key, json_type type) {
    json_object *value = NULL;
    return json_object_object_get_ex(object, key, &value) && json_object_is_type(value, type) ? value : NULL;
}

const char *qd_json_as_string(json_object *value) {
    if (!json_object_is_type(value, json_type_string)) return NULL;
    const char *string = json_object_get_string(value);
    return strlen(string) == (size_t)json_object_get_string_len(value) ? string : NULL;
}

const char *qd_json_get_string(const json_object *object, const char *key) {
    return qd_json_as_string(qd_json_get(object, key, json_type_string));
}

static bool as_count(const json_object *value, uint64_t *count) {
    if (!json_object_is_type(value, json_type_int) || json_object_get_int64(value) < 0) return false;
    *count = (uint64_t)json_object_get_int64(value);
    return true;
}

bool qd_json_get_count(const json_object *object, const char *key, uint64_t *count) {
    return as_count(qd_json_get(object, key, json_type_int), count);
}

bool qd_json_get_counts(const json_object *object, const char *key, uint64_t *counts, size_t capacity,
                        size_t *n_counts) {
    json_object *list = qd_json_get(object, key, json_type_array);
    *n_counts = list ? json_object_array_length(list) : 0;
    if (!list || *n_counts > capacity) return false;
    for (size_t i = 0; i < *n_counts; i++)
        if (!as_count(json_object_array_get_idx(list, i), &counts[i])) return false;
    return true;
}

double qd_json_get_number(const json_object *object, const char *key, double otherwise) {
    json_object *value = qd_json_get(object, key, json_type_double);
    if (!value) value = qd_json_get(object, key, json_type_int);
    return value ? json_object_get_double(value) : otherwise;
}

bool qd_json_get_flag(const json_object *object, const char *key, bool otherwise) {
    json_object *value = qd_json_get(object, key, json_type_boolean);
    return value ? json_object_get_boolean(value) : otherwise;
}

size_t qd_json_length(const json_object *list) {
    return json_object_is_type(list, json_type_array) ? json_object_array_length(list) : 0;
}

/* How many of its first characters are ASCII that stands for itself in JSON. */
static size_t count_plain(const char *string) {
    const unsigned char *c = (const unsigned char *)string;
    while (*c >= ' ' && *c <= '~' && *c != '"' && *c != '\\') c++;
    return (size_t)(c - (const unsigned char *)string);
}

void qd_json_add_string(qd_text *text, const char *string) {
    size_t n_plain = count_plain(string);
    if (!string[n_plain]) {
        qd_text_append(text, "\"", 1);
        qd_text_append(text, string, n_plain);
        qd_text_append(text, "\"", 1);
        return;
    }

    qd_text repaired = {0};
    if (!qd_is_utf8(string)) qd_text_add_printable(&repaired, string);
    json_object *value =
        repaired.failed ? NULL : json_object_new_string(repaired.data ? repaired.data : string);
    const char *quoted = value ? json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE) : NULL;
    if (quoted)
        qd_text_add(text, quoted);
    else
        text->failed = true;
    json_object_put(value);
    qd_text_free(&repaired);
}

void qd_json_add_member(qd_text *text, const char *key, const char *string) {
    if (!string) return;
    qd_json_add_key(text, key);
    qd_json_add_string(text, string);
}

void qd_json_add_key(qd_text *text, const char *key) {
    qd_text_append(text, ",\"", 2);
    qd_text_add(text, key);
    qd_text_append(text, "\":", 2);
}

void qd_json_add_count(qd_text *text, const char *key, uint64_t count) {
    qd_json_add_key(text, key);
    qd_text_add_count(text, count);
}

void qd_json_add_counts(qd_text *text, const char *key, const uint64_t *counts, size_t n_counts) {
    qd_json_add_key(text, key);
    qd_text_add_shape(text, counts, n_counts);
}

void qd_json_add_file(qd_text *text, json_object *object) {
    const char *json = json_object_to_json_string_ext(
        object, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE);
    text->failed |= !json;
    if (json) qd_text_format(text, "%s\n", json);
}
