#include "charsmap.h"

#include "file.h"

#include <string.h>

/* A unit of the trie has its label in bits 0-7, "a text ends here" in bit 8, and from bit 10 the offset of
 * its children, which bit 9 multiplies by 256. The child with the label 0 holds a value, and has bit 31 set.
 */
#define IS_VALUE 0x80000000U
enum { LABEL = 0xFF, HAS_LEAF = 1 << 8, IS_FAR = 1 << 9, OFFSET_SHIFT = 10 };

static qd_status refuse(void) {
    return qd_fail("its precompiled_charsmap is not valid; " QD_DAMAGED);
}

qd_status qd_charsmap_from_base64(const char *encoded, qd_text *map) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    unsigned bits = 0, n_bits = 0;
    for (const char *at = encoded; at && *at && *at != '='; at++) {
        const char *digit = strchr(digits, *at);
        if (!digit) return refuse();
        bits = (bits & 0xFF) << 6 | (unsigned)(digit - digits);
        n_bits += 6;
        if (n_bits < 8) continue;
        n_bits -= 8;
        qd_text_append(map, &(uint8_t){(uint8_t)(bits >> n_bits)}, 1);
    }
    return qd_text_status(map);
}

/* Zero beyond the end. */
static uint32_t word_at(const qd_text *map, uint64_t index) {
    uint32_t word = 0;
    if (index < map->length / sizeof word) memcpy(&word, map->data + index * sizeof word, sizeof word);
    return word;
}

static uint64_t replacements_offset(const qd_text *map) {
    return sizeof(uint32_t) + (uint64_t)word_at(map, 0);
}

qd_status qd_charsmap_check(const qd_text *map) {
    if (!map->length) return QD_OK;
    return replacements_offset(map) < map->length && !map->data[map->length - 1] ? QD_OK : refuse();
}

static uint32_t children_of(uint32_t unit) {
    return unit >> OFFSET_SHIFT << (unit & IS_FAR ? 8 : 0);
}

const char *qd_charsmap_replacement(const qd_text *map, const char *text) {
    const char *replacement = NULL;
    uint64_t node = children_of(word_at(map, 1));
    for (const uint8_t *at = (const uint8_t *)text; *at; at++) {
        node ^= *at;
        uint32_t unit = word_at(map, 1 + node);
        if ((unit & (IS_VALUE | LABEL)) != *at) break;
        node ^= children_of(unit);
        uint64_t offset = replacements_offset(map) + (word_at(map, 1 + node) & ~IS_VALUE);
        if (unit & HAS_LEAF && offset < map->length) replacement = map->data + offset;
    }
    return replacement;
}
