#include "entries.h"

#include "arithmetic.h"

#include <string.h>

static const uint8_t value_bytes[] = {1, 1, 2, 2, 4, 4, 4, 1, [QD_GGUF_ARRAY + 1] = 8, 8, 8};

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

bool qd_gguf_equals(qd_gguf_bytes bytes, const char *text) {
    return bytes.length == strlen(text) && memcmp(bytes.data, text, bytes.length) == 0;
}

uint64_t qd_gguf_number_of(qd_gguf_entry entry) {
    return number_in(entry.value);
}

void qd_gguf_add_string(qd_text *out, const char *text, uint64_t length) {
    qd_text_append(out, &length, sizeof length);
    qd_text_append(out, text, length);
}

void qd_gguf_put(qd_text *out, const char *key, qd_gguf_value_type type, const void *value) {
    qd_gguf_add_string(out, key, strlen(key));
    qd_text_append(out, &(uint32_t){type}, sizeof(uint32_t));
    qd_text_append(out, value, value_bytes[type]);
}

void qd_gguf_put_count(qd_text *out, const char *key, uint32_t count) {
    qd_gguf_put(out, key, QD_GGUF_U32, &count);
}

void qd_gguf_put_float(qd_text *out, const char *key, float value) {
    qd_gguf_put(out, key, QD_GGUF_F32, &value);
}

void qd_gguf_put_text(qd_text *out, const char *key, const char *text) {
    qd_gguf_put(out, key, QD_GGUF_STRING, "");
    qd_gguf_add_string(out, text, strlen(text));
}

void qd_gguf_put_array(qd_text *out, const char *key, qd_gguf_value_type type, uint64_t count) {
    qd_gguf_put(out, key, QD_GGUF_ARRAY, "");
    qd_text_append(out, &(uint32_t){type}, sizeof(uint32_t));
    qd_text_append(out, &count, sizeof count);
}
