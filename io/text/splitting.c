/* The pre-tokenizers of tokenizer.json, as steps that either cut a piece or rewrite it. Each hands what it
 * makes to the next step, which sees nothing around that. */
#include "text_encoder.h"

#include <stdlib.h>

#define GPT2_PATTERN "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
#define PUNCTUATION "[!-/:-@\\[-`{-~\\p{P}]"

typedef enum { CUT, MARK_SPACES, SPELL_BYTES } step_kind;

/* What becomes of a match. */
typedef enum { ISOLATED, REMOVED, WITH_PREVIOUS, WITH_NEXT, CONTIGUOUS, N_BEHAVIORS } behavior;

typedef struct {
    step_kind kind;
    qd_text_pattern *pattern; /* or NULL, to cut at `pieces` */
    qd_trie pieces;
    behavior behavior;
    bool is_inverted;
    char space[sizeof "\xF0\x90\x80\x80"]; /* what stands for one */
    bool prefixes_first, prefixes_others;
    qd_text rewritten;
} splitter;

struct qd_splitters {
    splitter steps[QD_MAX_TEXT_STEPS];
    size_t count;
    bool spells_bytes;
};

static qd_status run_step(qd_text_encoder *e, size_t index, qd_chars text, bool is_first);

/* A cut meets matches and the text between them in turn, and holds a piece until it knows its end. */
typedef struct {
    qd_text_encoder *encoder;
    size_t index;
    qd_chars text;
    bool is_first, was_match;
    size_t start, end;
} cutter;

static qd_status hand_on(cutter *c) {
    qd_chars piece = qd_chars_between(c->text, c->start, c->end);
    bool is_first = c->is_first && c->start == 0;
    c->start = c->end;
    if (c->was_match && c->encoder->splitters->steps[c->index].behavior == REMOVED) return QD_OK;
    return run_step(c->encoder, c->index + 1, piece, is_first);
}

static qd_status meet(cutter *c, size_t end, bool is_match) {
    const splitter *step = &c->encoder->splitters->steps[c->index];
    is_match ^= step->is_inverted;
    bool joins = (step->behavior == WITH_PREVIOUS && is_match && !c->was_match) ||
                 (step->behavior == WITH_NEXT && !is_match && c->was_match) ||
                 (step->behavior == CONTIGUOUS && is_match == c->was_match);
    if (!joins) QD_TRY(hand_on(c));
    c->end = end;
    c->was_match = is_match;
    return qd_count_text_work(c->encoder);
}

static qd_status find_next(const splitter *step, qd_chars text, qd_text_match *match) {
    if (step->pattern) return qd_text_pattern_next(step->pattern, text, match);
    qd_trie_match piece = {0};
    bool is_found = qd_trie_find(&step->pieces, text, match->end, &piece);
    *match = (qd_text_match){.start = piece.start, .end = piece.end, .is_found = is_found};
    return QD_OK;
}

static qd_status cut(const splitter *step, cutter *c) {
    for (qd_text_match match = {0};;) {
        QD_TRY(find_next(step, c->text, &match));
        size_t gap_end = match.is_found ? match.start : c->text.length;
        if (gap_end > c->end) QD_TRY(meet(c, gap_end, false));
        if (!match.is_found) return hand_on(c);
        QD_TRY(meet(c, match.end, true));
    }
}

static void mark_spaces(splitter *step, qd_chars text, bool is_first) {
    size_t n_bytes = strlen(step->space);
    bool has_prefix =
        *text.data == ' ' || (text.length >= n_bytes && memcmp(text.data, step->space, n_bytes) == 0);
    if (!has_prefix && (is_first ? step->prefixes_first : step->prefixes_others))
        qd_text_add(&step->rewritten, step->space);
    for (const char *space; (space = memchr(text.data, ' ', text.length));) {
        size_t at = (size_t)(space - text.data);
        qd_text_append(&step->rewritten, text.data, at);
        qd_text_add(&step->rewritten, step->space);
        text = qd_chars_between(text, at + 1, text.length);
    }
    qd_text_append(&step->rewritten, text.data, text.length);
}

static qd_status run_step(qd_text_encoder *e, size_t index, qd_chars text, bool is_first) {
    if (!text.length) return QD_OK;
    if (!e->splitters || index == e->splitters->count)
        return e->bpe ? qd_encode_by_bpe(e, text) : qd_encode_by_unigram(e, text);
    splitter *step = &e->splitters->steps[index];
    if (step->kind == CUT)
        return cut(step, &(cutter){.encoder = e, .index = index, .text = text, .is_first = is_first});
    step->rewritten.length = 0;
    if (step->kind == MARK_SPACES)
        mark_spaces(step, text, is_first);
    else
        for (size_t i = 0; i < text.length; i++)
            qd_add_byte_character(&step->rewritten, (uint8_t)text.data[i]);
    QD_TRY(qd_text_status(&step->rewritten));
    return run_step(e, index + 1, qd_chars_of(&step->rewritten), is_first);
}

qd_status qd_encode_words(qd_text_encoder *e, qd_chars text, bool is_first) {
    return run_step(e, 0, text, is_first);
}

/* Reading the steps. */

qd_status qd_refuse_text_step(const json_object *step) {
    const char *type = qd_json_get_string(step, "type");
    return qd_fail("it has a %s step that qdist cannot apply", type ? type : "nameless");
}

qd_status qd_open_step_pattern(const json_object *step, qd_text_pattern **pattern) {
    json_object *given = qd_json_get(step, "pattern", json_type_object);
    const char *literal = qd_json_get_string(given, "String"), *regex = qd_json_get_string(given, "Regex");
    if (!literal && !regex) return qd_refuse_text_step(step);
    return qd_text_pattern_open(literal ? literal : regex, literal != NULL, pattern);
}

static qd_status new_step(qd_text_encoder *e, step_kind kind, splitter **step) {
    if (!e->splitters) QD_NEED(e->splitters = calloc(1, sizeof *e->splitters));
    if (e->splitters->count == QD_MAX_TEXT_STEPS) return qd_fail("its pre_tokenizer has too many steps");
    *step = &e->splitters->steps[e->splitters->count++];
    (*step)->kind = kind;
    return QD_OK;
}

static qd_status add_cut(qd_text_encoder *e, const char *pattern, bool is_literal, behavior how) {
    splitter *step;
    QD_TRY(new_step(e, CUT, &step));
    step->behavior = how;
    return qd_text_pattern_open(pattern, is_literal, &step->pattern);
}

static qd_status add_space_marks(qd_text_encoder *e, const char *space, bool prefixes_first,
                                 bool prefixes_others) {
    splitter *step;
    QD_TRY(new_step(e, MARK_SPACES, &step));
    memcpy(step->space, space, strlen(space));
    step->prefixes_first = prefixes_first;
    step->prefixes_others = prefixes_others;
    return QD_OK;
}

static qd_status read_behavior(const json_object *json, behavior *how) {
    static const char *const names[] = {[ISOLATED] = "Isolated",
                                        [REMOVED] = "Removed",
                                        [WITH_PREVIOUS] = "MergedWithPrevious",
                                        [WITH_NEXT] = "MergedWithNext",
                                        [CONTIGUOUS] = "Contiguous"};
    for (*how = ISOLATED; *how < N_BEHAVIORS; ++*how)
        if (!json_object_object_get(json, "behavior") || qd_step_has(json, "behavior", names[*how]))
            return QD_OK;
    return qd_refuse_text_step(json);
}

static qd_status add_split(qd_text_encoder *e, const json_object *json) {
    splitter *step;
    QD_TRY(new_step(e, CUT, &step));
    step->is_inverted = qd_json_get_flag(json, "invert", false);
    QD_TRY(read_behavior(json, &step->behavior));
    return qd_open_step_pattern(json, &step->pattern);
}

static qd_status add_punctuation(qd_text_encoder *e, const json_object *json) {
    behavior how;
    QD_TRY(read_behavior(json, &how));
    return add_cut(e, PUNCTUATION, false, how);
}

static qd_status add_byte_level(qd_text_encoder *e, const json_object *json) {
    if (qd_json_get_flag(json, "add_prefix_space", false)) QD_TRY(add_space_marks(e, " ", true, true));
    if (qd_json_get_flag(json, "use_regex", true)) QD_TRY(qd_add_pattern_splitter(e, GPT2_PATTERN));
    QD_TRY(new_step(e, SPELL_BYTES, &(splitter *){NULL}));
    if (e->splitters->spells_bytes) return qd_fail("it has two ByteLevel steps");
    e->splitters->spells_bytes = true;
    return QD_OK;
}

static qd_status add_metaspace(qd_text_encoder *e, const json_object *json) {
    const char *space = qd_json_get_string(json, "replacement");
    if (!space || qd_utf8_length(space) != strlen(space)) return qd_refuse_text_step(json);
    bool prefixes =
        qd_json_get_flag(json, "add_prefix_space", true) && !qd_step_has(json, "prepend_scheme", "never");
    QD_TRY(add_space_marks(e, space, prefixes, prefixes && !qd_step_has(json, "prepend_scheme", "first")));
    return qd_json_get_flag(json, "split", true) ? add_cut(e, space, true, WITH_NEXT) : QD_OK;
}

qd_status qd_add_splitter(qd_text_encoder *e, const json_object *step) {
    json_object *sequence = qd_json_get(step, "pretokenizers", json_type_array);
    for (size_t i = 0; i < qd_json_length(sequence); i++)
        QD_TRY(qd_add_splitter(e, json_object_array_get_idx(sequence, i)));
    if (!step || sequence) return QD_OK;
    if (qd_step_has(step, "type", "Split")) return add_split(e, step);
    if (qd_step_has(step, "type", "ByteLevel")) return add_byte_level(e, step);
    if (qd_step_has(step, "type", "Metaspace")) return add_metaspace(e, step);
    if (qd_step_has(step, "type", "Punctuation")) return add_punctuation(e, step);
    if (qd_step_has(step, "type", "WhitespaceSplit")) return add_cut(e, "\\s+", false, REMOVED);
    if (qd_step_has(step, "type", "Digits"))
        return qd_add_pattern_splitter(e, qd_json_get_flag(step, "individual_digits", false) ? "\\p{N}"
                                                                                             : "\\p{N}+");
    return qd_refuse_text_step(step);
}

qd_status qd_add_pattern_splitter(qd_text_encoder *e, const char *pattern) {
    return add_cut(e, pattern, false, ISOLATED);
}

qd_status qd_add_user_piece_splitter(qd_text_encoder *e) {
    splitter *step;
    QD_TRY(new_step(e, CUT, &step));
    for (uint32_t id = 0; id < e->files.n_tokens; id++) {
        const char *text = e->files.tokens[id].text;
        if (e->own_types[id] == QD_PIECE_USER && text)
            QD_TRY(qd_trie_add(&step->pieces, (qd_chars){.data = text, .length = strlen(text)}, id));
    }
    return QD_OK;
}

void qd_free_splitters(struct qd_splitters *splitters) {
    if (!splitters) return;
    for (splitter *step = splitters->steps; step < splitters->steps + splitters->count; step++) {
        qd_text_pattern_close(step->pattern);
        qd_trie_free(&step->pieces);
        qd_text_free(&step->rewritten);
    }
    free(splitters);
}
