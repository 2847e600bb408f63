/* The way back: restore.c reads a GGUF's entries into a tokenizer, and restore_json.c writes that out. */
#ifndef QD_TOKENIZER_RESTORE_H
#define QD_TOKENIZER_RESTORE_H

#include "splitting_rules.h"
#include "tokenizer_parts.h"

typedef enum {
    QD_BOS,
    QD_EOS,
    QD_UNKNOWN,
    QD_SEPARATOR,
    QD_PADDING,
    QD_MASK,
    QD_N_TOKEN_ROLES
} qd_token_role;

typedef struct {
    const char *left, *right;
    float score;
} qd_merge;

typedef struct {
    qd_tokenizer tokenizer; /* with the texts that tokenizer.json has, and without the last fillers */
    const qd_splitting_rule *rule;
    QD_LIST(qd_merge) merges;
    uint64_t ids[QD_N_TOKEN_ROLES]; /* QD_NO_TOKEN where there is none */
    uint64_t before, after;         /* a text; the same */
    uint64_t max_length;            /* 0 if the file has no context length */
    bool doubles_separator, lowers_case, strips_accents;
} qd_restored_tokenizer;

void qd_write_tokenizer_json(const qd_restored_tokenizer *r, qd_text *out);
void qd_write_tokenizer_config(const qd_restored_tokenizer *r, qd_text *out);

#endif
