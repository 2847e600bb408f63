/* How a text is normalized: SentencePiece's compiled rules, and its few switches. */
#include "tokenizer_parts.h"

#include "arithmetic.h"
#include "file.h"

#include <string.h>

/* SentencePiece's compiled normalization rules: a u32 size, a double-array trie of that many bytes over the
 * texts to replace, and their replacements, each ended by a NUL. An empty map replaces nothing. */

/* A unit of the trie has its label in bits 0-7, "a text ends here" in bit 8, and from bit 10 the offset of
 * its children, which bit 9 multiplies by 256. The child with the label 0 holds a value, and has bit 31 set.
 */
#define IS_VALUE 0x80000000U
enum { LABEL = 0xFF, HAS_LEAF = 1 << 8, IS_FAR = 1 << 9, OFFSET_SHIFT = 10 };

static qd_status refuse(void) {
    return qd_fail("its precompiled_charsmap is not valid; " QD_DAMAGED);
}

qd_status qd_charsmap_from_base64(const char *encoded, qd_text *map) {
    if (encoded && *qd_decode_base64(encoded, map)) return refuse();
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

/* The steps with which tokenizer.json spells out SentencePiece's few switches, read back as those switches.
 */

static bool has_value(const json_object *step, const char *key, const char *value) {
    const char *text = qd_json_get_string(step, key);
    return text && strcmp(text, value) == 0;
}

static bool has_pattern(const json_object *step, const char *literal_or_regex) {
    json_object *pattern = qd_json_get(step, "pattern", json_type_object);
    return has_value(pattern, "Regex", literal_or_regex) ||
           (strcmp(literal_or_regex, " ") == 0 && has_value(pattern, "String", " "));
}

static qd_status refuse_step(const json_object *step, const char *key) {
    const char *type = qd_json_get_string(step, "type");
    return qd_fail(
        "its %s has a %s step that llama.cpp cannot apply, so texts would get other tokens; " QD_NOT_IN_GGUF,
        key, type ? type : "nameless");
}

static bool read_replacement(const json_object *step, qd_text_rules *rules) {
    const struct {
        const char *pattern, *content;
        bool *rule;
    } known[] = {
        {" ", QD_METASPACE, &rules->escapes_spaces},
        {" {2,}", " ", &rules->removes_extra_spaces},
        {" {2,}", QD_METASPACE, &rules->removes_extra_spaces},
        {"\\A +| +\\z", "", &rules->removes_extra_spaces},
        {"(?<!\\n)^", QD_METASPACE, &rules->adds_space_prefix},
        {"\\A" QD_METASPACE, QD_METASPACE QD_METASPACE, &rules->adds_space_prefix},
    };
    for (size_t i = 0; i < QD_COUNT(known); i++) {
        if (!has_pattern(step, known[i].pattern) || !has_value(step, "content", known[i].content)) continue;
        *known[i].rule = true;
        return true;
    }
    return false;
}

static qd_status read_step(const json_object *step, qd_text_rules *rules, const json_object **strip) {
    json_object *sequence = qd_json_get(step, "normalizers", json_type_array);
    for (size_t i = 0; i < qd_json_length(sequence); i++)
        QD_TRY(read_step(json_object_array_get_idx(sequence, i), rules, strip));
    rules->has_nfc |= has_value(step, "type", "NFC");
    /* Text is in NFC already, as keyboards and nearly all programs produce it. */
    if (!step || sequence || has_value(step, "type", "NFC")) return QD_OK;
    if (has_value(step, "type", "Replace") && read_replacement(step, rules)) return QD_OK;
    if (has_value(step, "type", "Precompiled") && !rules->charsmap.length)
        return qd_charsmap_from_base64(qd_json_get_string(step, "precompiled_charsmap"), &rules->charsmap);
    if (has_value(step, "type", "Prepend") && has_value(step, "prepend", QD_METASPACE))
        rules->adds_space_prefix = true;
    else if (has_value(step, "type", "Strip"))
        *strip = step;
    else
        return refuse_step(step, "normalizer");
    return QD_OK;
}

qd_status qd_read_normalizer(const json_object *step, qd_text_rules *rules) {
    const json_object *strip = NULL;
    QD_TRY(read_step(step, rules, &strip));
    bool strips =
        qd_json_get_flag(strip, "strip_left", false) || qd_json_get_flag(strip, "strip_right", false);
    return strips && !rules->removes_extra_spaces ? refuse_step(strip, "normalizer") : QD_OK;
}

static bool read_metaspace(const json_object *step, qd_text_rules *rules) {
    bool prepends =
        qd_json_get_flag(step, "add_prefix_space", true) && !has_value(step, "prepend_scheme", "never");
    /* It would put a space before each part that an earlier step has cut. */
    if (prepends && !has_value(step, "prepend_scheme", "first") &&
        (rules->splits_digits || rules->user_pieces))
        return false;
    if (rules->splits_at_whitespace && (!prepends || has_value(step, "prepend_scheme", "first")))
        return false;
    rules->escapes_spaces = true;
    if (prepends && !rules->adds_space_prefix)
        rules->prepend_scheme = has_value(step, "prepend_scheme", "first") ? "first" : "always";
    rules->adds_space_prefix |= prepends;
    rules->splits_at_spaces |= qd_json_get_flag(step, "split", true);
    return has_value(step, "replacement", QD_METASPACE);
}

static bool read_split(const json_object *step, qd_text_rules *rules) {
    if (qd_json_get_flag(step, "invert", false)) return false;
    if (rules->escapes_spaces && has_pattern(step, " ")) return true; /* none is left to split at */
    if (rules->user_pieces || !has_value(step, "behavior", "Isolated")) return false;
    rules->user_pieces = qd_json_get_string(qd_json_get(step, "pattern", json_type_object), "Regex");
    return rules->user_pieces != NULL;
}

qd_status qd_read_piece_splitting(const json_object *step, qd_text_rules *rules) {
    json_object *sequence = qd_json_get(step, "pretokenizers", json_type_array);
    for (size_t i = 0; i < qd_json_length(sequence); i++)
        QD_TRY(qd_read_piece_splitting(json_object_array_get_idx(sequence, i), rules));
    if (!step || sequence) return QD_OK;
    if (has_value(step, "type", "Metaspace") && read_metaspace(step, rules)) return QD_OK;
    if (has_value(step, "type", "Split") && read_split(step, rules)) return QD_OK;
    if (has_value(step, "type", "Digits"))
        rules->splits_digits = true;
    else if (has_value(step, "type", "WhitespaceSplit") && !rules->escapes_spaces)
        rules->splits_at_whitespace = rules->splits_at_spaces = rules->removes_extra_spaces = true;
    else
        return refuse_step(step, "pre_tokenizer");
    return QD_OK;
}
