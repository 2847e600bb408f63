/* A file of text as a model's token ids. Local. */
#ifndef QD_CORPUS_H
#define QD_CORPUS_H

#include "model.h"

#define QD_MAX_CORPUS_BYTES ((uint64_t)1 << 30)

typedef struct {
    QD_LIST(uint32_t) ids; /* without any token that the tokenizer's template adds at the very start */
    bool adds_bos; /* the model starts every sequence with `bos`, as llama.cpp's add_bos_token would say */
    uint32_t bos;
} qd_corpus;

/* `model` has Hugging Face's side files; for a GGUF they are those that the way back restores. The file is
 * plain text, JSON lines with a `text` field, or a .npy of ids. There is at least one id, and all are below
 * `n_vocabulary`. After a failure the corpus is empty. */
qd_status qd_read_corpus(const qd_model *model, const char *path, uint64_t n_vocabulary, qd_corpus *corpus);

void qd_corpus_free(qd_corpus *corpus);

#endif
