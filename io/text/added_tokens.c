/* The tokens that are cut out of a text before the tokenizer's model sees it. They have their ids already;
 * this finds the flags with which transformers looks for them. */
#include "text_encoder.h"

#include <stdlib.h>

typedef struct {
    const char *text;
    bool is_normalized, strips_left, strips_right, is_single_word;
} added_token;

struct qd_added_tokens {
    QD_LIST(added_token) list;
    qd_dictionary places; /* in the list */
    qd_trie raw, normalized;
};

static const char *const special_lists[] = {"extra_special_tokens", "additional_special_tokens"};

static bool is_listed(const qd_text_encoder *e, const char *text) {
    return qd_dictionary_find(&e->added->places, text, &(uint64_t){0});
}

/* `flags` is transformers' AddedToken, or NULL. The last call for a text wins. */
static qd_status add(qd_text_encoder *e, const char *text, const json_object *flags, bool is_special) {
    struct qd_added_tokens *added = e->added;
    if (!text || !*text) return QD_OK;
    if (!qd_is_utf8(text)) return qd_fail("an added token is not in UTF-8");
    is_special = qd_json_get_flag(flags, "special", is_special);
    added_token token = {.text = text,
                         .is_normalized = qd_json_get_flag(flags, "normalized", !is_special),
                         .strips_left = qd_json_get_flag(flags, "lstrip", false),
                         .strips_right = qd_json_get_flag(flags, "rstrip", false),
                         .is_single_word = qd_json_get_flag(flags, "single_word", false)};
    uint64_t place = added->list.count;
    qd_dictionary_find(&added->places, text, &place);
    if (place < added->list.count) {
        added->list.items[place] = token;
        return QD_OK;
    }
    QD_APPEND(added->list, token);
    return qd_dictionary_add(&added->places, text, place);
}

/* Naming a token makes it special, unless it is added already. */
static qd_status add_special(qd_text_encoder *e, const char *text, const json_object *flags) {
    return text && !is_listed(e, text) ? add(e, text, flags, true) : QD_OK;
}

static qd_status add_listed(qd_text_encoder *e) {
    const qd_tokenizer *t = &e->files;
    json_object *by_id = qd_json_get(t->settings, "added_tokens_decoder", json_type_object);
    json_object *listed = by_id && e->class ? NULL : qd_json_get(t->json, "added_tokens", json_type_array);
    for (size_t i = 0; i < qd_json_length(listed); i++) {
        json_object *token = json_object_array_get_idx(listed, i);
        QD_TRY(add(e, qd_token_text(token), token, false));
    }
    for (struct lh_entry *entry = by_id ? json_object_get_object(by_id)->head : NULL; entry;
         entry = entry->next)
        QD_TRY(add(e, qd_token_text(lh_entry_v(entry)), lh_entry_v(entry), false));
    /* Each part between them gets SentencePiece's space, which they must not get themselves. */
    for (size_t i = 0; !e->class && t->rules.adds_space_prefix && i < e->added->list.count; i++)
        e->added->list.items[i].is_normalized = false;
    return QD_OK;
}

static qd_status add_named(qd_text_encoder *e) {
    const qd_tokenizer *t = &e->files;
    json_object_object_foreach(t->named, key, text) {
        json_object *flags = NULL;
        qd_find_token_setting(t, key, &flags);
        QD_TRY(add_special(e, qd_json_as_string(text), flags));
    }
    for (size_t i = 0; i < QD_COUNT(special_lists); i++) {
        json_object *list = NULL;
        qd_find_token_setting(t, special_lists[i], &list);
        for (size_t k = 0; k < qd_json_length(list); k++) {
            json_object *token = json_object_array_get_idx(list, k);
            QD_TRY(add_special(e, qd_token_text(token), token));
        }
    }
    return QD_OK;
}

static qd_status add_default(qd_text_encoder *e, const char *key, const char *text) {
    bool applies = !qd_named_token(&e->files, key) && qd_find_token(&e->files, text) != QD_NO_TOKEN;
    return applies ? add_special(e, text, NULL) : QD_OK;
}

static qd_status add_defaults(qd_text_encoder *e) {
    for (const char *const *name = e->class ? e->class->defaults : NULL; name && *name; name += 2)
        QD_TRY(add_default(e, name[0], name[1]));
    if (e->class || e->files.json) return QD_OK;
    if (e->unknown_id != QD_NO_ID) QD_TRY(add_default(e, "unk_token", e->files.tokens[e->unknown_id].text));
    QD_TRY(add_default(e, "bos_token", e->files.bos_piece));
    return add_default(e, "eos_token", e->files.eos_piece);
}

/* A config's list of special tokens takes the place of SentencePiece's. */
static qd_status add_special_pieces(qd_text_encoder *e) {
    const qd_tokenizer *t = &e->files;
    for (size_t i = 0; !t->pattern && i < QD_COUNT(special_lists); i++)
        if (qd_json_get(t->settings, special_lists[i], json_type_array)) return QD_OK;
    for (uint64_t id = 0; t->file && id < t->n_tokens; id++)
        if (e->own_types[id] == QD_PIECE_CONTROL || (e->class && e->own_types[id] == QD_PIECE_USER))
            QD_TRY(add_special(e, t->tokens[id].text, NULL));
    return QD_OK;
}

/* added_tokens.json came before added_tokens_decoder, and has no flags. */
static qd_status add_oldest(qd_text_encoder *e) {
    const qd_tokenizer *t = &e->files;
    if (!t->added || qd_json_get(t->settings, "added_tokens_decoder", json_type_object)) return QD_OK;
    for (struct lh_entry *entry = json_object_get_object(t->added)->head; entry; entry = entry->next)
        if (!is_listed(e, lh_entry_k(entry)))
            QD_TRY(add(e, lh_entry_k(entry), NULL, !e->class && t->rules.adds_space_prefix));
    return QD_OK;
}

qd_status qd_collect_added_tokens(qd_text_encoder *e) {
    QD_NEED(e->added = calloc(1, sizeof *e->added));
    QD_TRY(add_listed(e));
    QD_TRY(add_named(e));
    QD_TRY(add_oldest(e));
    QD_TRY(add_defaults(e));
    QD_TRY(add_special_pieces(e));
    for (uint32_t i = 0; i < e->added->list.count; i++) {
        const added_token *token = &e->added->list.items[i];
        qd_chars text = {.data = token->text, .length = strlen(token->text)};
        if (token->is_normalized) QD_TRY(qd_normalize_text(e, &text, &(bool){false}));
        QD_TRY(qd_trie_add(token->is_normalized ? &e->added->normalized : &e->added->raw, text, i));
    }
    return QD_OK;
}

static bool is_within_word(qd_chars text, qd_trie_match match) {
    return (match.start > 0 && qd_is_word_character(qd_previous_character(text, &match.start))) ||
           (match.end < text.length && qd_is_word_character(qd_next_character(text, &match.end)));
}

static qd_status emit(qd_text_encoder *e, const added_token *token) {
    uint64_t id = qd_find_token(&e->files, token->text);
    if (id == QD_NO_TOKEN)
        return qd_fail(
            "it has the added token '%s', which is beyond the model's vocab_size; take that out of the text",
            token->text);
    QD_TRY(qd_count_text_work(e));
    return qd_emit_id(e, (uint32_t)id);
}

typedef qd_status (*next_stage)(qd_text_encoder *e, qd_chars text, bool is_first);

static qd_status cut(qd_text_encoder *e, const qd_trie *trie, qd_chars text, bool is_first,
                     next_stage encode) {
    size_t done = 0, spaces_end = 0;
    for (qd_trie_match match = {0}; qd_trie_find(trie, text, match.end, &match);) {
        const added_token *token = &e->added->list.items[match.value];
        if (token->is_single_word && is_within_word(text, match)) continue;
        qd_chars before = qd_chars_between(text, done, qd_max(done, match.start));
        if (token->strips_left) before.length = qd_find_last_spaces(before);
        if (before.length) QD_TRY(encode(e, before, is_first && done == 0));
        QD_TRY(emit(e, token));
        /* The search goes on within the stripped spaces, where it may find a token of spaces. */
        if (token->strips_right) spaces_end = qd_skip_spaces(text, qd_max(spaces_end, match.end));
        done = token->strips_right ? spaces_end : match.end;
    }
    return done < text.length ? encode(e, qd_chars_between(text, done, text.length), is_first && done == 0)
                              : QD_OK;
}

static qd_status encode_between_raw_tokens(qd_text_encoder *e, qd_chars text, bool is_first) {
    QD_TRY(qd_normalize_text(e, &text, &is_first));
    return cut(e, &e->added->normalized, text, is_first, qd_encode_words);
}

qd_status qd_encode_text(qd_text_encoder *e, qd_chars text) {
    return cut(e, &e->added->raw, text, true, encode_between_raw_tokens);
}

void qd_free_added_tokens(struct qd_added_tokens *added) {
    if (!added) return;
    free(added->list.items);
    qd_dictionary_free(&added->places);
    qd_trie_free(&added->raw);
    qd_trie_free(&added->normalized);
    free(added);
}
