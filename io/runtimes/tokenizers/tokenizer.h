/* A Hugging Face folder's tokenizer as GGUF entries, and back. */
#ifndef QD_GGUF_TOKENIZER_H
#define QD_GGUF_TOKENIZER_H

#include "json_text.h"
#include "model.h"

/* `pre_tokenizer` is the user's choice, or NULL. It may change the general.name that `entries` has, since
 * llama.cpp sets up Phi-3's tokenizer by that. */
qd_status qd_describe_tokenizer(qd_model *model, const json_object *config, uint64_t n_tokens,
                                const char *pre_tokenizer, qd_text *entries);

/* Adds tokenizer.json, tokenizer_config.json and the chat templates as side files. If they could not be
 * right, it adds a note instead. */
qd_status qd_restore_tokenizer(qd_model *model, const qd_text *entries);

#endif
