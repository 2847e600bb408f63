/* A tokenizer's table of tokens, and its entries. */
#include "entries.h"
#include "tokenizer_parts.h"

#include <inttypes.h>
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
    if (t->kind == QD_BYTE_LEVEL_BPE) return QD_OK;
    qd_gguf_put_array(entries, "tokenizer.ggml.scores", QD_GGUF_F32, t->n_tokens);
    for (const qd_token *token = t->tokens; token < end; token++) {
        bool is_used = token->text && token->type != QD_PIECE_UNUSED;
        qd_text_append(entries, &(float){is_used ? token->score : QD_LOWEST_SCORE}, sizeof(float));
    }
    return QD_OK;
}
