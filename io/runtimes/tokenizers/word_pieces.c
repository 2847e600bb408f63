/* BERT's WordPiece. It marks the pieces that continue a word, and llama.cpp those that start one. */
#include "tokenizer_parts.h"

#include <ctype.h>
#include <string.h>

/* A token's id is its line. */
qd_status qd_read_word_list(qd_tokenizer *t, const qd_text *content) {
    t->kind = QD_WORD_PIECE;
    if (strlen(content->data) != content->length || !qd_is_utf8(content->data))
        return qd_fail("it is not UTF-8; save it so");
    for (const char *line = content->data; *line;) {
        if (t->n_used == t->n_tokens) return qd_refuse_excess_tokens(t);
        size_t length = strcspn(line, "\n");
        const char *text = qd_arena_copy(&t->arena, line, length - (length && line[length - 1] == '\r'));
        QD_NEED(text);
        t->tokens[t->n_used++] = (qd_token){.text = text, .type = QD_PIECE_NORMAL};
        line += length + (line[length] != '\0');
    }
    return QD_OK;
}

static bool is_step(const qd_tokenizer *t, const char *key, const char *type) {
    const char *given = qd_json_get_string(qd_json_get(t->json, key, json_type_object), "type");
    return given && strcmp(given, type) == 0;
}

/* BertTokenizer takes these switches from its config, and other classes from tokenizer.json. Only newer
 * builds of llama.cpp have keys for two of them, and the others would load such a file and ignore those. */
static qd_status check_steps(const qd_tokenizer *t) {
    static const struct {
        const char *in_json, *in_config, *effect;
    } switches[] = {
        {.in_json = "lowercase", .in_config = "do_lower_case", .effect = "put every text in lower case"},
        {.in_json = "strip_accents", .in_config = "strip_accents", .effect = "strip accents"},
        {.in_json = "handle_chinese_chars",
         .in_config = "tokenize_chinese_chars",
         .effect = "make a word of each Chinese character"},
        {.in_json = "clean_text", .in_config = "clean_text", .effect = "drop control characters"},
    };
    if (t->json &&
        !(is_step(t, "normalizer", "BertNormalizer") && is_step(t, "pre_tokenizer", "BertPreTokenizer")))
        return qd_fail("llama.cpp applies BertNormalizer and BertPreTokenizer to a WordPiece model, and this "
                       "one has other steps; " QD_NOT_IN_GGUF);
    json_object *normalizer = qd_json_get(t->json, "normalizer", json_type_object);
    for (size_t i = 0; i < QD_COUNT(switches); i++)
        if (!qd_json_get_flag(normalizer, switches[i].in_json, true) ||
            !qd_json_get_flag(t->settings, switches[i].in_config, true))
            return qd_fail("its %s is false, and llama.cpp 9222 would still %s, so texts would get other "
                           "tokens; " QD_NOT_IN_GGUF,
                           switches[i].in_config, switches[i].effect);
    return QD_OK;
}

static bool may_have_case(const char *text) {
    for (const unsigned char *at = (const unsigned char *)text; *at; at++)
        if (isalpha(*at) || *at >= 0x80) return true;
    return false;
}

qd_status qd_fit_word_pieces(qd_tokenizer *t) {
    QD_TRY(check_steps(t));
    const char *mark = qd_json_get_string(qd_json_model(t), "continuing_subword_prefix");
    if (mark && strcmp(mark, QD_CONTINUATION) != 0)
        return qd_fail("its continuing_subword_prefix is not " QD_CONTINUATION "; " QD_NOT_IN_GGUF);
    for (qd_token *token = t->tokens; token < t->tokens + t->n_tokens; token++) {
        if (token->type == QD_PIECE_USER && token->is_normalized && may_have_case(token->text))
            return qd_fail(
                "the added token '%s' matches in any case, and llama.cpp would find it only as it "
                "is written; set its normalized to false if the model can do without, or " QD_NOT_IN_GGUF,
                token->text);
        if (token->type != QD_PIECE_NORMAL) continue;
        if (qd_starts_with(token->text, QD_CONTINUATION QD_METASPACE))
            *token = (qd_token){0}; /* it would pass for the start of a word */
        else if (qd_starts_with(token->text, QD_CONTINUATION) && token->text[strlen(QD_CONTINUATION)])
            token->text += strlen(QD_CONTINUATION);
        else
            QD_NEED(token->text = qd_arena_format(&t->arena, QD_METASPACE "%s", token->text));
    }
    qd_dictionary_free(&t->ids);
    t->ids = (qd_dictionary){0};
    return qd_index_tokens(t);
}
