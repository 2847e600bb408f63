#include "vocabulary.h"

#include "arithmetic.h"
#include "file.h"
#include "json_text.h"
#include "lines.h"
#include "sentencepiece.h"

#include <stdlib.h>
#include <string.h>
#include <yaml.h>

enum { MAX_FILE_MIB = 512, MAX_WORDS = 1 << 24 };

#define NO_ID UINT64_MAX

/* Of a word that is listed twice, Marian keeps the first id. */
static qd_status add_word(qd_vocabulary *vocabulary, const char *word, uint64_t id) {
    if (id >= MAX_WORDS) return qd_fail("the id of '%s' is not a number from 0 to 2^24 - 1; mend it", word);
    if (qd_dictionary_find(&vocabulary->ids, word, &id)) return QD_OK;
    vocabulary->size = qd_max(vocabulary->size, id + 1);
    vocabulary->has_id_one |= id == 1;
    return qd_dictionary_add(&vocabulary->ids, word, id);
}

static qd_status add_line(void *context, char *line) {
    qd_vocabulary *vocabulary = context;
    uint64_t id;
    if (*line && vocabulary->has_blank_line)
        return qd_fail("a blank line comes before it, so its id is in doubt; remove that line, or put its "
                       "word back");
    if (!*line) {
        vocabulary->has_blank_line = true;
        return QD_OK;
    }
    if (qd_dictionary_find(&vocabulary->ids, line, &id))
        return qd_fail("'%s' is listed twice; give the vocabulary that the model was trained with", line);
    return add_word(vocabulary, line, vocabulary->size);
}

static qd_status add_piece(void *context, const qd_piece *piece) {
    qd_vocabulary *vocabulary = context;
    uint64_t id = vocabulary->size;
    const char *word = qd_arena_copy(&vocabulary->ids.keys, piece->text, piece->length);
    QD_NEED(word);
    if (piece->type == QD_PIECE_UNKNOWN) vocabulary->unknown_id = id;
    QD_TRY(add_word(vocabulary, word, id));
    vocabulary->size = id + 1;
    return QD_OK;
}

static qd_status add_member(void *vocabulary, const qd_json_member *member) {
    bool is_integer = json_object_is_type(member->value, json_type_int);
    return add_word(vocabulary, member->key,
                    is_integer ? (uint64_t)json_object_get_int64(member->value) : NO_ID);
}

/* Marian's parser takes raw characters that YAML forbids or reads as line breaks, and vocabularies from web
 * text have them. Each of their bytes passes through libyaml as this private character and two hex digits. */
#define HIDING_MARK "\xF4\x8F\xBF\xBD"

static size_t n_bytes_to_hide(const char *text) {
    static const char *const others[] = {"\xE2\x80\xA8", "\xE2\x80\xA9", "\xEF\xBF\xBE", "\xEF\xBF\xBF",
                                         HIDING_MARK};
    unsigned char first = (unsigned char)text[0], second = (unsigned char)text[1];
    if (first == 0x7F || (first < ' ' && !strchr("\t\n\r", first))) return 1;
    if (first == 0xC2 && second >= 0x80 && second <= 0x9F) return 2;
    for (size_t i = 0; i < QD_COUNT(others); i++)
        if (qd_starts_with(text, others[i])) return strlen(others[i]);
    return 0;
}

static qd_status hide_forbidden(const qd_text *text, qd_text *hidden) {
    const char *start = text->data, *end = start + text->length;
    /* UTF-16 is left to libyaml. */
    for (const char *at = memchr(start, '\0', text->length) ? end : start; at < end;) {
        size_t n_bytes = n_bytes_to_hide(at);
        if (n_bytes == 0) {
            at++;
            continue;
        }
        qd_text_append(hidden, start, (size_t)(at - start));
        for (start = at + n_bytes; at < start; at++) qd_text_format(hidden, HIDING_MARK "%02x", (uint8_t)*at);
    }
    qd_text_append(hidden, start, (size_t)(end - start));
    return qd_text_status(hidden);
}

static const char *reveal(char *word) {
    enum { MARK_BYTES = sizeof HIDING_MARK - 1 };
    char *to = word;
    for (const char *from = word; *from; to++) {
        bool is_hidden = qd_starts_with(from, HIDING_MARK) && strnlen(from + MARK_BYTES, 2) == 2;
        *to = *from;
        if (is_hidden) *to = (char)strtoul((char[]){from[MARK_BYTES], from[MARK_BYTES + 1], '\0'}, NULL, 16);
        from += is_hidden ? MARK_BYTES + 2 : 1;
    }
    *to = '\0';
    return word;
}

static qd_status next_event(yaml_parser_t *parser, yaml_event_t *event) {
    yaml_event_delete(event);
    if (yaml_parser_parse(parser, event)) return QD_OK;
    if (parser->error == YAML_READER_ERROR)
        return qd_fail("it is not valid YAML (%s); save it as UTF-8", parser->problem);
    return qd_fail("it is not valid YAML (%s at line %zu); mend it",
                   parser->problem ? parser->problem : "out of memory", parser->mark.line + 1);
}

static qd_status add_pairs(qd_vocabulary *vocabulary, yaml_parser_t *parser, yaml_event_t *key,
                           yaml_event_t *value) {
    do QD_TRY(next_event(parser, key));
    while (key->type == YAML_STREAM_START_EVENT || key->type == YAML_DOCUMENT_START_EVENT);
    for (bool is_map = key->type == YAML_MAPPING_START_EVENT; is_map;) {
        QD_TRY(next_event(parser, key));
        if (key->type == YAML_MAPPING_END_EVENT) return QD_OK;
        QD_TRY(next_event(parser, value));
        if (key->type != YAML_SCALAR_EVENT || value->type != YAML_SCALAR_EVENT) break;
        const char *id = (const char *)value->data.scalar.value;
        bool is_number = *id && !id[strspn(id, "0123456789")];
        QD_TRY_IN(add_word(vocabulary, reveal((char *)key->data.scalar.value),
                           is_number ? strtoull(id, NULL, 10) : NO_ID),
                  "line %zu", key->start_mark.line + 1);
    }
    return qd_fail("line %zu: not of the form `WORD: ID`; put the word in quotes", key->start_mark.line + 1);
}

static qd_status read_yaml(qd_vocabulary *vocabulary, const qd_text *text) {
    yaml_parser_t parser;
    yaml_event_t key = {0}, value = {0};
    qd_text hidden = {0};
    if (!yaml_parser_initialize(&parser)) return qd_fail_memory();
    qd_status status = hide_forbidden(text, &hidden);
    if (status == QD_OK) {
        yaml_parser_set_input_string(&parser, (const unsigned char *)hidden.data, hidden.length);
        status = add_pairs(vocabulary, &parser, &key, &value);
    }
    qd_text_free(&hidden);
    yaml_event_delete(&key);
    yaml_event_delete(&value);
    yaml_parser_delete(&parser);
    return status;
}

static qd_status parse(qd_vocabulary *vocabulary, const char *path, const qd_text *text) {
    if (qd_has_suffix(path, ".spm") || qd_has_suffix(path, ".model"))
        return qd_each_piece(text, add_piece, vocabulary);
    QD_TRY(qd_has_suffix(path, ".json")
               ? qd_json_each_member(text->data, text->length, add_member, vocabulary)
               : read_yaml(vocabulary, text));
    /* Nematus's vocabularies have the unknown word at 1, as "UNK" or not at all. */
    uint64_t id = NO_ID;
    qd_dictionary_find(&vocabulary->ids, "UNK", &id);
    if (vocabulary->size > 1 && (id == 1 || !vocabulary->has_id_one)) vocabulary->unknown_id = 1;
    return QD_OK;
}

static qd_status read_whole(qd_vocabulary *vocabulary, const qd_store *store) {
    if (store->size_bytes > MAX_FILE_MIB * QD_MIB)
        return qd_fail("%s: it passes the limit of %d MiB; give a vocabulary", store->label, MAX_FILE_MIB);
    qd_text text = {0};
    qd_status status = qd_side_file_load(
        &(qd_side_file){.name = store->label, .size_bytes = store->size_bytes, .store = store}, &text);
    if (status == QD_OK && (status = parse(vocabulary, store->label, &text)) != QD_OK)
        qd_prefix_message("%s", store->label);
    qd_text_free(&text);
    return status;
}

qd_status qd_vocabulary_read(qd_vocabulary *vocabulary, const char *path, qd_model *inputs) {
    static const char *const suffixes[] = {".yml", ".yaml", ".json", ".spm", ".model"};
    bool is_structured = false;
    for (size_t i = 0; i < QD_COUNT(suffixes); i++) is_structured |= qd_has_suffix(path, suffixes[i]);
    if (qd_has_suffix(path, ".fsv"))
        return qd_fail("%s: qdist does not read factored vocabularies; use Marian's own marian-conv", path);
    qd_store *store;
    vocabulary->unknown_id = NO_ID;
    QD_TRY(qd_add_file_store(inputs, path, QD_STORE_FILE, &store));
    QD_TRY(is_structured ? read_whole(vocabulary, store) : qd_each_line(path, add_line, vocabulary));
    if (vocabulary->unknown_id != NO_ID ||
        qd_dictionary_find(&vocabulary->ids, "<unk>", &vocabulary->unknown_id))
        return QD_OK;
    return qd_fail(
        "%s: it has no <unk>; give one of Marian's vocabularies, with the suffix .yml, .json or .spm "
        "unless it is a word a line",
        path);
}
