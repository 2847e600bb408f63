/* SentencePiece joins any two pieces that make a third. transformers lists those merges: its plain class
 * takes the normal pieces by their scores, and the others take all pieces by their ids. */
#include "text_encoder.h"

#include <math.h>
#include <stdlib.h>

enum { MAX_PIECE_BYTES = 2048 }; /* since the time is quadratic */

typedef struct {
    float score;
    uint32_t left, right, whole;
    const char *left_text;
} merge;

typedef QD_LIST(merge) merge_list;

static int compare_merges(const void *first, const void *second) {
    const merge *a = first, *b = second;
    if (a->score != b->score) return a->score > b->score ? -1 : 1;
    if (a->whole != b->whole) return a->whole < b->whole ? -1 : 1;
    return strcmp(a->left_text, b->left_text);
}

static bool takes_part(const qd_text_encoder *e, uint32_t id) {
    return id != QD_NO_ID && e->files.tokens[id].text &&
           (e->class ? e->own_types[id] != 0 : e->own_types[id] == QD_PIECE_NORMAL);
}

static qd_status add_merges_into(const qd_text_encoder *e, uint32_t whole, merge_list *merges) {
    const qd_token *token = &e->files.tokens[whole];
    size_t length = strlen(token->text);
    if (length > MAX_PIECE_BYTES)
        return qd_fail("the piece %u is too long for qdist to find its merges", whole);
    char left[MAX_PIECE_BYTES + 1];
    for (size_t cut = 1; cut < length; cut++) {
        left[cut - 1] = token->text[cut - 1];
        left[cut] = '\0';
        merge m = {.score = e->class || isnan(token->score) ? 0 : token->score,
                   .left = qd_find_own_token(e, left),
                   .whole = whole};
        if (!takes_part(e, m.left)) continue;
        m.left_text = e->files.tokens[m.left].text;
        m.right = qd_find_own_token(e, token->text + cut);
        if (takes_part(e, m.right)) QD_APPEND(*merges, m);
    }
    return QD_OK;
}

static qd_status derive(qd_text_encoder *e, merge_list *merges) {
    for (uint32_t id = 0; id < e->files.n_tokens; id++)
        if (takes_part(e, id)) QD_TRY(add_merges_into(e, id, merges));
    if (merges->count) qsort(merges->items, merges->count, sizeof *merges->items, compare_merges);
    for (size_t i = 0; i < merges->count; i++)
        QD_TRY(qd_add_bpe_merge(e, merges->items[i].left, merges->items[i].right, merges->items[i].whole));
    return QD_OK;
}

qd_status qd_derive_piece_merges(qd_text_encoder *e) {
    merge_list merges = {0};
    qd_status status = derive(e, &merges);
    free(merges.items);
    return status;
}
