/* What some of transformers' tokenizer classes know, and their folders therefore do not say. */
#include "tokenizer_parts.h"

#include <string.h>

#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})
#define ROBERTA_NAMES                                                                                        \
    LIST("bos_token", "<s>", "eos_token", "</s>", "unk_token", "<unk>", "sep_token", "</s>", "pad_token",    \
         "<pad>", "cls_token", "<s>", "mask_token", "<mask>")

enum { N_SENTINELS = 100 };

static qd_status append(qd_tokenizer *t, const char *text) {
    QD_NEED(text);
    if (t->n_used >= t->n_tokens) return qd_refuse_excess_tokens(t);
    t->tokens[t->n_used++] = (qd_token){.text = text, .type = QD_PIECE_CONTROL};
    return QD_OK;
}

/* The sentinels follow the pieces, and count down. */
static qd_status read_t5(qd_tokenizer *t, const qd_text *content) {
    QD_TRY(qd_read_sentencepiece(t, content));
    uint64_t n_sentinels = N_SENTINELS;
    qd_json_get_count(t->settings, "extra_ids", &n_sentinels);
    while (n_sentinels-- > 0)
        QD_TRY(append(t, qd_arena_format(&t->arena, "<extra_id_%zu>", (size_t)n_sentinels)));
    return QD_OK;
}

/* fairseq starts with <s>, <pad>, </s> and <unk> where SentencePiece has <unk>, <s> and </s>. */
static qd_status read_fairseq(qd_tokenizer *t, const qd_text *content) {
    QD_TRY(qd_read_sentencepiece(t, content));
    qd_token *tokens = t->tokens;
    if (t->n_used < 3 || tokens[0].type != QD_PIECE_UNKNOWN)
        return qd_fail("it does not start with <unk>, <s> and </s>, as XLM-RoBERTa's does; " QD_SAVE_AS_JSON);
    QD_TRY(append(t, "<pad>"));
    qd_token first[] = {tokens[1], tokens[t->n_used - 1], tokens[2], tokens[0]};
    memmove(tokens + 4, tokens + 3, (t->n_used - 4) * sizeof *tokens);
    memcpy(tokens, first, sizeof first);
    return append(t, "<mask>");
}

static const qd_tokenizer_class classes[] = {
    {.classes = LIST("BertTokenizer*", "DistilBertTokenizer*"),
     .model_types = LIST("bert"),
     .file = {.name = "vocab.txt", .read = qd_read_word_list},
     .names = LIST("unk_token", "[UNK]", "sep_token", "[SEP]", "pad_token", "[PAD]", "cls_token", "[CLS]",
                   "mask_token", "[MASK]"),
     .before = "cls_token",
     .after = "sep_token"},
    {.classes = LIST("RobertaTokenizer*"), .model_types = LIST("roberta"), .names = ROBERTA_NAMES},
    {.classes = LIST("XLMRobertaTokenizer*"),
     .model_types = LIST("xlm-roberta"),
     .file = {.name = "sentencepiece.bpe.model", .read = read_fairseq},
     .names = ROBERTA_NAMES,
     .before = "bos_token",
     .after = "eos_token",
     .doubles_separator = true},
    {.classes = LIST("T5Tokenizer*", "MT5Tokenizer*"),
     .model_types = LIST("t5", "mt5", "umt5"),
     .file = {.name = "spiece.model", .read = read_t5},
     .names = LIST("eos_token", "</s>", "unk_token", "<unk>", "pad_token", "<pad>"),
     .after = "eos_token"},
};

const qd_tokenizer_class *qd_find_tokenizer_class(const qd_tokenizer *t) {
    const char *name = qd_json_get_string(t->settings, "tokenizer_class");
    if (!name) name = qd_json_get_string(t->config, "tokenizer_class");
    for (const qd_tokenizer_class *c = classes; c < classes + QD_COUNT(classes); c++)
        if (name ? qd_matches_any(name, c->classes) : qd_matches_any(qd_model_type(t), c->model_types))
            return c;
    return NULL;
}
