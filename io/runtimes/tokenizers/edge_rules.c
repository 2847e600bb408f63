/* An added token's lstrip, rstrip and single_word. GGUF has no place for them. But if general.name says
 * Phi-3, llama.cpp gives rstrip to nearly all added tokens, and fails to load a file that lacks four of
 * Phi-3's. */
#include "entries.h"
#include "tokenizer_parts.h"

#include <string.h>

#define NAME_KEY "general.name"

static const char *const phi3_tokens[] = {"</s>", "<unk>", "<s>", "<|endoftext|>", NULL};

bool qd_is_phi3_name(const char *name) {
    return strcasestr(name, "phi3") || strcasestr(name, "phi-3");
}

bool qd_strips_in_phi3(const qd_token *token) {
    return qd_is_added(token) && !qd_matches_any(token->text, phi3_tokens + 1);
}

/* Whether Phi-3's way is right for more tokens than it is wrong for, and changes no ordinary text. */
static bool suits_phi3(const qd_tokenizer *t) {
    for (const char *const *text = phi3_tokens; *text; text++)
        if (qd_find_token(t, *text) == QD_NO_TOKEN) return false;
    int64_t gain = 0;
    for (const qd_token *token = t->tokens; token < t->tokens + t->n_tokens; token++) {
        if (!qd_strips_in_phi3(token)) continue;
        if (!token->strips_right && token->type == QD_PIECE_USER) return false;
        gain += token->strips_right ? 1 : -1;
    }
    return gain > 0;
}

/* Ordinary text holds no special token, so it keeps its ids without their rules. */
static qd_status check(const qd_tokenizer *t, bool is_phi3) {
    qd_mention special = {0};
    for (const qd_token *token = t->tokens; token < t->tokens + t->n_tokens; token++) {
        if (!token->has_other_edge_rule && token->strips_right == (is_phi3 && qd_strips_in_phi3(token)))
            continue;
        if (token->type != QD_PIECE_CONTROL && !token->is_named)
            return qd_fail("the added token '%s' has lstrip, rstrip or single_word, which llama.cpp would "
                           "ignore, so texts would get other tokens; set them to false in " QD_TOKENIZER_JSON
                           " and " QD_TOKENIZER_CONFIG " if the model can do without, or " QD_NOT_IN_GGUF,
                           token->text);
        qd_mention_add(&special, token->text);
    }
    return qd_mention_note(&special, t->model,
                           "llama.cpp ignores the lstrip, rstrip or single_word of these special tokens");
}

static qd_status amend_name(qd_tokenizer *t, bool is_phi3, qd_text *entries) {
    qd_gguf_entry entry = qd_gguf_find_entry(entries, NAME_KEY);
    if (!entry.whole.data) return QD_OK;
    const char *name = qd_arena_copy(&t->arena, entry.value.data, entry.value.length);
    QD_NEED(name);
    if (qd_is_phi3_name(name) == is_phi3) return QD_OK;
    const char *digit = strchr(name, '3');
    QD_NEED(name = is_phi3 ? qd_arena_format(&t->arena, "%s-phi3-tokenizer", name)
                           : qd_arena_format(&t->arena, "%.*s%s", (int)(digit - name), name, digit + 1));
    size_t start = (size_t)(entry.whole.data - entries->data);
    entries->length -= entry.whole.length;
    memmove(entries->data + start, entry.whole.data + entry.whole.length, entries->length - start);
    qd_gguf_put_text(entries, NAME_KEY, name);
    return QD_OK;
}

qd_status qd_describe_edge_rules(qd_tokenizer *t, qd_text *entries) {
    bool is_phi3 = suits_phi3(t);
    QD_TRY(check(t, is_phi3));
    return amend_name(t, is_phi3, entries);
}
