/* llama.cpp has each splitting rule built in. A wrong name loads, and then tokenizes wrongly. */
#include "arithmetic.h"
#include "tokenizer_parts.h"

#include <string.h>

#define WORDS "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|"
#define SIGNS "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*"
#define SPACES "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define NO_WORD "[^\\r\\n\\p{L}\\p{N}]?"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"

#define LLAMA_3 "Split " WORDS "\\p{N}{1,3}" SIGNS SPACES ";ByteLevel;"

typedef struct {
    const char *name;
    const char *steps;   /* as describe_step writes them */
    bool ignores_merges; /* a word that is a token is taken whole, whatever the merges make of it */
} rule;

static const rule rules[] = {
    {.name = "llama-bpe", .steps = LLAMA_3, .ignores_merges = true},
    {.name = "dbrx", .steps = LLAMA_3},
    {.name = "qwen2", .steps = "Split " WORDS "\\p{N}" SIGNS SPACES ";ByteLevel;"},
    {.name = "tekken",
     .steps = "Split " NO_WORD UPPER "*" LOWER "+|" NO_WORD UPPER "+" LOWER
              "*|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*" SPACES ";ByteLevel;",
     .ignores_merges = true},
    {.name = "smollm", .steps = "Digits individual;ByteLevel regex;"},
    {.name = "gpt-2", .steps = "ByteLevel regex;"},
};

bool qd_has_byte_level_step(const json_object *step) {
    json_object *sequence = qd_json_get(step, "pretokenizers", json_type_array);
    for (size_t i = 0; i < qd_json_length(sequence); i++)
        if (qd_has_byte_level_step(json_object_array_get_idx(sequence, i))) return true;
    const char *type = qd_json_get_string(step, "type");
    return type && strcmp(type, "ByteLevel") == 0;
}

/* These patterns match all of a text, so removing what they do not match isolates the matches too. */
static bool isolates(const json_object *step) {
    const char *behavior = qd_json_get_string(step, "behavior");
    return !behavior || strcmp(behavior, "Isolated") == 0 ||
           (strcmp(behavior, "Removed") == 0 && qd_json_get_flag(step, "invert", false));
}

static void describe_step(const json_object *step, qd_text *steps) {
    json_object *sequence = qd_json_get(step, "pretokenizers", json_type_array);
    for (size_t i = 0; i < qd_json_length(sequence); i++)
        describe_step(json_object_array_get_idx(sequence, i), steps);
    const char *type = qd_json_get_string(step, "type");
    if (sequence || !type) return;
    const char *regex = qd_json_get_string(qd_json_get(step, "pattern", json_type_object), "Regex");
    bool is_byte_level = strcmp(type, "ByteLevel") == 0;
    qd_text_format(steps, "%s%s%s%s%s%s%s;", type, isolates(step) ? "" : " joining", regex ? " " : "",
                   regex ? regex : "",
                   qd_json_get_flag(step, "individual_digits", false) ? " individual" : "",
                   qd_json_get_flag(step, "use_regex", is_byte_level) ? " regex" : "",
                   qd_json_get_flag(step, "add_prefix_space", false) ? " prefix" : "");
}

/* Of two rules with the steps, it takes the one that agrees about the merges. */
static qd_status find_rule(const qd_tokenizer *t, bool ignores_merges, const rule **found) {
    qd_text steps = {0};
    qd_text_add(&steps, "");
    describe_step(qd_json_get(t->json, "pre_tokenizer", json_type_object), &steps);
    qd_status status = qd_text_status(&steps);
    for (const rule *r = rules; status == QD_OK && r < rules + QD_COUNT(rules); r++)
        if (strcmp(steps.data, r->steps) == 0 && (!*found || r->ignores_merges == ignores_merges)) *found = r;
    qd_text_free(&steps);
    return status;
}

static qd_status refuse_unknown(void) {
    qd_set_message("its pre_tokenizer is none of those that qdist knows:");
    for (size_t i = 0; i < QD_COUNT(rules); i++)
        qd_set_message("%s%s %s", qd_message(), i ? "," : "", rules[i].name);
    return qd_fail("%s; add --pre-tokenizer with llama.cpp's name for it, which is tokenizer.ggml.pre in any "
                   "GGUF of this model",
                   qd_message());
}

static qd_status note_if_unknown(const qd_tokenizer *t) {
    for (size_t i = 0; i < QD_COUNT(rules); i++)
        if (strcmp(t->pre_tokenizer, rules[i].name) == 0) return QD_OK;
    return qd_model_note(
        t->model, "qdist does not know the pre-tokenizer '%s'; llama.cpp loads the file only if it does",
        t->pre_tokenizer);
}

qd_status qd_choose_pre_tokenizer(qd_tokenizer *t) {
    const qd_text_rules *r = &t->rules;
    if (r->escapes_spaces || r->adds_space_prefix || r->removes_extra_spaces || r->charsmap.length)
        return qd_fail(
            "it has a normalizer, and llama.cpp applies none to a byte-level BPE; " QD_NOT_IN_GGUF);
    if (t->pre_tokenizer) return note_if_unknown(t);
    bool ignores_merges = qd_json_get_flag(qd_json_model(t), "ignore_merges", false);
    const rule *found = NULL;
    QD_TRY(find_rule(t, ignores_merges, &found));
    if (!found) return refuse_unknown();
    const char *unmerged = NULL;
    if (found->ignores_merges != ignores_merges) QD_TRY(qd_find_unmerged_token(t, SIZE_MAX, &unmerged));
    if (unmerged)
        return qd_fail(
            "its ignore_merges is %s, unlike that of llama.cpp's pre-tokenizer %s, so the word '%s' would "
            "get other tokens; " QD_NOT_IN_GGUF ", or name a pre-tokenizer with --pre-tokenizer",
            ignores_merges ? "true" : "false", found->name, unmerged);
    t->pre_tokenizer = found->name;
    return QD_OK;
}
