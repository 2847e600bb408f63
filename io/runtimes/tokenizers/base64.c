#include "tokenizer_parts.h"

#include <string.h>

static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

const char *qd_decode_base64(const char *encoded, qd_text *bytes) {
    unsigned bits = 0, n_bits = 0;
    for (const char *digit; *encoded && (digit = strchr(digits, *encoded)); encoded++) {
        bits = (bits & 0xFF) << 6 | (unsigned)(digit - digits);
        n_bits += 6;
        if (n_bits < 8) continue;
        n_bits -= 8;
        qd_text_append(bytes, &(uint8_t){(uint8_t)(bits >> n_bits)}, 1);
    }
    return encoded + strspn(encoded, "=");
}

void qd_encode_base64(const qd_text *bytes, qd_text *encoded) {
    for (size_t start = 0; start < bytes->length; start += 3) {
        uint8_t group[3] = {0};
        size_t n_bytes = qd_min(bytes->length - start, sizeof group);
        memcpy(group, bytes->data + start, n_bytes);
        unsigned bits = (unsigned)(group[0] << 16 | group[1] << 8 | group[2]);
        for (size_t i = 0; i <= n_bytes; i++) qd_text_append(encoded, &digits[bits >> (18 - 6 * i) & 63], 1);
        qd_text_repeat(encoded, '=', sizeof group - n_bytes);
    }
}
