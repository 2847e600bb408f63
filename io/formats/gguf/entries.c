#include "entries.h"

#include "arithmetic.h"

#include <string.h>

static const uint8_t value_bytes[] = {1, 1, 2, 2, 4, 4, 4, 1, [QD_GGUF_U64] = 8, 8, 8};

static qd_gguf_bytes take(qd_gguf_cursor *cursor, uint64_t n_bytes) {
    cursor->has_run_out |= !cursor->is_invalid && n_bytes > (uint64_t)(cursor->end - cursor->at);
    if (!qd_gguf_is_sound(cursor)) return (qd_gguf_bytes){.data = ""};
    cursor->at += n_bytes;
    return (qd_gguf_bytes){cursor->at - n_bytes, n_bytes};
}

static uint64_t number_in(qd_gguf_bytes bytes) {
    uint64_t number = 0;
    if (bytes.length > sizeof number) return UINT64_MAX;
    memcpy(&number, bytes.data, bytes.length);
    return number;
}

uint64_t qd_gguf_take_number(qd_gguf_cursor *cursor, size_t n_bytes) {
    return number_in(take(cursor, n_bytes));
}

qd_gguf_bytes qd_gguf_take_string(qd_gguf_cursor *cursor) {
    return take(cursor, qd_gguf_take_number(cursor, sizeof(uint64_t)));
}

static qd_gguf_bytes take_values(qd_gguf_cursor *cursor, uint64_t type, uint64_t count) {
    qd_gguf_bytes last = {"", 0};
    uint64_t n_bytes;
    if (type == QD_GGUF_STRING)
        for (uint64_t i = 0; i < count && qd_gguf_is_sound(cursor); i++) last = qd_gguf_take_string(cursor);
    else if (type < QD_COUNT(value_bytes) && type != QD_GGUF_ARRAY &&
             qd_multiply(count, value_bytes[type], &n_bytes))
        last = take(cursor, n_bytes);
    else
        cursor->is_invalid = true;
    return last;
}

qd_gguf_entry qd_gguf_take_entry(qd_gguf_cursor *cursor) {
    qd_gguf_entry entry = {.whole = {.data = cursor->at}};
    entry.key = qd_gguf_take_string(cursor);
    entry.type = (uint32_t)qd_gguf_take_number(cursor, sizeof entry.type);
    uint64_t type = entry.type == QD_GGUF_ARRAY ? qd_gguf_take_number(cursor, sizeof entry.type) : entry.type;
    uint64_t count = entry.type == QD_GGUF_ARRAY ? qd_gguf_take_number(cursor, sizeof count) : 1;
    entry.value = take_values(cursor, type, count);
    entry.whole.length = (uint64_t)(cursor->at - entry.whole.data);
    return entry;
}

static bool is_signed(uint32_t type) {
    return type == QD_GGUF_I8 || type == QD_GGUF_I16 || type == QD_GGUF_I32 || type == QD_GGUF_I64;
}

double qd_gguf_take_value(qd_gguf_cursor *cursor, uint32_t type) {
    union {
        uint64_t bits;
        float f32;
        double f64;
    } value = {.bits = number_in(take_values(cursor, type, 1))};
    if (type == QD_GGUF_F32 || type == QD_GGUF_F64) return type == QD_GGUF_F32 ? value.f32 : value.f64;
    if (!is_signed(type)) return (double)value.bits;
    uint64_t sign = (uint64_t)1 << (8 * value_bytes[type] - 1);
    return (double)(int64_t)((value.bits ^ sign) - sign);
}

qd_gguf_entry qd_gguf_find_entry(const qd_text *entries, const char *key) {
    if (!entries->length) return (qd_gguf_entry){0};
    qd_gguf_cursor cursor = {.at = entries->data, .end = entries->data + entries->length};
    while (cursor.at < cursor.end) {
        qd_gguf_entry entry = qd_gguf_take_entry(&cursor);
        if (!qd_gguf_is_sound(&cursor)) break;
        if (qd_gguf_equals(entry.key, key)) return entry;
    }
    return (qd_gguf_entry){0};
}

double qd_gguf_find_number(const qd_text *entries, const char *key, double otherwise) {
    qd_gguf_entry entry = qd_gguf_find_entry(entries, key);
    if (!entry.key.length || entry.type == QD_GGUF_STRING || entry.type == QD_GGUF_ARRAY) return otherwise;
    return qd_gguf_take_value(
        &(qd_gguf_cursor){.at = entry.value.data, .end = entry.value.data + entry.value.length}, entry.type);
}

qd_gguf_list qd_gguf_list_of(qd_gguf_entry entry) {
    qd_gguf_list list = {0};
    if (entry.type != QD_GGUF_ARRAY) return list;
    list.cursor = (qd_gguf_cursor){.at = entry.key.data + entry.key.length + sizeof entry.type,
                                   .end = entry.whole.data + entry.whole.length};
    list.type = (uint32_t)qd_gguf_take_number(&list.cursor, sizeof list.type);
    list.count = qd_gguf_take_number(&list.cursor, sizeof list.count);
    return list;
}

bool qd_gguf_equals(qd_gguf_bytes bytes, const char *text) {
    return bytes.length == strlen(text) && memcmp(bytes.data, text, bytes.length) == 0;
}

uint64_t qd_gguf_number_of(qd_gguf_entry entry) {
    return number_in(entry.value);
}

void qd_gguf_add_number(qd_text *out, qd_gguf_value_type type, double number) {
    if (type == QD_GGUF_F32)
        qd_text_append(out, &(float){(float)number}, sizeof(float));
    else if (type == QD_GGUF_F64)
        qd_text_append(out, &number, sizeof number);
    else
        qd_text_append(out, &(int64_t){(int64_t)number}, value_bytes[type]);
}

void qd_gguf_add_string(qd_text *out, const char *text, uint64_t length) {
    qd_text_append(out, &length, sizeof length);
    qd_text_append(out, text, length);
}

void qd_gguf_put(qd_text *out, const char *key, qd_gguf_value_type type, const void *value) {
    qd_gguf_add_string(out, key, strlen(key));
    qd_text_append(out, &(uint32_t){type}, sizeof(uint32_t));
    if (value) qd_text_append(out, value, value_bytes[type]);
}

void qd_gguf_put_count(qd_text *out, const char *key, uint32_t count) {
    qd_gguf_put(out, key, QD_GGUF_U32, &count);
}

void qd_gguf_put_float(qd_text *out, const char *key, float value) {
    qd_gguf_put(out, key, QD_GGUF_F32, &value);
}

void qd_gguf_put_text(qd_text *out, const char *key, const char *text) {
    qd_gguf_put(out, key, QD_GGUF_STRING, NULL);
    qd_gguf_add_string(out, text, strlen(text));
}

void qd_gguf_put_array(qd_text *out, const char *key, qd_gguf_value_type type, uint64_t count) {
    qd_gguf_put(out, key, QD_GGUF_ARRAY, NULL);
    qd_text_append(out, &(uint32_t){type}, sizeof(uint32_t));
    qd_text_append(out, &count, sizeof count);
}
