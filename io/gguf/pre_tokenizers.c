/* llama.cpp has each splitting rule built in. A wrong name loads, and then tokenizes wrongly. */
#include "tokenizer.h"

#include "arithmetic.h"

#include <string.h>

#define WORDS "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|"
#define SIGNS "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*"
#define SPACES "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define NO_WORD "[^\\r\\n\\p{L}\\p{N}]?"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"

/* The steps, as describe_step writes them. */
static const struct {
    const char *name, *steps;
} rules[] = {
    {"llama-bpe", "Split " WORDS "\\p{N}{1,3}" SIGNS SPACES ";ByteLevel;"},
    {"qwen2", "Split " WORDS "\\p{N}" SIGNS SPACES ";ByteLevel;"},
    {"tekken", "Split " NO_WORD UPPER "*" LOWER "+|" NO_WORD UPPER "+" LOWER
               "*|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*" SPACES ";ByteLevel;"},
    {"smollm", "Digits individual;ByteLevel regex;"},
    {"gpt-2", "ByteLevel regex;"},
};

static void describe_step(const json_object *step, qd_text *steps) {
    json_object *sequence = qd_json_get(step, "pretokenizers", json_type_array);
    for (size_t i = 0; i < qd_json_length(sequence); i++)
        describe_step(json_object_array_get_idx(sequence, i), steps);
    const char *type = qd_json_get_string(step, "type");
    if (sequence || !type) return;
    const char *regex = qd_json_get_string(qd_json_get(step, "pattern", json_type_object), "Regex");
    bool is_byte_level = strcmp(type, "ByteLevel") == 0;
    qd_text_format(steps, "%s%s%s%s%s%s;", type, regex ? " " : "", regex ? regex : "",
                   qd_json_get_flag(step, "individual_digits", false) ? " individual" : "",
                   qd_json_get_flag(step, "use_regex", is_byte_level) ? " regex" : "",
                   qd_json_get_flag(step, "add_prefix_space", false) ? " prefix" : "");
}

bool qd_is_known_pre_tokenizer(const char *name) {
    for (size_t i = 0; i < QD_COUNT(rules); i++)
        if (strcmp(name, rules[i].name) == 0) return true;
    return false;
}

qd_status qd_name_pre_tokenizer(const json_object *tokenizer, const char **name) {
    qd_text steps = {0};
    qd_text_add(&steps, "");
    describe_step(qd_json_get(tokenizer, "pre_tokenizer", json_type_object), &steps);
    qd_status status = qd_text_status(&steps);
    *name = NULL;
    for (size_t i = 0; status == QD_OK && i < QD_COUNT(rules); i++)
        if (strcmp(steps.data, rules[i].steps) == 0) *name = rules[i].name;
    qd_text_free(&steps);
    if (status != QD_OK || *name) return status;
    qd_set_message("its pre_tokenizer is none of those that qdist knows:");
    for (size_t i = 0; i < QD_COUNT(rules); i++)
        qd_set_message("%s%s %s", qd_message(), i ? "," : "", rules[i].name);
    return qd_fail("%s; add --pre-tokenizer with llama.cpp's name for it, which is tokenizer.ggml.pre in any "
                   "GGUF of this model",
                   qd_message());
}
