/* The merges of a BPE model. BPE starts from a text's characters, and keeps joining the two neighbours whose
 * merge comes first in the list. Until it joins across the ends of a span, it does within the span what it
 * would do to that span alone. So running it on each token's own text shows all that it can make of the token
 * anywhere. */
#include "entries.h"
#include "file.h"
#include "tokenizer_parts.h"

#include <ctype.h>
#include <string.h>

enum { MAX_MERGED_BYTES = 2048 }; /* a longer token is not examined, since the time is quadratic */

typedef struct {
    qd_dictionary ranks; /* of "LEFT RIGHT"; or, as tiktoken has them, of "LEFTRIGHT" */
    const char *between;
    qd_text key;
    const char *starts[MAX_MERGED_BYTES + 1]; /* of the parts of the last text, and its end */
} merger;

static size_t n_merges(const qd_tokenizer *t) {
    return qd_json_length(t->merges);
}

/* The file has "LEFT RIGHT" or a pair. */
qd_status qd_read_merge(const qd_tokenizer *t, size_t rank, const char *between, qd_text *text) {
    json_object *item = json_object_array_get_idx(t->merges, rank);
    bool is_pair = qd_json_length(item) == 2;
    const char *left = qd_json_as_string(is_pair ? json_object_array_get_idx(item, 0) : item);
    const char *end = left ? strchr(left, is_pair ? '\0' : ' ') : NULL;
    const char *right = is_pair ? qd_json_as_string(json_object_array_get_idx(item, 1))
                        : end   ? end + 1
                                : NULL;
    if (!end || !right) return qd_fail("a merge is not two tokens; " QD_DAMAGED);
    text->length = 0;
    qd_text_append(text, left, (size_t)(end - left));
    qd_text_add(text, between);
    qd_text_add(text, right);
    return qd_text_status(text);
}

qd_status qd_describe_merges(const qd_tokenizer *t, qd_text *entries) {
    qd_text text = {0};
    qd_status status = QD_OK;
    qd_gguf_put_array(entries, "tokenizer.ggml.merges", QD_GGUF_STRING, n_merges(t));
    for (size_t rank = 0, n = n_merges(t); rank < n && status == QD_OK; rank++) {
        status = qd_read_merge(t, rank, " ", &text);
        if (status == QD_OK) qd_gguf_add_string(entries, text.data, text.length);
    }
    qd_text_free(&text);
    return status;
}

/* For pieces, llama.cpp has no list: it first joins the pair whose result scores highest. */
qd_status qd_score_by_merges(qd_tokenizer *t) {
    json_object *vocabulary = qd_json_get(qd_json_model(t), "vocab", json_type_object);
    qd_text text = {0};
    qd_status status = QD_OK;
    for (size_t rank = n_merges(t); rank-- > 0 && status == QD_OK;) {
        uint64_t id;
        status = qd_read_merge(t, rank, "", &text);
        if (status == QD_OK && qd_json_get_count(vocabulary, text.data, &id) && id < t->n_tokens)
            t->tokens[id].score = -(float)rank;
    }
    qd_text_free(&text);
    return status;
}

/* Of the merge of the two parts that start at starts[0] and starts[1], or UINT64_MAX. */
static uint64_t rank_of(merger *m, const char *const *starts) {
    uint64_t rank = UINT64_MAX;
    m->key.length = 0;
    qd_text_append(&m->key, starts[0], (size_t)(starts[1] - starts[0]));
    qd_text_add(&m->key, m->between);
    qd_text_append(&m->key, starts[1], (size_t)(starts[2] - starts[1]));
    if (!m->key.failed) qd_dictionary_find(&m->ranks, m->key.data, &rank);
    return rank;
}

static size_t count_parts(merger *m, const char *text, size_t least_parts) {
    const char **starts = m->starts;
    uint64_t ranks[MAX_MERGED_BYTES];
    size_t n = 0;
    for (; *text; text++)
        if (n == 0 || (*text & 0xC0) != 0x80) starts[n++] = text;
    starts[n] = text;
    for (size_t i = 0; i + 1 < n; i++) ranks[i] = rank_of(m, starts + i);
    while (n > least_parts) {
        size_t best = 0;
        for (size_t i = 1; i + 1 < n; i++)
            if (ranks[i] < ranks[best]) best = i;
        if (ranks[best] == UINT64_MAX) break;
        n--;
        memmove(starts + best + 1, starts + best + 2, (n - best) * sizeof *starts);
        memmove(ranks + best, ranks + best + 1, (n - best - 1) * sizeof *ranks);
        if (best > 0) ranks[best - 1] = rank_of(m, starts + best - 1);
        if (best + 1 < n) ranks[best] = rank_of(m, starts + best);
    }
    return n;
}

/* No splitting rule leaves a sign other than the apostrophe after a letter or a digit, as a placeholder such
 * as <unused1> has it. */
static bool can_be_word(const char *text) {
    for (const unsigned char *at = (const unsigned char *)text; *at; at++)
        if (isalnum(at[0]) && ispunct(at[1]) && at[1] != '\'') return false;
    return true;
}

static qd_status find_unmerged(merger *m, const qd_tokenizer *t, size_t most_parts, const char **text) {
    for (size_t rank = 0, n = n_merges(t); rank < n; rank++) {
        QD_TRY(qd_read_merge(t, rank, " ", &m->key));
        if (!qd_dictionary_find(&m->ranks, m->key.data, &(uint64_t){0}))
            QD_TRY(qd_dictionary_add(&m->ranks, m->key.data, rank));
    }
    for (const qd_token *token = t->tokens; token < t->tokens + t->n_tokens && !*text; token++) {
        if (token->type != QD_PIECE_NORMAL || strlen(token->text) > MAX_MERGED_BYTES) continue;
        if (t->kind == QD_BYTE_LEVEL_BPE && !can_be_word(token->text)) continue;
        if (t->kind == QD_GEMMA4_BPE && token->text[0] != '\n') continue; /* only those are taken whole */
        size_t n_parts = count_parts(m, token->text, 1);
        if (n_parts > 1 && n_parts <= most_parts) *text = token->text;
    }
    return qd_text_status(&m->key);
}

qd_status qd_find_unmerged_token(const qd_tokenizer *t, size_t most_parts, const char **text) {
    merger m = {.between = " "};
    *text = NULL;
    qd_status status = find_unmerged(&m, t, most_parts, text);
    qd_dictionary_free(&m.ranks);
    qd_text_free(&m.key);
    return status;
}

/* tiktoken joins any two neighbours that make a token. By the argument above, only one pair ever makes each:
 * the two parts that are left of its own text. A token that has no such pair is found only as a whole word.
 */
static qd_status recover(merger *m, qd_tokenizer *t) {
    QD_NEED(t->merges = json_object_new_array());
    for (uint64_t id = 0; id < t->n_tokens; id++)
        if (t->tokens[id].type == QD_PIECE_NORMAL)
            QD_TRY(qd_dictionary_add(&m->ranks, t->tokens[id].text, id));
    for (const qd_token *token = t->tokens; token < t->tokens + t->n_tokens; token++) {
        if (token->type != QD_PIECE_NORMAL) continue;
        if (strlen(token->text) > MAX_MERGED_BYTES)
            return qd_fail("the token %td is too long for qdist to find its merge; " QD_SAVE_AS_JSON,
                           token - t->tokens);
        if (count_parts(m, token->text, 2) != 2) continue;
        m->key.length = 0;
        qd_text_format(&m->key, "%.*s %s", (int)(m->starts[1] - token->text), token->text, m->starts[1]);
        QD_TRY(qd_text_status(&m->key));
        json_object *merge = json_object_new_string(m->key.data);
        if (merge && json_object_array_add(t->merges, merge) == 0) continue;
        json_object_put(merge);
        return qd_fail_memory();
    }
    return qd_text_status(&m->key);
}

qd_status qd_recover_merges(qd_tokenizer *t) {
    merger m = {.between = ""};
    qd_status status = recover(&m, t);
    qd_dictionary_free(&m.ranks);
    qd_text_free(&m.key);
    return status;
}
