/* From a GGUF's entries to a tokenizer. A key that the file lacks has llama.cpp's default. */
#include "restore.h"

#include "file.h"
#include "tokenizer.h"

#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define KEY(name) "tokenizer.ggml." name

enum { MAX_PIECE_BYTES = 512 }; /* the time to find a piece's merges is quadratic */

typedef struct {
    const qd_text *entries;
    qd_restored_tokenizer restored;
    qd_text text;
    bool is_unfit; /* the failure is that the files could not be right */
} restorer;

static qd_status give_up(restorer *r, const char *cause) {
    r->is_unfit = true;
    return qd_fail("%s", cause);
}

static bool flag(const restorer *r, const char *key, bool otherwise) {
    qd_gguf_entry entry = qd_gguf_find_entry(r->entries, key);
    return entry.type == QD_GGUF_BOOL ? qd_gguf_number_of(entry) != 0 : otherwise;
}

static qd_status copy(restorer *r, qd_gguf_bytes bytes, char **text) {
    QD_NEED(*text = qd_arena_copy(&r->restored.tokenizer.arena, bytes.data, bytes.length));
    if (qd_is_utf8(*text) && (strlen(*text) == bytes.length || bytes.length == 1)) return QD_OK;
    return give_up(r, "it has a text that is not UTF-8, or that has a NUL");
}

/* "" if there is none. */
static qd_status read_text(restorer *r, const char *key, char **text) {
    qd_gguf_entry entry = qd_gguf_find_entry(r->entries, key);
    return copy(r, entry.type == QD_GGUF_STRING ? entry.value : (qd_gguf_bytes){.data = ""}, text);
}

/* The number of elements, at which the cursor then stands; 0 unless they have that type. */
static uint64_t open_array(const restorer *r, const char *key, qd_gguf_value_type type,
                           qd_gguf_cursor *cursor) {
    qd_gguf_list list = qd_gguf_list_of(qd_gguf_find_entry(r->entries, key));
    *cursor = list.cursor;
    return list.type == type ? list.count : 0;
}

static qd_status read_kind(restorer *r) {
    qd_tokenizer *t = &r->restored.tokenizer;
    char *model, *name;
    QD_TRY(read_text(r, KEY("model"), &model));
    QD_TRY(read_text(r, KEY("pre"), &name));
    while (t->kind < QD_N_TOKENIZER_KINDS && strcmp(model, qd_tokenizer_models[t->kind]) != 0) t->kind++;
    if (t->kind == QD_N_TOKENIZER_KINDS) return give_up(r, "it has none of a kind that qdist knows");
    if (t->kind != QD_BYTE_LEVEL_BPE || (r->restored.rule = qd_find_splitting_rule(name))) return QD_OK;
    return give_up(r, "qdist does not know the rule that its " KEY("pre") " names");
}

static qd_status read_text_rules(restorer *r) {
    qd_tokenizer *t = &r->restored.tokenizer;
    qd_text_rules *rules = &t->rules;
    char *scheme;
    QD_TRY(read_text(r, KEY("metaspace.prepend_scheme"), &scheme));
    if (strcmp(scheme, "first") == 0 || strcmp(scheme, "always") == 0) rules->prepend_scheme = scheme;
    rules->adds_space_prefix = flag(r, KEY("add_space_prefix"), t->kind == QD_PIECE_BPE);
    r->restored.lowers_case = flag(r, KEY("normalizer.lowercase"), true);
    r->restored.strips_accents = flag(r, KEY("normalizer.strip_accents"), r->restored.lowers_case);
    if (t->kind != QD_UNIGRAM) return QD_OK;
    rules->removes_extra_spaces = flag(r, KEY("remove_extra_whitespaces"), false);
    qd_gguf_entry map = qd_gguf_find_entry(r->entries, KEY("precompiled_charsmap"));
    if (map.type == QD_GGUF_ARRAY) qd_text_append(&rules->charsmap, map.value.data, map.value.length);
    QD_TRY(qd_text_status(&rules->charsmap));
    return qd_charsmap_check(&rules->charsmap) == QD_OK ? QD_OK : give_up(r, "its charsmap is not valid");
}

static qd_status restore_word_piece(restorer *r, qd_token *token) {
    if (r->restored.lowers_case && fnmatch(QD_METASPACE "[A-Z]", token->text, 0) == 0)
        return give_up(r, "it has capital letters, and does not say whether texts keep theirs");
    if (qd_starts_with(token->text, QD_METASPACE))
        token->text += strlen(QD_METASPACE);
    else
        QD_NEED(token->text =
                    qd_arena_format(&r->restored.tokenizer.arena, QD_CONTINUATION "%s", token->text));
    return QD_OK;
}

/* JSON's vocabulary has no gaps, so only the fillers at its end can go. */
static qd_status read_token(restorer *r, uint64_t id, qd_gguf_bytes bytes, qd_token *token) {
    qd_tokenizer *t = &r->restored.tokenizer;
    char *text;
    QD_TRY(copy(r, bytes, &text));
    token->text = text;
    if (t->kind == QD_WORD_PIECE && token->type == QD_PIECE_NORMAL) QD_TRY(restore_word_piece(r, token));
    bool is_filler = token->type != QD_PIECE_NORMAL && token->type != QD_PIECE_USER &&
                     token->type != QD_PIECE_CONTROL && fnmatch("\\[PAD[0-9]*\\]*", text, 0) == 0;
    if (!*token->text) QD_NEED(token->text = qd_arena_format(&t->arena, "[EMPTY%zu]", (size_t)id));
    if (is_filler || !*text) token->type = QD_PIECE_UNUSED;
    if (!is_filler) t->n_used = id + 1;
    if (!isfinite(token->score)) return give_up(r, "a token's score is not a number");
    if (qd_find_token(t, token->text) != QD_NO_TOKEN) return give_up(r, "two of its tokens have one text");
    return qd_dictionary_add(&t->ids, token->text, id);
}

static qd_status read_tokens(restorer *r) {
    qd_tokenizer *t = &r->restored.tokenizer;
    qd_gguf_cursor texts = {0}, types = {0}, scores = {0};
    t->n_tokens = open_array(r, KEY("tokens"), QD_GGUF_STRING, &texts);
    bool has_scores = t->kind == QD_PIECE_BPE || t->kind == QD_UNIGRAM;
    if (!t->n_tokens || open_array(r, KEY("token_type"), QD_GGUF_I32, &types) != t->n_tokens ||
        (has_scores && open_array(r, KEY("scores"), QD_GGUF_F32, &scores) != t->n_tokens))
        return give_up(r, "it lacks the tokens, their types or their scores");
    char *name;
    QD_TRY(read_text(r, "general.name", &name));
    bool is_phi3 = qd_is_phi3_name(name);
    QD_NEW(&t->arena, t->tokens, t->n_tokens);
    for (uint64_t id = 0; id < t->n_tokens; id++) {
        qd_token *token = &t->tokens[id];
        token->type = (int32_t)qd_gguf_take_number(&types, sizeof token->type);
        if (has_scores) memcpy(&token->score, scores.at + id * sizeof token->score, sizeof token->score);
        QD_TRY(read_token(r, id, qd_gguf_take_string(&texts), token));
        token->strips_right = is_phi3 && qd_strips_in_phi3(token);
    }
    return QD_OK;
}

static qd_status read_roles(restorer *r) {
    static const char *const keys[] = {
        [QD_BOS] = KEY("bos_token_id"),         [QD_EOS] = KEY("eos_token_id"),
        [QD_UNKNOWN] = KEY("unknown_token_id"), [QD_SEPARATOR] = KEY("seperator_token_id"),
        [QD_PADDING] = KEY("padding_token_id"), [QD_MASK] = KEY("mask_token_id")};
    qd_restored_tokenizer *to = &r->restored;
    const qd_tokenizer *t = &to->tokenizer;
    bool is_bert = t->kind == QD_WORD_PIECE;
    for (size_t role = 0; role < QD_N_TOKEN_ROLES; role++) {
        qd_gguf_entry entry = qd_gguf_find_entry(r->entries, keys[role]);
        uint64_t id = entry.whole.data ? qd_gguf_number_of(entry) : QD_NO_TOKEN;
        to->ids[role] = id < t->n_used ? id : QD_NO_TOKEN;
    }
    for (uint64_t id = 0; id < t->n_used && to->ids[QD_UNKNOWN] == QD_NO_TOKEN; id++)
        if (t->tokens[id].type == QD_PIECE_UNKNOWN) to->ids[QD_UNKNOWN] = id;
    if (is_bert && to->ids[QD_BOS] == QD_NO_TOKEN) to->ids[QD_BOS] = qd_find_token(t, "[CLS]");
    bool adds_bos =
        is_bert || flag(r, KEY("add_bos_token"), to->rule ? to->rule->adds_bos : t->kind != QD_UNIGRAM);
    bool adds_eos = is_bert || flag(r, KEY("add_eos_token"), t->kind == QD_UNIGRAM);
    to->before = adds_bos ? to->ids[QD_BOS] : QD_NO_TOKEN;
    to->after = adds_eos ? to->ids[is_bert ? QD_SEPARATOR : QD_EOS] : QD_NO_TOKEN;
    to->doubles_separator = !is_bert && flag(r, KEY("add_sep_token"), false);
    if ((adds_bos && to->before == QD_NO_TOKEN) || (adds_eos && to->after == QD_NO_TOKEN))
        return give_up(r, "it does not say which tokens go around a text");
    if (is_bert && to->ids[QD_UNKNOWN] == QD_NO_TOKEN) return give_up(r, "it has no unknown token");
    return QD_OK;
}

/* NULL unless a token that is kept has the text. */
static const char *find_kept(const qd_tokenizer *t, const char *text) {
    uint64_t id = qd_find_token(t, text);
    return id < t->n_used ? t->tokens[id].text : NULL;
}

/* tokenizers refuses a merge that is not of tokens and into one, as when a filler has taken its place. */
static qd_status add_merge(restorer *r, const char *whole, size_t cut, float score) {
    const qd_tokenizer *t = &r->restored.tokenizer;
    qd_merge merge = {.right = find_kept(t, whole + cut), .score = score};
    if (!merge.right || !find_kept(t, whole)) return QD_OK;
    r->text.length = 0;
    qd_text_append(&r->text, whole, cut);
    QD_TRY(qd_text_status(&r->text));
    if ((merge.left = find_kept(t, r->text.data))) QD_APPEND(r->restored.merges, merge);
    return QD_OK;
}

static qd_status read_merges(restorer *r) {
    qd_gguf_cursor merges = {0};
    uint64_t count = open_array(r, KEY("merges"), QD_GGUF_STRING, &merges);
    if (!qd_gguf_find_entry(r->entries, KEY("merges")).whole.data) return give_up(r, "it lacks the merges");
    for (uint64_t rank = 0; rank < count; rank++) {
        char *text;
        QD_TRY(copy(r, qd_gguf_take_string(&merges), &text));
        char *space = *text ? strchr(text + 1, ' ') : NULL;
        if (!space) return give_up(r, "a merge is not two tokens");
        memmove(space, space + 1, strlen(space));
        QD_TRY(add_merge(r, text, (size_t)(space - text), 0));
    }
    return QD_OK;
}

/* Of equal scores SentencePiece takes the leftmost pair, so a run of spaces grows from its left. */
static int compare_merges(const void *first, const void *second) {
    const qd_merge *a = first, *b = second;
    if (a->score != b->score) return a->score > b->score ? -1 : 1;
    if (strlen(a->left) != strlen(b->left)) return strlen(a->left) > strlen(b->left) ? -1 : 1;
    int order = strcmp(a->left, b->left);
    return order ? order : strcmp(b->right, a->right);
}

/* Any two pieces that make a third are joined, in the order of its score. */
static qd_status derive_merges(restorer *r) {
    qd_restored_tokenizer *to = &r->restored;
    const qd_tokenizer *t = &to->tokenizer;
    for (const qd_token *token = t->tokens; token < t->tokens + t->n_used; token++) {
        if (token->type != QD_PIECE_NORMAL) continue;
        if (strlen(token->text) > MAX_PIECE_BYTES)
            return give_up(r, "a piece is too long to find its merges");
        for (size_t cut = 1; token->text[cut]; cut++) QD_TRY(add_merge(r, token->text, cut, token->score));
    }
    if (to->merges.count) qsort(to->merges.items, to->merges.count, sizeof *to->merges.items, compare_merges);
    return QD_OK;
}

/* Without it, transformers truncates no text, and a model with learned positions fails on a long one. */
static qd_status read_max_length(restorer *r) {
    char *architecture, *key;
    QD_TRY(read_text(r, "general.architecture", &architecture));
    QD_NEED(key = qd_arena_format(&r->restored.tokenizer.arena, "%s.context_length", architecture));
    double context = qd_gguf_find_number(r->entries, key, 0);
    if (context >= 1 && context <= UINT32_MAX) r->restored.max_length = (uint64_t)context;
    return QD_OK;
}

static qd_status read_tokenizer(restorer *r) {
    QD_TRY(read_kind(r));
    QD_TRY(read_text_rules(r));
    QD_TRY(read_tokens(r));
    QD_TRY(read_roles(r));
    QD_TRY(read_max_length(r));
    qd_tokenizer_kind kind = r->restored.tokenizer.kind;
    if (kind == QD_PIECE_BPE) return derive_merges(r);
    return kind == QD_BYTE_LEVEL_BPE || kind == QD_GEMMA4_BPE ? read_merges(r) : QD_OK;
}

static qd_status add_json(restorer *r, qd_model *model, const char *name,
                          void (*write)(const qd_restored_tokenizer *, qd_text *)) {
    r->text.length = 0;
    write(&r->restored, &r->text);
    QD_TRY(qd_text_status(&r->text));
    return qd_add_side_text(model, name, &r->text);
}

static qd_status restore(restorer *r, qd_model *model) {
    qd_status status = read_tokenizer(r);
    if (r->is_unfit)
        return qd_model_note(model,
                             "the GGUF's tokenizer is left out, since %s; copy " QD_TOKENIZER_JSON
                             ", " QD_TOKENIZER_CONFIG " and any chat template from the original model",
                             qd_message());
    QD_TRY(status);
    QD_TRY(add_json(r, model, QD_TOKENIZER_JSON, qd_write_tokenizer_json));
    QD_TRY(add_json(r, model, QD_TOKENIZER_CONFIG, qd_write_tokenizer_config));
    return qd_restore_chat_templates(model, r->entries);
}

qd_status qd_restore_tokenizer(qd_model *model, const qd_text *entries) {
    restorer r = {.entries = entries};
    qd_status status = restore(&r, model);
    qd_tokenizer *t = &r.restored.tokenizer;
    free(r.restored.merges.items);
    qd_text_free(&r.text);
    qd_text_free(&t->rules.charsmap);
    qd_dictionary_free(&t->ids);
    qd_arena_free(&t->arena);
    return status;
}
