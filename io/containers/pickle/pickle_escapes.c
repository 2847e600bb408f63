#include "pickle_escapes.h"

#include <stdlib.h>
#include <string.h>

enum { LAST_CODE_POINT = 0x10FFFF };

void qd_text_add_code_point(qd_text *text, uint32_t code) {
    static const unsigned char leads[] = {0, 0xC0, 0xE0, 0xF0};
    size_t n_trailing = (size_t)(code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    unsigned char bytes[4];
    for (size_t i = n_trailing; i > 0; i--, code >>= 6) bytes[i] = (unsigned char)(0x80 | (code & 0x3F));
    bytes[0] = (unsigned char)(leads[n_trailing] | code);
    qd_text_append(text, bytes, n_trailing + 1);
}

static bool parse_hex(const char *text, size_t n_digits, uint32_t *code) {
    char digits[9] = {0};
    memcpy(digits, text, strnlen(text, n_digits));
    *code = (uint32_t)strtoul(digits, NULL, 16);
    return strspn(digits, "0123456789abcdefABCDEF") == n_digits && *code <= LAST_CODE_POINT;
}

bool qd_unescape_unicode(const qd_text *line, qd_text *out) {
    for (const char *c = line->data; c < line->data + line->length; c++) {
        uint32_t code = (unsigned char)*c;
        if (*c == '\\' && (c[1] == 'u' || c[1] == 'U')) {
            size_t n_digits = c[1] == 'u' ? 4 : 8;
            if (!parse_hex(c + 2, n_digits, &code)) return false;
            c += 1 + n_digits;
        }
        qd_text_add_code_point(out, code);
    }
    return true;
}

bool qd_unescape_quoted(const qd_text *line, qd_text *out) {
    static const char letters[] = "nrt\\'\"", meanings[] = "\n\r\t\\'\"";
    if (line->length < 2) return false;
    const char *last = line->data + line->length - 1;
    if ((*last != '\'' && *last != '"') || *last != line->data[0]) return false;
    for (const char *c = line->data + 1; c < last; c++) {
        uint32_t code = (unsigned char)*c;
        const char *letter = *c == '\\' && c[1] ? strchr(letters, c[1]) : NULL;
        if (letter) {
            code = (unsigned char)meanings[letter - letters];
            c++;
        } else if (*c == '\\') {
            if (c[1] != 'x' || !parse_hex(c + 2, 2, &code)) return false;
            c += 3;
        }
        qd_text_repeat(out, (char)code, 1);
    }
    return true;
}
