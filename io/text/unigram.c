/* Unigram cuts a word into the pieces with the highest sum of scores. Going forwards, each place offers every
 * piece that starts there to the place where it ends; the best way is then read backwards from the word's
 * end. */
#include "text_encoder.h"

#include <math.h>
#include <stdlib.h>

enum { UNKNOWN_PENALTY = 10 }; /* a character without a piece scores this much below every piece */

typedef struct {
    double score;
    uint32_t id, n_bytes; /* of the last piece on the best way here; 0 bytes if there is none yet */
} place;

struct qd_unigram {
    qd_trie pieces;
    double *scores, unknown_score;
    QD_LIST(place) places;
};

/* tokenizer.json has more digits than a token keeps. */
static double score_of(const qd_tokenizer *t, uint32_t id) {
    if (!t->json) return t->tokens[id].score;
    json_object *vocabulary = qd_json_get(qd_json_model(t), "vocab", json_type_array);
    return json_object_get_double(json_object_array_get_idx(json_object_array_get_idx(vocabulary, id), 1));
}

qd_status qd_prepare_unigram(qd_text_encoder *e) {
    const qd_tokenizer *t = &e->files;
    if (e->unknown_id == QD_NO_ID) return qd_fail("its Unigram model has no unknown token");
    QD_NEED(e->unigram = calloc(1, sizeof *e->unigram));
    QD_NEED(e->unigram->scores = calloc(t->n_tokens, sizeof *e->unigram->scores));
    double lowest = INFINITY;
    for (uint32_t id = 0; id < t->n_tokens; id++) {
        const char *text = id == e->nul_id ? "" : e->own_types[id] ? t->tokens[id].text : NULL;
        if (!text) continue;
        e->unigram->scores[id] = score_of(t, id);
        lowest = fmin(lowest, e->unigram->scores[id]);
        QD_TRY(qd_trie_add(&e->unigram->pieces, (qd_chars){.data = text, .length = qd_max(strlen(text), 1)},
                           id));
    }
    e->unigram->unknown_score = lowest - UNKNOWN_PENALTY;
    return QD_OK;
}

static void offer(place *places, size_t start, size_t end, uint32_t id, double score) {
    score += places[start].score;
    if (!places[end].n_bytes || score > places[end].score)
        places[end] = (place){.score = score, .id = id, .n_bytes = (uint32_t)(end - start)};
}

static qd_status find_best_ways(qd_text_encoder *e, qd_chars word) {
    struct qd_unigram *u = e->unigram;
    QD_TRY(qd_reserve(&u->places.items, &u->places.capacity, word.length + 1, sizeof *u->places.items));
    memset(u->places.items, 0, (word.length + 1) * sizeof *u->places.items);
    for (size_t at = 0, next = 0; at < word.length; at = next) {
        QD_TRY(qd_count_text_work(e));
        qd_next_character(word, &next);
        bool is_known = false;
        for (qd_trie_match match = {.start = at, .end = at}; qd_trie_extend(&u->pieces, word, &match);) {
            offer(u->places.items, at, match.end, match.value, u->scores[match.value]);
            is_known |= match.end == next;
        }
        if (!is_known) offer(u->places.items, at, next, e->unknown_id, u->unknown_score);
    }
    return QD_OK;
}

static qd_status emit_unknown_backwards(qd_text_encoder *e, qd_chars run) {
    const char *name = e->files.tokens[e->unknown_id].text;
    bool is_name = name && strlen(name) == run.length && memcmp(name, run.data, run.length) == 0;
    if (is_name || !qd_has_byte_tokens(e, run)) return qd_emit_id(e, e->unknown_id);
    for (size_t i = run.length; i-- > 0;) QD_TRY(qd_emit_id(e, e->byte_ids[(uint8_t)run.data[i]]));
    return QD_OK;
}

/* A run of unknown characters is one token. */
static qd_status emit_backwards(qd_text_encoder *e, qd_chars word) {
    const place *places = e->unigram->places.items;
    for (size_t end = word.length, start; end > 0; end = start) {
        bool is_unknown = places[end].id == e->unknown_id;
        start = end - places[end].n_bytes;
        while (is_unknown && start > 0 && places[start].id == e->unknown_id) start -= places[start].n_bytes;
        QD_TRY(is_unknown ? emit_unknown_backwards(e, qd_chars_between(word, start, end))
                          : qd_emit_id(e, places[end].id));
    }
    return QD_OK;
}

qd_status qd_encode_by_unigram(qd_text_encoder *e, qd_chars word) {
    size_t first = e->corpus->ids.count;
    QD_TRY(find_best_ways(e, word));
    QD_TRY(emit_backwards(e, word));
    uint32_t *ids = e->corpus->ids.items;
    for (size_t last = e->corpus->ids.count - 1; first < last; first++, last--) {
        uint32_t id = ids[first];
        ids[first] = ids[last];
        ids[last] = id;
    }
    return QD_OK;
}

void qd_free_unigram(struct qd_unigram *unigram) {
    if (!unigram) return;
    qd_trie_free(&unigram->pieces);
    free(unigram->scores);
    free(unigram->places.items);
    free(unigram);
}
