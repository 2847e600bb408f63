/* Reading a tokenizer's model, from tokenizer.json or from SentencePiece's file. */
#include "tokenizer_parts.h"

#include "arithmetic.h"
#include "file.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <string.h>

/* The model in a tokenizer.json. Old files do not give its type, so its members tell. */

static void set_token(qd_tokenizer *t, uint64_t id, const char *text, float score) {
    t->n_used = qd_max(t->n_used, id + 1);
    if (id >= t->n_tokens) return;
    bool is_byte = t->kind != QD_BYTE_LEVEL_BPE && t->kind != QD_WORD_PIECE &&
                   fnmatch("<0x[0-9A-F][0-9A-F]>", text, 0) == 0;
    t->tokens[id] =
        (qd_token){.text = text, .score = score, .type = is_byte ? QD_PIECE_BYTE : QD_PIECE_NORMAL};
}

static void mark_unknown(qd_tokenizer *t, uint64_t id) {
    if (id < t->n_tokens && t->kind != QD_BYTE_LEVEL_BPE) t->tokens[id].type = QD_PIECE_UNKNOWN;
}

static qd_status read_vocabulary(qd_tokenizer *t, const json_object *model) {
    json_object *vocabulary = qd_json_get(model, "vocab", json_type_object);
    if (!vocabulary) return qd_fail("its model has no vocab; " QD_DAMAGED);
    json_object_object_foreach(vocabulary, text, value) {
        if (!json_object_is_type(value, json_type_int) || json_object_get_int64(value) < 0)
            return qd_fail("the token '%s' has no id; " QD_DAMAGED, text);
        set_token(t, (uint64_t)json_object_get_int64(value), text, QD_LOWEST_SCORE);
    }
    const char *unknown = qd_json_get_string(model, "unk_token");
    uint64_t id;
    if (unknown && qd_json_get_count(vocabulary, unknown, &id)) mark_unknown(t, id);
    return QD_OK;
}

static qd_status read_bpe(qd_tokenizer *t, const json_object *model) {
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t i = 0; i < QD_COUNT(affixes); i++) {
        const char *affix = qd_json_get_string(model, affixes[i]);
        if (affix && *affix)
            return qd_fail("its model has the %s '%s', which llama.cpp lacks; " QD_NOT_IN_GGUF, affixes[i],
                           affix);
    }
    t->merges = json_object_get(qd_json_get(model, "merges", json_type_array));
    t->ignores_merges = qd_json_get_flag(model, "ignore_merges", false);
    QD_TRY(read_vocabulary(t, model));
    return t->kind == QD_PIECE_BPE ? qd_score_by_merges(t) : QD_OK;
}

static qd_status read_unigram(qd_tokenizer *t, const json_object *model) {
    json_object *vocabulary = qd_json_get(model, "vocab", json_type_array);
    for (size_t id = 0; id < qd_json_length(vocabulary); id++) {
        json_object *pair = json_object_array_get_idx(vocabulary, id);
        if (qd_json_length(pair) != 2 ||
            !json_object_is_type(json_object_array_get_idx(pair, 0), json_type_string))
            return qd_fail("the token %zu is not a text and a score; " QD_DAMAGED, id);
        set_token(t, id, json_object_get_string(json_object_array_get_idx(pair, 0)),
                  (float)json_object_get_double(json_object_array_get_idx(pair, 1)));
    }
    uint64_t id;
    if (qd_json_get_count(model, "unk_id", &id)) mark_unknown(t, id);
    return QD_OK;
}

/* The model may list added tokens too, and only those can be left out. */
static qd_status check_size(const qd_tokenizer *t) {
    json_object *added = qd_json_get(t->json, "added_tokens", json_type_array);
    uint64_t n_placed = t->n_tokens;
    for (size_t i = 0; i < qd_json_length(added); i++) {
        uint64_t id;
        if (qd_json_get_count(json_object_array_get_idx(added, i), "id", &id))
            n_placed += id >= t->n_tokens && id < t->n_used;
    }
    return t->n_used <= n_placed ? QD_OK : qd_refuse_excess_tokens(t);
}

/* byte_fallback means nothing where a ByteLevel step has made characters of all bytes. */
static bool is_byte_level(const qd_tokenizer *t, const json_object *splitting) {
    if (qd_has_byte_level_step(splitting)) return true;
    qd_text_rules rules = {0};
    bool has_metaspace = qd_read_piece_splitting(splitting, &rules) == QD_OK && rules.escapes_spaces;
    return !has_metaspace && !t->rules.escapes_spaces &&
           !qd_json_get_flag(qd_json_model(t), "byte_fallback", false);
}

qd_status qd_read_tokenizer_json(qd_tokenizer *t) {
    json_object *model = qd_json_model(t),
                *splitting = qd_json_get(t->json, "pre_tokenizer", json_type_object);
    bool is_unigram = qd_json_get(model, "vocab", json_type_array) != NULL;
    if (qd_json_get(model, "max_input_chars_per_word", json_type_int)) {
        t->kind = QD_WORD_PIECE;
        QD_TRY(read_vocabulary(t, model));
        return check_size(t);
    }
    if (!is_unigram && !qd_json_get(model, "merges", json_type_array))
        return qd_fail("its model is not BPE, Unigram or WordPiece; " QD_NOT_IN_GGUF);
    QD_TRY(qd_read_normalizer(qd_json_get(t->json, "normalizer", json_type_object), &t->rules));
    t->kind = is_unigram ? QD_UNIGRAM : is_byte_level(t, splitting) ? QD_BYTE_LEVEL_BPE : QD_PIECE_BPE;
    if (t->kind != QD_BYTE_LEVEL_BPE) QD_TRY(qd_read_piece_splitting(splitting, &t->rules));
    QD_TRY(is_unigram ? read_unigram(t, model) : read_bpe(t, model));
    return check_size(t);
}

qd_status qd_read_json_vocabulary(qd_tokenizer *t) {
    json_object *model = qd_json_model(t);
    t->kind = qd_json_get(model, "vocab", json_type_array)                    ? QD_UNIGRAM
              : qd_json_get(model, "max_input_chars_per_word", json_type_int) ? QD_WORD_PIECE
              : qd_has_byte_level_step(qd_json_get(t->json, "pre_tokenizer", json_type_object))
                  ? QD_BYTE_LEVEL_BPE
                  : QD_PIECE_BPE;
    t->merges = json_object_get(qd_json_get(model, "merges", json_type_array));
    t->ignores_merges = qd_json_get_flag(model, "ignore_merges", false);
    QD_TRY(t->kind == QD_UNIGRAM ? read_unigram(t, model) : read_vocabulary(t, model));
    return check_size(t);
}

/* The SentencePiece model in a tokenizer.model. */

static qd_status add_piece(void *context, const qd_piece *piece) {
    qd_tokenizer *t = context;
    if (t->n_used == t->n_tokens) return qd_refuse_excess_tokens(t);
    if (piece->type < QD_PIECE_NORMAL || piece->type > QD_PIECE_BYTE)
        return qd_fail("the piece %" PRIu64 " has an unknown type; " QD_DAMAGED, t->n_used);
    if (piece->length > 1 && memchr(piece->text, '\0', piece->length))
        return qd_fail("the piece %" PRIu64 " " QD_NUL_CAUSE "; " QD_NOT_IN_GGUF, t->n_used);
    const char *text = qd_arena_copy(&t->arena, piece->text, piece->length);
    QD_NEED(text);
    t->tokens[t->n_used++] = (qd_token){.text = text,
                                        .score = piece->score,
                                        .type = (int32_t)piece->type,
                                        .is_user_piece = piece->type == QD_PIECE_USER};
    return QD_OK;
}

qd_status qd_read_sentencepiece(qd_tokenizer *t, const qd_text *content) {
    qd_piece_settings settings;
    QD_TRY(qd_each_piece(content, add_piece, t));
    QD_TRY(qd_read_piece_settings(content, &settings));
    if (settings.model_type == QD_WORD_MODEL || settings.treats_whitespace_as_suffix)
        return qd_fail("it has %s, which llama.cpp lacks; " QD_NOT_IN_GGUF,
                       settings.treats_whitespace_as_suffix ? "treat_whitespace_as_suffix"
                                                            : "a model of whole words");
    /* A model of characters is a BPE with nothing to merge. */
    t->kind = settings.model_type == QD_UNIGRAM_MODEL ? QD_UNIGRAM : QD_PIECE_BPE;
    t->rules = (qd_text_rules){.escapes_spaces = settings.escapes_whitespaces,
                               .adds_space_prefix = settings.adds_dummy_prefix,
                               .removes_extra_spaces = settings.removes_extra_whitespaces};
    t->adds_bos = true;
    QD_NEED(t->bos_piece = qd_arena_copy(&t->arena, settings.bos_piece.data, settings.bos_piece.length));
    QD_NEED(t->eos_piece = qd_arena_copy(&t->arena, settings.eos_piece.data, settings.eos_piece.length));
    qd_text_append(&t->rules.charsmap, settings.charsmap.data, settings.charsmap.length);
    return qd_text_status(&t->rules.charsmap);
}
