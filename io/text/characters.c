#include "characters.h"

#include <utf8proc.h>

size_t qd_count_valid_bytes(const qd_text *text) {
    size_t at = 0;
    while (at < text->length) {
        size_t length = text->data[at] & 0x80 ? qd_utf8_length(text->data + at) : 1;
        if (!length) break;
        at += length;
    }
    return at;
}

int32_t qd_next_character(qd_chars text, size_t *at) {
    const uint8_t *bytes = (const uint8_t *)text.data + *at;
    int32_t code = *bytes;
    utf8proc_ssize_t length =
        code < 0x80 ? 1 : utf8proc_iterate(bytes, (utf8proc_ssize_t)(text.length - *at), &code);
    *at += length > 0 ? (size_t)length : 1;
    return code;
}

int32_t qd_previous_character(qd_chars text, size_t *at) {
    for (--*at; *at > 0 && (text.data[*at] & 0xC0) == 0x80;) --*at;
    return qd_next_character(text, &(size_t){*at});
}

static bool is_space(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return (code >= '\t' && code <= '\r') || code == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

size_t qd_skip_spaces(qd_chars text, size_t at) {
    for (size_t next = at; next < text.length && is_space(qd_next_character(text, &next));) at = next;
    return at;
}

size_t qd_find_last_spaces(qd_chars text) {
    size_t at = text.length;
    for (size_t next = at; next > 0 && is_space(qd_previous_character(text, &next));) at = next;
    return at;
}

/* Symbols by their category, and yet alphabetic. */
static bool is_enclosed_letter(int32_t code) {
    return (code >= 0x24B6 && code <= 0x24E9) || (code >= 0x1F130 && code <= 0x1F149) ||
           (code >= 0x1F150 && code <= 0x1F169) || (code >= 0x1F170 && code <= 0x1F189);
}

bool qd_is_word_character(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    bool is_joiner = code == 0x200C || code == 0x200D;
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || is_joiner || is_enclosed_letter(code);
}
