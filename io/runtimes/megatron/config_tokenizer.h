/* The tokenizer and config.json that a trainer's checkpoint carries. */
#ifndef QD_CONFIG_TOKENIZER_H
#define QD_CONFIG_TOKENIZER_H

#include "megatron_settings.h"
#include "text.h"

/* Moves them to the names that transformers loads, and takes the trainer's other side files out of the model.
 */
qd_status qd_gather_hf_files(const qd_megatron_settings *settings, qd_model *model);

bool qd_has_hf_tokenizer(const qd_model *model);

typedef struct {
    uint64_t n_tokens;         /* 0 if no tokenizer tells */
    int64_t bos, eos, padding; /* -1 if there is none */
} qd_vocabulary;

qd_status qd_read_vocabulary(const qd_model *model, qd_vocabulary *vocabulary);

#endif
