/* Fits a vocabulary of SentencePiece's kind to llama.cpp, whose two algorithms for it each lack something:
 * its BPE cannot normalize and aborts at a character without byte pieces, and its Unigram never falls back to
 * bytes. Neither splits a text first. */
#include "entries.h"
#include "tokenizer_parts.h"

#include <stdio.h>
#include <string.h>

enum {
    METASPACE_BYTES = sizeof QD_METASPACE - 1,
    MAX_JOINED_BYTES = 256, /* of a user-defined piece that is left to the merges */
    UNKNOWN_PENALTY = 10,   /* a character without a piece scores this much below every piece */
};

/* transformers' class for Llama has its own switch. It loads Mistral's tokenizers without that class. */
static void read_prefix_override(qd_tokenizer *t) {
    const char *class = qd_json_get_string(t->settings, "tokenizer_class");
    if (class && qd_starts_with(class, "LlamaTokenizer") && strcmp(qd_model_type(t), "llama") == 0)
        t->rules.adds_space_prefix =
            qd_json_get_flag(t->settings, "add_prefix_space", t->rules.adds_space_prefix);
}

static bool becomes_space(const qd_text *charsmap, const char *text) {
    const char *replacement = qd_charsmap_replacement(charsmap, text);
    return replacement && strcmp(replacement, " ") == 0;
}

/* What llama.cpp cannot do, or NULL. */
static const char *find_lacking_rule(const qd_tokenizer *t) {
    const qd_text_rules *r = &t->rules;
    if (!r->escapes_spaces) return "leave spaces without writing them as " QD_METASPACE;
    if (t->kind == QD_PIECE_BPE && r->charsmap.length) return "apply its normalization rules to a BPE model";
    if (t->kind == QD_PIECE_BPE && r->removes_extra_spaces)
        return "apply remove_extra_whitespaces to a BPE model";
    if (r->removes_extra_spaces && !r->adds_space_prefix)
        return "apply remove_extra_whitespaces without a space prefix";
    if (r->splits_at_whitespace && !(becomes_space(&r->charsmap, "\n") && becomes_space(&r->charsmap, "\t")))
        return "drop newlines and tabs, as its WhitespaceSplit does";
    return NULL;
}

/* transformers writes user-defined pieces as a Split whose pattern is their escaped texts, joined by "|". */
static qd_status mark_listed_pieces(qd_tokenizer *t) {
    const char *at = t->rules.user_pieces;
    char *text = qd_arena_string(&t->arena, at);
    QD_NEED(text);
    do {
        size_t length = 0;
        for (; *at && *at != '|'; at++) {
            at += at[0] == '\\' && at[1];
            text[length++] = *at;
        }
        text[length] = '\0';
        uint64_t id = qd_find_token(t, text);
        if (id == QD_NO_TOKEN)
            return qd_fail("its pre_tokenizer has a Split step, which llama.cpp cannot apply to "
                           "pieces; " QD_NOT_IN_GGUF);
        if (t->tokens[id].type != QD_PIECE_NORMAL) continue;
        t->tokens[id].type = QD_PIECE_USER;
        t->tokens[id].is_user_piece = true;
    } while (*at++);
    return QD_OK;
}

static bool is_one_character(const char *text) {
    return qd_utf8_length(text) == strlen(text);
}

/* Splitting changes nothing if no piece spans a cut. */
static qd_status check_splitting(const qd_tokenizer *t) {
    const qd_text_rules *r = &t->rules;
    for (const qd_token *token = t->tokens; token < t->tokens + t->n_tokens; token++) {
        if (token->type != QD_PIECE_NORMAL || is_one_character(token->text)) continue;
        bool is_impossible = r->removes_extra_spaces && strstr(token->text, QD_METASPACE QD_METASPACE);
        if ((r->splits_at_spaces && strstr(token->text + 1, QD_METASPACE) && !is_impossible) ||
            (r->splits_digits && strpbrk(token->text, "0123456789")))
            return qd_fail(
                "its pre_tokenizer cuts through '%s', which llama.cpp would keep whole; " QD_NOT_IN_GGUF,
                token->text);
    }
    return QD_OK;
}

/* llama.cpp joins any two neighbours that make a piece, and nothing else. */
static qd_status check_merges(const qd_tokenizer *t) {
    bool takes_words_whole = t->rules.splits_at_spaces && t->ignores_merges;
    const char *unmerged;
    QD_TRY(qd_find_unmerged_token(t, takes_words_whole ? SIZE_MAX : 2, &unmerged));
    if (!unmerged) return QD_OK;
    return qd_fail("its merges do not make the token '%s', so llama.cpp would give texts other tokens; add "
                   "the merges that it lacks, or leave only a " QD_TOKENIZER_MODEL " in the folder",
                   unmerged);
}

static uint64_t find_byte_piece(const qd_tokenizer *t, unsigned byte) {
    char name[sizeof "<0xFF>"];
    snprintf(name, sizeof name, "<0x%02X>", byte & 0xFF);
    return qd_find_token(t, name);
}

static bool has_character(const qd_tokenizer *t, unsigned byte) {
    return qd_find_token(t, byte == ' ' ? QD_METASPACE : (char[]){(char)byte, '\0'}) != QD_NO_TOKEN;
}

static qd_status check_byte_pieces(const qd_tokenizer *t) {
    for (unsigned byte = 1; byte <= 0xF4; byte++) {
        bool is_in_utf8 = byte != 0xC0 && byte != 0xC1;
        if (is_in_utf8 && find_byte_piece(t, byte) == QD_NO_TOKEN && !has_character(t, byte))
            return qd_fail(
                "it is a BPE model without byte_fallback's piece <0x%02X>, and llama.cpp aborts at a "
                "character that has no piece; " QD_NOT_IN_GGUF,
                byte);
    }
    return QD_OK;
}

/* A character of one byte, such as the newline, can be a normal piece with its byte's id. */
static qd_status replace_byte_fallback(qd_tokenizer *t) {
    if (find_byte_piece(t, 0x80) == QD_NO_TOKEN) return QD_OK;
    float lowest = 0;
    for (const qd_token *token = t->tokens; token < t->tokens + t->n_tokens; token++)
        if (token->type == QD_PIECE_NORMAL && token->score < lowest) lowest = token->score;
    for (unsigned byte = 1; byte < 0x80; byte++) {
        uint64_t id = find_byte_piece(t, byte);
        if (id == QD_NO_TOKEN || byte == ' ' || has_character(t, byte)) continue;
        t->tokens[id] = (qd_token){.score = lowest - UNKNOWN_PENALTY, .type = QD_PIECE_NORMAL};
        QD_TRY(qd_rename_token(t, id, (char[]){(char)byte, '\0'}));
    }
    return qd_model_note(t->model,
                         "llama.cpp has no byte fallback for a Unigram tokenizer, so it reads a character "
                         "beyond ASCII that has no piece as the unknown token");
}

static bool is_joined_piece(const qd_tokenizer *t, const char *text) {
    uint64_t id = qd_find_token(t, text);
    return is_one_character(text) ||
           (id != QD_NO_TOKEN && t->tokens[id].is_user_piece && t->tokens[id].type == QD_PIECE_NORMAL);
}

/* Whether llama.cpp's algorithm finds the piece by itself, once it has the highest score. */
static bool is_found_as_normal(const qd_tokenizer *t, const char *text) {
    if (t->kind == QD_UNIGRAM) {
        for (const char *at = text; *at; at++)
            if (!qd_starts_with(at, QD_METASPACE) && qd_charsmap_replacement(&t->rules.charsmap, at))
                return false;
        return true;
    }
    char left[MAX_JOINED_BYTES + 1] = {0};
    for (size_t cut = 1; text[cut]; cut++) {
        left[cut - 1] = text[cut - 1];
        if (is_joined_piece(t, left) && is_joined_piece(t, text + cut)) return true;
    }
    return is_one_character(text);
}

/* llama.cpp cuts a user-defined token out of the raw text, and gives what follows a space prefix of its own.
 * SentencePiece does not, so these are better left to the algorithm. A longer one builds on the shorter. */
static qd_status make_user_pieces_normal(qd_tokenizer *t) {
    uint16_t *lengths;
    QD_NEW(&t->arena, lengths, t->n_tokens);
    for (uint64_t id = 0; id < t->n_tokens; id++)
        if (t->tokens[id].is_user_piece)
            lengths[id] = (uint16_t)strnlen(t->tokens[id].text, MAX_JOINED_BYTES + 1);
    for (unsigned length = 1; length <= MAX_JOINED_BYTES; length++) {
        for (uint64_t id = 0; id < t->n_tokens; id++) {
            if (lengths[id] != length || !is_found_as_normal(t, t->tokens[id].text)) continue;
            t->tokens[id].type = QD_PIECE_NORMAL;
            t->tokens[id].score = t->kind == QD_UNIGRAM ? 0 : (float)length;
        }
    }
    return QD_OK;
}

static qd_status unescape_user_pieces(qd_tokenizer *t) {
    for (uint64_t id = 0; id < t->n_tokens; id++) {
        const qd_token *token = &t->tokens[id];
        if (!token->is_user_piece || token->type != QD_PIECE_USER) continue;
        char *text = qd_arena_string(&t->arena, token->text), *to = text;
        QD_NEED(text);
        for (const char *from = token->text; *from;) {
            bool is_space = qd_starts_with(from, QD_METASPACE);
            *to++ = (char)(is_space ? ' ' : *from);
            from += is_space ? METASPACE_BYTES : 1;
        }
        *to = '\0';
        if (qd_find_token(t, text) == QD_NO_TOKEN) QD_TRY(qd_rename_token(t, id, text));
    }
    return QD_OK;
}

/* llama.cpp's parser of Gemma 4's answers looks for these, and special tokens are not printed. */
static void show_gemma4_markers(qd_tokenizer *t) {
    static const char *const markers[] = {"<|channel>",   "<channel|>",       "<|tool_call>",
                                          "<tool_call|>", "<|tool_response>", "<tool_response|>",
                                          "<|\"|>"};
    for (size_t i = 0; i < QD_COUNT(markers); i++) {
        uint64_t id = qd_find_token(t, markers[i]);
        if (id != QD_NO_TOKEN && t->tokens[id].type == QD_PIECE_CONTROL) t->tokens[id].type = QD_PIECE_USER;
    }
}

/* llama.cpp's algorithm for Gemma 4 follows the merges themselves. But it always adds a BOS and never a
 * space, cuts a text at newlines, and takes a run of those whole if that is a token. */
static qd_status try_gemma4(qd_tokenizer *t) {
    if (!qd_starts_with(qd_model_type(t), "gemma4") || !t->merges || t->ignores_merges ||
        t->rules.adds_space_prefix || !qd_json_adds_bos(t))
        return QD_OK;
    for (const qd_token *token = t->tokens; token < t->tokens + t->n_tokens; token++)
        if (token->type == QD_PIECE_NORMAL && strpbrk(token->text, " \n") &&
            token->text[strspn(token->text, "\n")])
            return QD_OK;
    t->kind = QD_GEMMA4_BPE;
    const char *unmerged;
    QD_TRY(qd_find_unmerged_token(t, SIZE_MAX, &unmerged));
    if (unmerged) t->kind = QD_PIECE_BPE;
    return QD_OK;
}

qd_status qd_fit_pieces(qd_tokenizer *t) {
    read_prefix_override(t);
    QD_TRY(qd_charsmap_check(&t->rules.charsmap));
    const char *lacking = find_lacking_rule(t);
    if (lacking)
        return qd_fail("llama.cpp cannot %s, so texts would get other tokens; " QD_NOT_IN_GGUF, lacking);
    if (t->rules.user_pieces) QD_TRY(mark_listed_pieces(t));
    QD_TRY(check_splitting(t));
    show_gemma4_markers(t);
    QD_TRY(try_gemma4(t));
    if (t->kind == QD_PIECE_BPE && t->json) QD_TRY(check_merges(t));
    QD_TRY(t->kind == QD_UNIGRAM ? replace_byte_fallback(t) : check_byte_pieces(t));
    if (t->rules.adds_space_prefix) QD_TRY(make_user_pieces_normal(t));
    return unescape_user_pieces(t);
}

void qd_describe_text_rules(const qd_tokenizer *t, qd_text *entries) {
    const qd_text_rules *r = &t->rules;
    qd_gguf_put(entries, "tokenizer.ggml.add_space_prefix", QD_GGUF_BOOL, &r->adds_space_prefix);
    if (r->adds_space_prefix && r->prepend_scheme)
        qd_gguf_put_text(entries, "tokenizer.ggml.metaspace.prepend_scheme", r->prepend_scheme);
    if (t->kind != QD_UNIGRAM) return;
    qd_gguf_put(entries, "tokenizer.ggml.remove_extra_whitespaces", QD_GGUF_BOOL, &r->removes_extra_spaces);
    if (!r->charsmap.length) return;
    qd_gguf_put_array(entries, "tokenizer.ggml.precompiled_charsmap", QD_GGUF_U8, r->charsmap.length);
    qd_text_append(entries, r->charsmap.data, r->charsmap.length);
}
