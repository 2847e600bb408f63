/* JSON through json-c. Messages give the cause; callers add the file. */
#ifndef QD_JSON_TEXT_H
#define QD_JSON_TEXT_H

#include "text.h"

#include <json.h>

/* Parses a whole text that must be an object. The caller frees it with json_object_put. */
qd_status qd_json_parse(const char *text, size_t length, json_object **object);

/* The same for a list. */
qd_status qd_json_parse_list(const char *text, size_t length, json_object **list);

typedef struct {
    const char *key;
    json_object *value; /* NULL for JSON's null */
    const char *text;   /* the value as it was written */
    size_t length;
} qd_json_member;

/* Visits an object's members one at a time. Unlike a tree, this costs no memory for each member, and it shows
 * repeated keys. */
qd_status qd_json_each_member(const char *text, size_t length,
                              qd_status (*visit)(void *context, const qd_json_member *member), void *context);

/* The member if it is there and of this type, else NULL. */
json_object *qd_json_get(const json_object *object, const char *key, json_type type);

/* NULL unless it is a string without NUL. */
const char *qd_json_as_string(json_object *value);
const char *qd_json_get_string(const json_object *object, const char *key);

/* These return false unless the member is a non-negative integer, or a list of at most `capacity` of them. */
bool qd_json_get_count(const json_object *object, const char *key, uint64_t *count);
bool qd_json_get_counts(const json_object *object, const char *key, uint64_t *counts, size_t capacity,
                        size_t *n_counts);

/* These give `otherwise` unless the member is a number, or a boolean. */
double qd_json_get_number(const json_object *object, const char *key, double otherwise);
bool qd_json_get_flag(const json_object *object, const char *key, bool otherwise);

/* 0 unless it is a list. */
size_t qd_json_length(const json_object *list);

/* Appends a quoted string. Bytes that are not UTF-8 appear as \xNN. */
void qd_json_add_string(qd_text *text, const char *string);

/* Appends the object, indented, and a newline. */
void qd_json_add_file(qd_text *text, json_object *object);

/* Appends ,"key":"string" unless the string is NULL. */
void qd_json_add_member(qd_text *text, const char *key, const char *string);
/* Likewise ,"key": alone, with a number, and with a list of them. */
void qd_json_add_key(qd_text *text, const char *key);
void qd_json_add_count(qd_text *text, const char *key, uint64_t count);
void qd_json_add_counts(qd_text *text, const char *key, const uint64_t *counts, size_t n_counts);

#endif
