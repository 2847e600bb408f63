#include "splitting_rules.h"

#include "arithmetic.h"

#include <string.h>

#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define WORDS CONTRACTION "|" LEAD "\\p{L}+|"
#define UPPER "\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}"
#define LOWER "\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}"
#define CASED_WORDS(except, ending)                                                                          \
    LEAD "[" UPPER except "]*[" LOWER except "]+" ending "|" LEAD "[" UPPER except "]+[" LOWER except        \
         "]*" ending "|"
#define THREE_DIGITS "\\p{N}{1,3}"
#define SIGNS "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*"
#define SIGNS_AND_SLASHES "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*"
#define SPACES "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

#define CL100K WORDS THREE_DIGITS SIGNS SPACES
#define O200K CASED_WORDS("", CONTRACTION "?") THREE_DIGITS SIGNS_AND_SLASHES SPACES

/* As escapes, since an editor that normalizes text would change some of them. */
#define CASED_LETTERS                                                                                        \
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-"      \
    "\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-"        \
    "\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf"      \
    "\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-"     \
    "\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc"        \
    "\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115"       \
    "\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e"        \
    "\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-"       \
    "\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"      \
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-"        \
    "\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
#define CJK_AND_HANGUL "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"

/* clang-format off */
#define SPLIT(regex) {.kind = QD_SPLIT, .pattern = (regex)}
#define STEP(name) {.kind = QD_##name}
/* clang-format on */

/* A name stands for the same in llama.cpp 9222 and in later builds. That is why GLM gets llama-bpe and
 * Pixtral tekken: 9222 has glm4 without ignore_merges, and pixtral with Llama's pattern. */
const qd_splitting_rule qd_splitting_rules[] = {
    {.names = {"llama-bpe", "llama3", "llama-v3"},
     .steps = {SPLIT(CL100K), STEP(BYTES)},
     .ignores_merges = true,
     .adds_bos = true},
    {.names = {"dbrx", "smaug-bpe"}, .steps = {SPLIT(CL100K), STEP(BYTES)}},
    {.names = {"glm4", "glm5"}, .steps = {SPLIT(CL100K), STEP(BYTES)}, .ignores_merges = true},
    {.names = {"qwen2", "deepseek-r1-qwen"},
     .steps = {SPLIT(WORDS "\\p{N}" SIGNS SPACES), STEP(BYTES)},
     .has_nfc = true},
    {.names = {"qwen35"},
     .steps = {SPLIT(CONTRACTION "|" LEAD
                                 "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*" SPACES),
               STEP(BYTES)},
     .has_nfc = true},
    {.names = {"tekken", "pixtral"},
     .steps = {SPLIT(CASED_WORDS("", "") "\\p{N}" SIGNS_AND_SLASHES SPACES), STEP(BYTES)},
     .ignores_merges = true,
     .adds_bos = true},
    {.names = {"gpt-4o", "llama4"}, .steps = {SPLIT(O200K), STEP(BYTES)}},
    {.names = {"minimax-m2"}, .steps = {SPLIT(O200K), STEP(BYTES)}, .has_nfc = true},
    {.names = {"tiny_aya"}, .steps = {SPLIT("\\d{1,3}(?=(?:\\d{3})*\\b)"), SPLIT(O200K), STEP(BYTES)}},
    {.names = {"kimi-k2"},
     .steps = {SPLIT("[\\p{Han}]+|" CASED_WORDS("&&[^\\p{Han}]", CONTRACTION "?") THREE_DIGITS SIGNS SPACES),
               STEP(BYTES)}},
    {.names = {"deepseek-v3"},
     .steps = {SPLIT(THREE_DIGITS), SPLIT("[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"),
               SPLIT("[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|"
                     "[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\\r\\n]*" SPACES),
               STEP(BYTES)}},
    {.names = {"deepseek-llm"},
     .steps = {SPLIT("[\\r\\n]"), SPLIT("\\s?[" CASED_LETTERS "]+"),
               SPLIT("\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"), SPLIT("\\s+$"),
               SPLIT(CJK_AND_HANGUL), STEP(EACH_DIGIT), STEP(BYTES)},
     .uncut = "*[0-9][0-9]*"},
    {.names = {"deepseek-coder"},
     .steps = {SPLIT("[\\r\\n]"), SPLIT("\\s?\\p{L}+"), SPLIT("\\s?\\p{P}+"), SPLIT(CJK_AND_HANGUL),
               STEP(EACH_DIGIT), STEP(BYTES)}},
    {.names = {"falcon"},
     .steps = {STEP(PUNCTUATION_RUNS), STEP(GPT2_BYTES), STEP(DIGIT_RUNS), SPLIT("[0-9][0-9][0-9]")},
     .uncut = "\u0120[0-9]*"},
    {.names = {"smollm", "starcoder", "refact"}, .steps = {STEP(EACH_DIGIT), STEP(GPT2_BYTES)}},
    {.names = {"command-r"}, .steps = {STEP(EACH_DIGIT), STEP(GPT2_BYTES)}, .has_nfc = true},
    {.names = {"gpt-2", "phi-2", "roberta-bpe"}, .steps = {STEP(GPT2_BYTES)}},
    {.names = {"olmo", "mpt"}, .steps = {STEP(GPT2_BYTES)}, .has_nfc = true},
};

const size_t qd_n_splitting_rules = QD_COUNT(qd_splitting_rules);

const qd_splitting_rule *qd_find_splitting_rule(const char *name) {
    for (size_t i = 0; i < qd_n_splitting_rules; i++)
        for (const char *const *known = qd_splitting_rules[i].names; *known; known++)
            if (strcmp(*known, name) == 0) return &qd_splitting_rules[i];
    return NULL;
}
