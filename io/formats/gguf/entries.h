/* GGUF's keys and values. A number is little-endian, a bool is a byte, and an array is the u32 type of its
 * elements, their u64 count, and them. */
#ifndef QD_GGUF_ENTRIES_H
#define QD_GGUF_ENTRIES_H

#include "text.h"

typedef enum {
    QD_GGUF_U8,
    QD_GGUF_I8,
    QD_GGUF_U16,
    QD_GGUF_I16,
    QD_GGUF_U32,
    QD_GGUF_I32,
    QD_GGUF_F32,
    QD_GGUF_BOOL,
    QD_GGUF_STRING,
    QD_GGUF_ARRAY,
    QD_GGUF_U64,
    QD_GGUF_I64,
    QD_GGUF_F64,
} qd_gguf_value_type;

typedef struct {
    const char *data;
    uint64_t length;
} qd_gguf_bytes;

/* After either kind of failure, every read gives zeros. */
typedef struct {
    const char *at, *end;
    bool has_run_out, is_invalid;
} qd_gguf_cursor;

typedef struct {
    qd_gguf_bytes whole, key;
    uint32_t type;
    qd_gguf_bytes value; /* of a string, without its length */
} qd_gguf_entry;

static inline bool qd_gguf_is_sound(const qd_gguf_cursor *cursor) {
    return !cursor->has_run_out && !cursor->is_invalid;
}

uint64_t qd_gguf_take_number(qd_gguf_cursor *cursor, size_t n_bytes);
qd_gguf_bytes qd_gguf_take_string(qd_gguf_cursor *cursor);
qd_gguf_entry qd_gguf_take_entry(qd_gguf_cursor *cursor);

/* A number or a flag of this type. */
double qd_gguf_take_value(qd_gguf_cursor *cursor, uint32_t type);

/* Zeros if there is none. */
qd_gguf_entry qd_gguf_find_entry(const qd_text *entries, const char *key);

/* `otherwise` unless that entry is a number or a flag. */
double qd_gguf_find_number(const qd_text *entries, const char *key, double otherwise);

typedef struct {
    uint32_t type;
    uint64_t count;        /* 0 if the entry is no array */
    qd_gguf_cursor cursor; /* at the first element */
} qd_gguf_list;

qd_gguf_list qd_gguf_list_of(qd_gguf_entry entry);

bool qd_gguf_equals(qd_gguf_bytes bytes, const char *text);

/* The value as an unsigned integer, or UINT64_MAX if it is longer than one. */
uint64_t qd_gguf_number_of(qd_gguf_entry entry);

/* These append one entry. An array's elements follow, and so does a value that is NULL here. */
void qd_gguf_put(qd_text *out, const char *key, qd_gguf_value_type type, const void *value);
void qd_gguf_put_count(qd_text *out, const char *key, uint32_t count);
void qd_gguf_put_float(qd_text *out, const char *key, float value);
void qd_gguf_put_text(qd_text *out, const char *key, const char *text);
void qd_gguf_put_array(qd_text *out, const char *key, qd_gguf_value_type type, uint64_t count);

/* The number must fit the type. */
void qd_gguf_add_number(qd_text *out, qd_gguf_value_type type, double number);
void qd_gguf_add_string(qd_text *out, const char *text, uint64_t length);

#endif
