/* How a byte-level BPE cuts a text into words: llama.cpp's names, and tokenizer.json's steps for each. */
#ifndef QD_SPLITTING_RULES_H
#define QD_SPLITTING_RULES_H

#include <stdbool.h>
#include <stddef.h>

typedef enum {
    QD_NO_STEP,
    QD_SPLIT,      /* isolates the matches of a pattern */
    QD_BYTES,      /* makes a character of each byte */
    QD_GPT2_BYTES, /* splits with GPT-2's pattern first */
    QD_EACH_DIGIT,
    QD_DIGIT_RUNS,
    QD_PUNCTUATION_RUNS,
    QD_OTHER_STEP,
} qd_step_kind;

typedef struct {
    qd_step_kind kind;
    const char *pattern;
} qd_splitting_step;

enum { QD_MAX_STEPS = 7, QD_MAX_RULE_NAMES = 3 };

typedef struct {
    const char *names[QD_MAX_RULE_NAMES + 1]; /* qdist writes the first */
    qd_splitting_step steps[QD_MAX_STEPS + 1];
    const char *uncut;   /* a glob for tokens that the steps cut through and llama.cpp's version does not */
    bool ignores_merges; /* a word that is a token is taken whole, whatever the merges make of it */
    bool adds_bos;       /* unless the file says otherwise */
    bool has_nfc;        /* in the models that it is named for; llama.cpp does not apply that */
} qd_splitting_rule;

extern const qd_splitting_rule qd_splitting_rules[];
extern const size_t qd_n_splitting_rules;

/* NULL for a name that no rule has. */
const qd_splitting_rule *qd_find_splitting_rule(const char *name);

#endif
