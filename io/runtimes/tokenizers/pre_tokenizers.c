/* llama.cpp has each splitting rule built in. A wrong name loads, and then tokenizes wrongly. */
#include "splitting_rules.h"
#include "tokenizer_parts.h"

#include <fnmatch.h>
#include <string.h>

typedef struct {
    qd_splitting_step steps[QD_MAX_STEPS + 1];
    size_t count;
    bool removes_rest; /* a Split keeps only its matches */
} splitting;

bool qd_has_byte_level_step(const json_object *step) {
    json_object *sequence = qd_json_get(step, "pretokenizers", json_type_array);
    for (size_t i = 0; i < qd_json_length(sequence); i++)
        if (qd_has_byte_level_step(json_object_array_get_idx(sequence, i))) return true;
    const char *type = qd_json_get_string(step, "type");
    return type && strcmp(type, "ByteLevel") == 0;
}

static bool is(const char *text, const char *wanted) {
    return text && strcmp(text, wanted) == 0;
}

static qd_step_kind kind_of(const json_object *step, splitting *s) {
    const char *type = qd_json_get_string(step, "type"), *behavior = qd_json_get_string(step, "behavior");
    if (is(type, "ByteLevel") && !qd_json_get_flag(step, "add_prefix_space", false))
        return qd_json_get_flag(step, "use_regex", true) ? QD_GPT2_BYTES : QD_BYTES;
    if (is(type, "Digits"))
        return qd_json_get_flag(step, "individual_digits", false) ? QD_EACH_DIGIT : QD_DIGIT_RUNS;
    if (is(type, "Punctuation") && is(behavior, "Contiguous")) return QD_PUNCTUATION_RUNS;
    bool removes_rest = is(behavior, "Removed") && qd_json_get_flag(step, "invert", false);
    s->removes_rest |= removes_rest;
    return is(type, "Split") && (!behavior || is(behavior, "Isolated") || removes_rest) ? QD_SPLIT
                                                                                        : QD_OTHER_STEP;
}

static void read_steps(const json_object *step, splitting *s) {
    json_object *sequence = qd_json_get(step, "pretokenizers", json_type_array);
    for (size_t i = 0; i < qd_json_length(sequence); i++)
        read_steps(json_object_array_get_idx(sequence, i), s);
    if (!step || sequence || s->count > QD_MAX_STEPS) return;
    const char *pattern = qd_json_get_string(qd_json_get(step, "pattern", json_type_object), "Regex");
    qd_step_kind kind = kind_of(step, s);
    s->steps[s->count++] = (qd_splitting_step){.kind = kind, .pattern = pattern ? pattern : ""};
}

/* Some files have a newline itself where the table has its escape. */
static bool is_same_pattern(const char *given, const char *known) {
    for (; *given; given++) {
        char itself[] = {*given, '\0'};
        const char *spelled = *given == '\r' ? "\\r" : *given == '\n' ? "\\n" : itself;
        if (!qd_starts_with(known, spelled)) return false;
        known += strlen(spelled);
    }
    return !*known;
}

/* A rule's only pattern matches all of a text, so removing the rest changes nothing. */
static bool has_steps(const qd_splitting_rule *rule, const splitting *s) {
    for (size_t i = 0; i <= QD_MAX_STEPS; i++)
        if (rule->steps[i].kind != s->steps[i].kind ||
            (s->steps[i].kind == QD_SPLIT && !is_same_pattern(s->steps[i].pattern, rule->steps[i].pattern)))
            return false;
    return !s->removes_rest || s->count == 2;
}

static int agreement(const qd_tokenizer *t, const qd_splitting_rule *rule) {
    return 2 * (rule->ignores_merges == t->ignores_merges) + (rule->has_nfc == t->rules.has_nfc);
}

/* The first of the rules with the steps that agree best. */
static const qd_splitting_rule *find_rule(const qd_tokenizer *t) {
    splitting s = {0};
    if (t->pattern)
        s = (splitting){.steps = {{.kind = QD_SPLIT, .pattern = t->pattern}, {.kind = QD_BYTES}}};
    else
        read_steps(qd_json_get(t->json, "pre_tokenizer", json_type_object), &s);
    const qd_splitting_rule *found = NULL;
    for (const qd_splitting_rule *r = qd_splitting_rules; r < qd_splitting_rules + qd_n_splitting_rules; r++)
        if (has_steps(r, &s) && (!found || agreement(t, r) > agreement(t, found))) found = r;
    return found;
}

static qd_status refuse_unknown(void) {
    qd_set_message("its pre_tokenizer is none of those that qdist knows:");
    for (size_t i = 0; i < qd_n_splitting_rules; i++)
        qd_set_message("%s%s %s", qd_message(), i ? "," : "", qd_splitting_rules[i].names[0]);
    return qd_fail("%s; add --pre-tokenizer with llama.cpp's name for it, which is tokenizer.ggml.pre in any "
                   "GGUF of this model",
                   qd_message());
}

static qd_status note_if_unknown(const qd_tokenizer *t) {
    if (qd_find_splitting_rule(t->pre_tokenizer)) return QD_OK;
    return qd_model_note(
        t->model, "qdist does not know the pre-tokenizer '%s'; llama.cpp loads the file only if it does",
        t->pre_tokenizer);
}

static qd_status check_rule(const qd_tokenizer *t, const qd_splitting_rule *rule) {
    for (const qd_token *token = t->tokens; rule->uncut && token < t->tokens + t->n_tokens; token++)
        if (token->type == QD_PIECE_NORMAL && fnmatch(rule->uncut, token->text, 0) == 0)
            return qd_fail(
                "its pre_tokenizer cuts through '%s', which llama.cpp's %s would keep whole; " QD_NOT_IN_GGUF,
                token->text, rule->names[0]);
    const char *unmerged = NULL;
    if (rule->ignores_merges != t->ignores_merges) QD_TRY(qd_find_unmerged_token(t, SIZE_MAX, &unmerged));
    if (!unmerged) return QD_OK;
    return qd_fail(
        "its ignore_merges is %s, unlike that of llama.cpp's pre-tokenizer %s, so the word '%s' would "
        "get other tokens; " QD_NOT_IN_GGUF ", or name a pre-tokenizer with --pre-tokenizer",
        t->ignores_merges ? "true" : "false", rule->names[0], unmerged);
}

qd_status qd_choose_pre_tokenizer(qd_tokenizer *t) {
    const qd_text_rules *r = &t->rules;
    if (r->escapes_spaces || r->adds_space_prefix || r->removes_extra_spaces || r->charsmap.length)
        return qd_fail(
            "it has a normalizer, and llama.cpp applies none to a byte-level BPE; " QD_NOT_IN_GGUF);
    if (t->pre_tokenizer) return note_if_unknown(t);
    const qd_splitting_rule *rule = find_rule(t);
    if (!rule) return refuse_unknown();
    t->pre_tokenizer = rule->names[0];
    return check_rule(t, rule);
}
