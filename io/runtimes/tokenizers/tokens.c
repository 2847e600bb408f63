/* A tokenizer's table of tokens, and its entries. */
#include "entries.h"

#include "arithmetic.h"
#include "tokenizer_parts.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

qd_status qd_set_text(json_object *object, const char *key, const char *text) {
    json_object *value = json_object_new_string(text);
    QD_NEED(value);
    if (json_object_object_add(object, key, value) == 0) return QD_OK;
    json_object_put(value);
    return qd_fail_memory();
}

qd_status qd_refuse_excess_tokens(const qd_tokenizer *t) {
    return qd_fail("it has more tokens than the model's vocab_size of %" PRIu64
                   "; use the tokenizer that was saved with these weights",
                   t->n_tokens);
}

qd_status qd_index_tokens(qd_tokenizer *t) {
    for (uint64_t id = 0, first; id < t->n_tokens; id++) {
        qd_token *token = &t->tokens[id];
        if (token->text && !*token->text) *token = (qd_token){0};
        if (!token->text) continue;
        if (qd_dictionary_find(&t->ids, token->text, &first))
            return qd_fail("its tokenizer has '%s' at the ids %" PRIu64 " and %" PRIu64
                           ", which llama.cpp cannot load; rename one of them",
                           token->text, first, id);
        QD_TRY(qd_dictionary_add(&t->ids, token->text, id));
    }
    return QD_OK;
}

uint64_t qd_find_token(const qd_tokenizer *t, const char *text) {
    uint64_t id = QD_NO_TOKEN;
    if (text) qd_dictionary_find(&t->ids, text, &id);
    return id;
}

qd_status qd_rename_token(qd_tokenizer *t, uint64_t id, const char *text) {
    QD_NEED(t->tokens[id].text = qd_arena_string(&t->arena, text));
    return qd_dictionary_add(&t->ids, text, id);
}

uint64_t qd_find_spare_token(const qd_tokenizer *t) {
    uint64_t control = QD_NO_TOKEN;
    for (uint64_t id = 0; id < t->n_tokens; id++) {
        if (!t->tokens[id].text) return id;
        if (t->tokens[id].type == QD_PIECE_CONTROL) control = id;
    }
    return control;
}

/* An id without a token needs a text all the same, and one that no token has. */
static qd_status add_filler(const qd_tokenizer *t, uint64_t id, qd_text *entries) {
    qd_text filler = {0};
    qd_text_format(&filler, "[PAD%" PRIu64 "]", id);
    while (!filler.failed && qd_find_token(t, filler.data) != QD_NO_TOKEN) qd_text_add(&filler, "_");
    qd_status status = qd_text_status(&filler);
    if (status == QD_OK) qd_gguf_add_string(entries, filler.data, filler.length);
    qd_text_free(&filler);
    return status;
}

qd_status qd_describe_tokens(const qd_tokenizer *t, qd_text *entries) {
    const qd_token *end = t->tokens + t->n_tokens;
    qd_gguf_put_array(entries, "tokenizer.ggml.tokens", QD_GGUF_STRING, t->n_tokens);
    for (const qd_token *token = t->tokens; token < end; token++)
        if (token->text)
            qd_gguf_add_string(entries, token->text, strlen(token->text));
        else
            QD_TRY(add_filler(t, (uint64_t)(token - t->tokens), entries));
    qd_gguf_put_array(entries, "tokenizer.ggml.token_type", QD_GGUF_I32, t->n_tokens);
    for (const qd_token *token = t->tokens; token < end; token++)
        qd_text_append(entries, &(int32_t){token->text ? token->type : QD_PIECE_UNUSED}, sizeof(int32_t));
    if (t->kind != QD_PIECE_BPE && t->kind != QD_UNIGRAM) return QD_OK;
    qd_gguf_put_array(entries, "tokenizer.ggml.scores", QD_GGUF_F32, t->n_tokens);
    for (const qd_token *token = t->tokens; token < end; token++) {
        bool is_used = token->text && token->type != QD_PIECE_UNUSED;
        qd_text_append(entries, &(float){is_used ? token->score : QD_LOWEST_SCORE}, sizeof(float));
    }
    return QD_OK;
}

/* The tokens that are cut out of a text before the tokenizer's model sees it, from the files that
 * transformers takes them from. */

static json_object *tokens_by_id(const qd_tokenizer *t) {
    return qd_json_get(t->settings, "added_tokens_decoder", json_type_object);
}

/* special_tokens_map.json wins only in folders that are older than added_tokens_decoder. */
bool qd_find_token_setting(const qd_tokenizer *t, const char *key, json_object **value) {
    bool is_old = !tokens_by_id(t);
    return json_object_object_get_ex(is_old ? t->special_map : t->settings, key, value) ||
           json_object_object_get_ex(is_old ? t->settings : t->special_map, key, value);
}

const char *qd_token_text(json_object *token) {
    const char *text = qd_json_as_string(token);
    return text ? text : qd_json_get_string(token, "content");
}

const char *qd_named_token(const qd_tokenizer *t, const char *key) {
    return qd_json_get_string(t->named, key);
}

/* The first of each name wins. */
static qd_status name_token(qd_tokenizer *t, const char *key, const char *text) {
    return text && !qd_named_token(t, key) ? qd_set_text(t->named, key, text) : QD_OK;
}

/* A key such as use_auth_token names no token, and its value must not get into the file. */
static qd_status collect_own_names(qd_tokenizer *t) {
    if (!t->settings) return QD_OK;
    json_object_object_foreach(t->settings, key, token) {
        if (qd_ends_with(key, "_token") && !qd_starts_with(key, "add_") &&
            qd_find_token(t, qd_token_text(token)) != QD_NO_TOKEN)
            QD_TRY(name_token(t, key, qd_token_text(token)));
    }
    json_object *extra = qd_json_get(t->settings, "extra_special_tokens", json_type_object);
    if (!extra) return QD_OK;
    json_object_object_foreach(extra, name, value) QD_TRY(name_token(t, name, qd_token_text(value)));
    return QD_OK;
}

/* In the order in which transformers gives ids to those that have none. */
static qd_status collect_names(qd_tokenizer *t) {
    static const char *const usual[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                        "pad_token", "cls_token", "mask_token"};
    QD_NEED(t->named = json_object_new_object());
    for (size_t i = 0; i < QD_COUNT(usual); i++) {
        json_object *token;
        if (json_object_object_add(t->named, usual[i], NULL) != 0) return qd_fail_memory();
        if (qd_find_token_setting(t, usual[i], &token))
            QD_TRY(name_token(t, usual[i], token ? qd_token_text(token) : ""));
    }
    for (const char *const *name = t->class ? t->class->names : NULL; name && *name; name += 2)
        if (qd_find_token(t, name[1]) != QD_NO_TOKEN) QD_TRY(name_token(t, name[0], name[1]));
    return collect_own_names(t);
}

/* Whether the id is the model's. */
static bool take_id(qd_tokenizer *t, uint64_t id, const char *text) {
    if (id < t->n_tokens)
        t->n_used = qd_max(t->n_used, id + 1);
    else
        qd_mention_add(&t->beyond, text);
    return id < t->n_tokens;
}

static bool has_other_text(const qd_tokenizer *t, uint64_t id, const char *text) {
    return text && id < t->n_tokens && t->tokens[id].text && strcmp(t->tokens[id].text, text) != 0;
}

/* `flags` is transformers' AddedToken, or NULL. */
static void add_token(qd_tokenizer *t, uint64_t id, const char *text, const json_object *flags) {
    if (!text || !take_id(t, id, text)) return;
    qd_token *token = &t->tokens[id];
    if (token->type == QD_PIECE_UNKNOWN || token->type == QD_PIECE_BYTE) return;
    bool is_known = token->text && !has_other_text(t, id, text);
    bool is_control = qd_json_get_flag(flags, "special", false) || fnmatch("<|*|>", text, 0) == 0 ||
                      strcmp(text, "</s>") == 0 || token->type == QD_PIECE_CONTROL;
    bool is_new = !is_known || token->type == QD_PIECE_NORMAL;
    /* The last file to give flags wins. */
    if (flags) {
        token->strips_right = qd_json_get_flag(flags, "rstrip", false);
        token->has_other_edge_rule =
            qd_json_get_flag(flags, "lstrip", false) || qd_json_get_flag(flags, "single_word", false);
    }
    if (flags || is_new) token->is_normalized = qd_json_get_flag(flags, "normalized", true);
    if (!is_control && !is_new) return;
    /* Raw text has spaces where such a piece has none, so only the normalized text or the model finds it. */
    bool is_spaced_piece =
        is_known && !is_control && t->kind != QD_BYTE_LEVEL_BPE && strstr(text, QD_METASPACE);
    if (is_spaced_piece && !qd_json_get_flag(flags, "normalized", true)) return;
    *token = (qd_token){.text = text,
                        .score = token->text ? token->score : QD_LOWEST_SCORE,
                        .type = is_control ? QD_PIECE_CONTROL : QD_PIECE_USER,
                        .is_user_piece = is_spaced_piece,
                        .is_normalized = token->is_normalized,
                        .strips_right = token->strips_right,
                        .has_other_edge_rule = token->has_other_edge_rule};
}

/* A config may rename a piece of tokenizer.model. Beside a tokenizer.json, transformers would instead give
 * the new name an id that the model has never seen. */
static qd_status read_tokens_by_id(qd_tokenizer *t) {
    json_object_object_foreach(tokens_by_id(t), key, token) {
        uint64_t id = strtoull(key, NULL, 10);
        if (t->json && has_other_text(t, id, qd_token_text(token)))
            return qd_fail("the token %" PRIu64 " is '%s' in " QD_TOKENIZER_JSON
                           " and '%s' in " QD_TOKENIZER_CONFIG "; give it one text in both",
                           id, t->tokens[id].text, qd_token_text(token));
        add_token(t, id, qd_token_text(token), token);
    }
    return QD_OK;
}

static qd_status read_listed_tokens(qd_tokenizer *t) {
    json_object *listed = qd_json_get(t->json, "added_tokens", json_type_array);
    for (size_t i = 0; i < qd_json_length(listed); i++) {
        json_object *token = json_object_array_get_idx(listed, i);
        uint64_t id;
        if (qd_json_get_count(token, "id", &id)) add_token(t, id, qd_token_text(token), token);
    }
    if (tokens_by_id(t)) return read_tokens_by_id(t);
    if (!t->added) return QD_OK;
    json_object_object_foreach(t->added, text, value) {
        uint64_t id = (uint64_t)json_object_get_int64(value);
        if (!t->json || !has_other_text(t, id, text)) add_token(t, id, text, NULL);
    }
    return QD_OK;
}

/* A token that a config only names is special too, and takes the next id if it has none. */
static qd_status add_named_token(qd_tokenizer *t, const char *text) {
    if (!text || !*text) return QD_OK;
    uint64_t id = qd_find_token(t, text);
    if (id == QD_NO_TOKEN) {
        id = t->n_used;
        if (t->beyond.count || !take_id(t, id, text)) return QD_OK;
        t->tokens[id] = (qd_token){.score = QD_LOWEST_SCORE, .type = QD_PIECE_CONTROL};
        return qd_rename_token(t, id, text);
    }
    qd_token *token = &t->tokens[id];
    token->is_named = true;
    if (token->type != QD_PIECE_NORMAL && !token->is_user_piece) return QD_OK;
    token->type = QD_PIECE_CONTROL;
    token->is_user_piece = false;
    return QD_OK;
}

static qd_status read_named_tokens(qd_tokenizer *t) {
    QD_TRY(collect_names(t));
    for (struct lh_entry *named = json_object_get_object(t->named)->head; named; named = named->next)
        QD_TRY(add_named_token(t, json_object_get_string(lh_entry_v(named))));
    static const char *const lists[] = {"extra_special_tokens", "additional_special_tokens"};
    for (size_t i = 0; i < QD_COUNT(lists); i++) {
        json_object *list = NULL;
        qd_find_token_setting(t, lists[i], &list);
        for (size_t k = 0; k < qd_json_length(list); k++)
            QD_TRY(add_named_token(t, qd_token_text(json_object_array_get_idx(list, k))));
    }
    return QD_OK;
}

qd_status qd_read_added_tokens(qd_tokenizer *t) {
    QD_TRY(read_listed_tokens(t));
    QD_TRY(qd_index_tokens(t));
    QD_TRY(read_named_tokens(t));
    return qd_mention_note(&t->beyond, t->model, "left out, as added tokens beyond the model's vocab_size");
}
