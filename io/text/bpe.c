/* BPE starts from a word's characters, and keeps joining the two neighbours whose merge comes first in the
 * list, the leftmost of equals. The symbols are a linked list, and the possible merges wait in a heap; one
 * that an earlier merge has spoilt is dropped when its turn comes. That takes n log n.
 *
 * To SentencePiece's kind a whole text is one word. But where no merge has the two characters on either side
 * of its seam, nothing is ever joined, so the symbols before such a place can be finished and forgotten. */
#include "text_encoder.h"

#include "file.h"

#include <stdlib.h>

#define SEAM "\xFF" /* in no token */

enum { LEAST_SYMBOLS = 32 }; /* to be worth looking for such a place */

typedef struct {
    uint32_t id; /* QD_NO_ID once the previous one has taken it in */
    uint32_t previous, next;
} symbol;

struct qd_bpe {
    qd_pair_map characters;    /* from a code and 0 to its id */
    qd_pair_map ranks;         /* from two ids */
    qd_pair_map seams;         /* has the pairs of codes that some merge joins */
    QD_LIST(uint32_t) results; /* by rank */
    QD_LIST(symbol) symbols;
    QD_LIST(uint64_t) heap; /* a rank, and below it the place of the left symbol */
    qd_text key;
};

static qd_chars text_of(const qd_text_encoder *e, uint32_t id) {
    const char *text = e->files.tokens[id].text;
    return text ? (qd_chars){.data = text, .length = strlen(text)} : (qd_chars){.data = "", .length = 1};
}

static uint32_t first_code(qd_chars text) {
    return (uint32_t)qd_next_character(text, &(size_t){0});
}

static uint32_t last_code(qd_chars text) {
    return (uint32_t)qd_previous_character(text, &(size_t){text.length});
}

qd_status qd_add_bpe_merge(qd_text_encoder *e, uint32_t left, uint32_t right, uint32_t whole) {
    struct qd_bpe *bpe = e->bpe;
    QD_TRY(qd_pair_map_set(&bpe->ranks, left, right, (uint32_t)bpe->results.count));
    QD_APPEND(bpe->results, whole);
    return qd_pair_map_set(&bpe->seams, last_code(text_of(e, left)), first_code(text_of(e, right)), 0);
}

static qd_status add_listed_merge(qd_text_encoder *e, size_t rank) {
    qd_text *key = &e->bpe->key;
    QD_TRY(qd_read_merge(&e->files, rank, SEAM, key));
    char *seam = strstr(key->data, SEAM);
    *seam = '\0';
    uint32_t left = qd_find_own_token(e, key->data), right = qd_find_own_token(e, seam + 1);
    memmove(seam, seam + 1, strlen(seam + 1) + 1);
    uint32_t whole = qd_find_own_token(e, key->data);
    if (left == QD_NO_ID || right == QD_NO_ID || whole == QD_NO_ID)
        return qd_fail("the merge that makes '%s' is not of tokens and into one; " QD_DAMAGED, key->data);
    return qd_add_bpe_merge(e, left, right, whole);
}

qd_status qd_prepare_bpe(qd_text_encoder *e) {
    const qd_tokenizer *t = &e->files;
    QD_NEED(e->bpe = calloc(1, sizeof *e->bpe));
    for (uint32_t id = 0; id < t->n_tokens; id++) {
        qd_chars text = text_of(e, id);
        if (id == e->nul_id || (e->own_types[id] && *text.data && qd_utf8_length(text.data) == text.length))
            QD_TRY(qd_pair_map_set(&e->bpe->characters, first_code(text), 0, id));
    }
    for (size_t rank = 0; rank < qd_json_length(t->merges); rank++) QD_TRY(add_listed_merge(e, rank));
    return t->merges ? QD_OK : qd_derive_piece_merges(e);
}

static qd_status push(struct qd_bpe *bpe, uint64_t item) {
    QD_APPEND(bpe->heap, item);
    uint64_t *heap = bpe->heap.items;
    size_t at = bpe->heap.count - 1;
    for (; at > 0 && heap[(at - 1) / 2] > item; at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
    heap[at] = item;
    return QD_OK;
}

static uint64_t pop(struct qd_bpe *bpe) {
    uint64_t *heap = bpe->heap.items, least = heap[0], last = heap[--bpe->heap.count];
    size_t at = 0;
    for (size_t child = 1; child < bpe->heap.count; child = 2 * at + 1) {
        child += child + 1 < bpe->heap.count && heap[child + 1] < heap[child];
        if (heap[child] >= last) break;
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = last;
    return least;
}

/* Of the merge of a symbol with the next, or QD_NO_ID. */
static uint32_t rank_at(const struct qd_bpe *bpe, uint32_t at) {
    const symbol *symbols = bpe->symbols.items;
    if (at >= bpe->symbols.count || symbols[at].next >= bpe->symbols.count) return QD_NO_ID;
    return qd_pair_map_get(&bpe->ranks, symbols[at].id, symbols[symbols[at].next].id);
}

static qd_status offer(struct qd_bpe *bpe, uint32_t at) {
    uint64_t rank = rank_at(bpe, at);
    return rank == QD_NO_ID ? QD_OK : push(bpe, rank << 32 | at);
}

static qd_status merge_next(struct qd_bpe *bpe) {
    uint64_t item = pop(bpe);
    uint32_t at = (uint32_t)item, whole = bpe->results.items[item >> 32], rank = rank_at(bpe, at);
    if (rank == QD_NO_ID || bpe->results.items[rank] != whole) return QD_OK;
    symbol *symbols = bpe->symbols.items, *left = &symbols[at], *right = &symbols[left->next];
    left->id = whole;
    left->next = right->next;
    right->id = QD_NO_ID;
    if (left->next < bpe->symbols.count) symbols[left->next].previous = at;
    QD_TRY(offer(bpe, left->previous));
    return offer(bpe, at);
}

static qd_status finish_symbols(qd_text_encoder *e) {
    struct qd_bpe *bpe = e->bpe;
    for (uint32_t at = 0; at < bpe->symbols.count; at++) QD_TRY(offer(bpe, at));
    while (bpe->heap.count) {
        QD_TRY(qd_count_text_work(e));
        QD_TRY(merge_next(bpe));
    }
    for (uint32_t at = 0; at < bpe->symbols.count; at = bpe->symbols.items[at].next)
        QD_TRY(qd_emit_id(e, bpe->symbols.items[at].id));
    bpe->symbols.count = 0;
    return QD_OK;
}

static bool may_join_last(const qd_text_encoder *e, uint32_t id) {
    uint32_t last = e->bpe->symbols.items[e->bpe->symbols.count - 1].id;
    return qd_pair_map_get(&e->bpe->seams, last_code(text_of(e, last)), first_code(text_of(e, id))) !=
           QD_NO_ID;
}

static qd_status add_symbol(qd_text_encoder *e, uint32_t id) {
    struct qd_bpe *bpe = e->bpe;
    if (bpe->symbols.count >= LEAST_SYMBOLS && !may_join_last(e, id)) QD_TRY(finish_symbols(e));
    if (bpe->symbols.count == INT32_MAX)
        return qd_fail("a word is too long for the tokenizer; give a shorter text");
    uint32_t at = (uint32_t)bpe->symbols.count;
    QD_APPEND(bpe->symbols, (symbol){.id = id, .previous = at - 1, .next = at + 1});
    return QD_OK;
}

/* As in `tokenizers`, a character is dropped if there is no way at all to spell it. */
static qd_status add_characters(qd_text_encoder *e, qd_chars word) {
    bool owes_unknown = false;
    for (size_t at = 0, end = 0; at < word.length; at = end) {
        QD_TRY(qd_count_text_work(e));
        uint32_t id = qd_pair_map_get(&e->bpe->characters, (uint32_t)qd_next_character(word, &end), 0);
        if (id == QD_NO_ID && qd_has_byte_tokens(e, qd_chars_between(word, at, end))) {
            for (; at < end; at++) QD_TRY(add_symbol(e, e->byte_ids[(uint8_t)word.data[at]]));
            continue;
        }
        if (owes_unknown && (id != QD_NO_ID || !e->fuses_unknown)) QD_TRY(add_symbol(e, e->unknown_id));
        owes_unknown = id == QD_NO_ID && e->unknown_id != QD_NO_ID;
        if (id != QD_NO_ID) QD_TRY(add_symbol(e, id));
    }
    return owes_unknown ? add_symbol(e, e->unknown_id) : QD_OK;
}

qd_status qd_encode_by_bpe(qd_text_encoder *e, qd_chars word) {
    if (e->ignores_merges && !memchr(word.data, '\0', word.length)) {
        qd_text *key = &e->bpe->key;
        key->length = 0;
        qd_text_append(key, word.data, word.length);
        QD_TRY(qd_text_status(key));
        uint32_t id = qd_find_own_token(e, key->data);
        if (id != QD_NO_ID) return qd_emit_id(e, id);
    }
    QD_TRY(add_characters(e, word));
    return finish_symbols(e);
}

void qd_free_bpe(struct qd_bpe *bpe) {
    if (!bpe) return;
    qd_pair_map_free(&bpe->characters);
    qd_pair_map_free(&bpe->ranks);
    qd_pair_map_free(&bpe->seams);
    free(bpe->results.items);
    free(bpe->symbols.items);
    free(bpe->heap.items);
    qd_text_free(&bpe->key);
    free(bpe);
}
