/* The model in a tokenizer.json. Old files do not give its type, so its members tell. */
#include "arithmetic.h"
#include "file.h"
#include "tokenizer_parts.h"

#include <fnmatch.h>
#include <string.h>

static void set_token(qd_tokenizer *t, uint64_t id, const char *text, float score) {
    t->n_used = qd_max(t->n_used, id + 1);
    if (id >= t->n_tokens) return;
    bool is_byte = t->kind != QD_BYTE_LEVEL_BPE && fnmatch("<0x[0-9A-F][0-9A-F]>", text, 0) == 0;
    t->tokens[id] =
        (qd_token){.text = text, .score = score, .type = is_byte ? QD_PIECE_BYTE : QD_PIECE_NORMAL};
}

static void mark_unknown(qd_tokenizer *t, uint64_t id) {
    if (id < t->n_tokens && t->kind != QD_BYTE_LEVEL_BPE) t->tokens[id].type = QD_PIECE_UNKNOWN;
}

static qd_status read_bpe(qd_tokenizer *t, const json_object *model) {
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t i = 0; i < QD_COUNT(affixes); i++) {
        const char *affix = qd_json_get_string(model, affixes[i]);
        if (affix && *affix)
            return qd_fail("its model has the %s '%s', which llama.cpp lacks; " QD_NOT_IN_GGUF, affixes[i],
                           affix);
    }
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
    if (!is_unigram && !qd_json_get(model, "merges", json_type_array))
        return qd_fail("its model is neither BPE nor Unigram; " QD_NOT_IN_GGUF);
    QD_TRY(qd_read_normalizer(qd_json_get(t->json, "normalizer", json_type_object), &t->rules));
    t->kind = is_unigram ? QD_UNIGRAM : is_byte_level(t, splitting) ? QD_BYTE_LEVEL_BPE : QD_PIECE_BPE;
    if (t->kind != QD_BYTE_LEVEL_BPE) QD_TRY(qd_read_piece_splitting(splitting, &t->rules));
    QD_TRY(is_unigram ? read_unigram(t, model) : read_bpe(t, model));
    return check_size(t);
}
